"""Tables that are saved as one JSON object, as pandas saves a data frame."""

from collections.abc import Iterator, Sequence
from typing import Any

from retro.data.records import Fields, key_of


def frame_rows(frame: Fields, names: Sequence[str]) -> Iterator[Fields] | None:
    """Return the rows, if the object is a table in which a column is one of `names`."""
    if key_of(frame, *names) is not None:
        return _by_column(frame, names)
    rows = frame.values()
    if rows and all(isinstance(row, dict) and _has_cell(row, names) for row in rows):
        return iter(rows)  # orient="index"
    return None


def frame_columns(frame: Fields) -> list[str] | None:
    """Return the names of the columns, if the object is laid out as pandas lays out a table."""
    if isinstance(frame.get("columns"), list) and "data" in frame:
        return list(map(str, frame["columns"]))
    if not is_numbered(frame):
        return None
    first = next(iter(frame.values()))
    return list(first if _has_numbers_for_keys(frame) else frame)


def is_numbered(frame: Fields) -> bool:
    """Return whether a table's rows have numbers for labels, which a program's settings lack."""
    if not frame or not all(isinstance(value, dict) for value in frame.values()):
        return False
    return _has_numbers_for_keys(frame) or all(map(_has_numbers_for_keys, frame.values()))


def _by_column(frame: Fields, names: Sequence[str]) -> Iterator[Fields] | None:
    """Read orient="columns", or a list for each column."""
    texts, columns = frame[key_of(frame, *names) or ""], frame.values()
    if not _is_nested(texts) or any(type(column) is not type(texts) for column in columns):
        return None
    if any(map(_is_nested, texts if isinstance(texts, list) else texts.values())):
        return None
    if isinstance(texts, list) and all(len(column) == len(texts) for column in columns):
        return (dict(zip(frame, row, strict=True)) for row in zip(*columns, strict=True))
    if isinstance(texts, dict) and not any(map(texts.keys().isdisjoint, columns)):
        return ({name: column.get(label) for name, column in frame.items()} for label in texts)
    return None


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list)


def _has_cell(row: Fields, names: Sequence[str]) -> bool:
    key = key_of(row, *names)
    return key is not None and not _is_nested(row[key])


def _has_numbers_for_keys(value: Fields) -> bool:
    return bool(value) and all(key.isdigit() for key in value)

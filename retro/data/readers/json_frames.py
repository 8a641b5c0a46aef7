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
    texts = frame[key_of(frame, *names) or ""]
    if not isinstance(texts, dict | list):
        return None
    labels = _labels(texts)
    if not all(
        type(column) is type(texts) and _labels(column) == labels for column in frame.values()
    ):
        return None
    if any(isinstance(texts[label], dict | list) for label in labels):
        return None
    return ({name: column[label] for name, column in frame.items()} for label in labels)


def _labels(column: Any) -> Any:
    return column.keys() if isinstance(column, dict) else range(len(column))


def _has_cell(row: Fields, names: Sequence[str]) -> bool:
    key = key_of(row, *names)
    return key is not None and not isinstance(row[key], dict | list)


def _has_numbers_for_keys(value: Fields) -> bool:
    return bool(value) and all(key.isdigit() for key in value)

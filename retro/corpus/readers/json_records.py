"""Records in JSON Lines, in JSON arrays, in objects that wrap such arrays, and in data frames."""

import json
import re
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from retro.corpus import records
from retro.corpus.input_file import InputFile
from retro.corpus.readers.json_stream import InvalidJSONError, JSONCursor, parse, try_parse
from retro.corpus.records import (
    Fields,
    NoRecordsError,
    Record,
    Records,
    TooLargeError,
    TooManyValuesError,
    UndecodableError,
    UnreadableError,
    bounded_lines,
    find_key,
    is_too_large,
    is_unicode,
    require_fits,
)
from retro.errors import RetroError, require

JSON_LINES = (".jsonl", ".ndjson")
_PREVIEW = 1 << 22  # an object of more characters is taken for a wrapper before its end is seen
_PANDAS_START = re.compile(r'\{"(columns":\[|schema":\{"fields":|\d+":\{|[^"]*":\{"\d+":)')
_SPREAD_OVER_LINES = re.compile(r'\[\s*\{|\{\s*\n\s*"|\{.*\[\s*\n')


def json_records(file: InputFile, names: Sequence[str]) -> Records:
    """Yield the records of a JSON file: the objects that have one of the fields `names`."""
    start = file.sample().lstrip()
    if start.startswith("{") and start.count("\n") < 2:  # its first lines may be long
        start = file.sample(_PREVIEW).lstrip()
    if _is_line_by_line(start, names, file.suffix in JSON_LINES):
        yield from _lines(file)
        return
    is_empty = True
    with file.open_text(errors="surrogateescape") as stream:
        reader = _RecordFinder(JSONCursor(stream, str(file)), file, names)
        try:
            for record in reader.read():
                is_empty = False
                yield record
        except InvalidJSONError:
            is_json = file.suffix == ".json" or _SPREAD_OVER_LINES.match(start)
            is_meant = is_json and file.is_named and mentions(start, names[0])
            if not is_empty or is_meant or file.suffix in JSON_LINES:
                raise
    if is_empty:
        raise NoRecordsError(str(file), names[0], reader.other_fields, reader.is_table)


def mentions(text: str, name: str) -> bool:
    """Return whether JSON text, valid or not, has the field `name` anywhere."""
    return bool(re.search(rf'"{re.escape(name)}"\s*:', text, flags=re.IGNORECASE))


def _is_line_by_line(start: str, names: Sequence[str], has_jsonl_suffix: bool) -> bool:
    """Return whether a file that begins with `start` is JSON Lines.

    The suffix cannot decide alone: JSON Lines are often named `.json`, and arrays `.jsonl`.
    """
    if _SPREAD_OVER_LINES.match(start):
        return False
    first, _, rest = start.partition("\n")
    second = rest.lstrip().partition("\n")[0]
    value = try_parse(first)
    is_frame = isinstance(value, dict) and _frame_rows(value, names) is not None
    if not second and (is_frame or _PANDAS_START.match(first)):
        return False
    has_more = first.startswith("{") and isinstance(try_parse(second), dict)
    return has_jsonl_suffix or has_more or _has_field(value, names)


def _has_field(value: Any, names: Sequence[str]) -> bool:
    return isinstance(value, dict) and find_key(value, *names) is not None


def _lines(file: InputFile) -> Records:
    path = str(file)
    with file.open_text(errors="surrogateescape") as stream:
        for number, line in enumerate(bounded_lines(stream), start=1):
            location = f"{path}:{number}"
            if is_too_large(len(line)):
                yield TooLargeError(location)
            elif not is_unicode(line):
                yield UndecodableError(location, file.encoding)
            elif line := line.strip():
                yield _line_record(line, location, number)


def _line_record(line: str, location: str, number: int) -> Record | RetroError:
    try:
        fields = parse(line, location)
    except UnreadableError as error:
        return error
    if not isinstance(fields, dict):
        return RetroError(f"{location} is not a JSON object; put one on each line")
    return Record(location, number, fields)


class _RecordFinder:
    """Finds the records in a stream of JSON values.

    If there are none, `other_fields` and `is_table` describe what it found instead, for the error.
    """

    def __init__(self, cursor: JSONCursor, file: InputFile, names: Sequence[str]) -> None:
        self._cursor, self._file, self._names = cursor, file, names
        self._position = 0  # numbers an array's records, which may all be on one line
        self.other_fields: list[str] = []
        self.is_table = False

    def read(self) -> Records:
        """Yield the records of one value, or of several in a row as jq and cat write them."""
        cursor, is_first = self._cursor, True
        while opening := cursor.peek():
            if opening == "{":
                yield from self._object(is_first)
            else:
                yield from self._array(is_wrapped=False)
                if not self._position:
                    return
            is_first = False

    def _object(self, is_first: bool) -> Records:
        """Yield a record, the rows of a data frame, or the records in a wrapper's arrays."""
        cursor = self._cursor
        location, line, position = cursor.location, cursor.line, self._position
        if _has_field(cursor.preview(_PREVIEW), self._names):
            fields, is_decodable = cursor.value(), cursor.was_decodable
        else:
            fields, is_decodable = yield from self._members()
        is_spread, has_field = cursor.line > line, _has_field(fields, self._names)
        is_alone = is_first and not cursor.peek()
        rows = None
        if is_alone and not self._position:
            rows = _frame_rows(fields, self._names)
        if rows is not None:
            is_doubtful = not _is_numbered(fields)
            for row in rows:
                is_row_decodable = is_decodable or is_unicode(json.dumps(row, ensure_ascii=False))
                yield self._next_record(line, row, is_row_decodable, is_doubtful)
        elif has_field or not (is_alone or self._position > position):
            yield self._record(location, line, fields, is_decodable, is_spread and is_alone)
        self.other_fields = self.other_fields or list(fields)
        # Settings such as package.json have arrays of objects too, among much else.
        if sum(map(_is_nested, fields.values())) != 1:
            self.is_table = False
        if columns := _frame_columns(fields):
            self.other_fields, self.is_table = columns, True
            is_late = find_key(columns, *self._names) and next(iter(fields)) == "data"
            require(not is_late, f"{self._file} lists its data before its columns; swap them")

    def _members(self) -> Generator[Record | RetroError, None, tuple[Fields, bool]]:
        """Yield the records in an object's arrays. Return its fields and whether they decoded."""
        cursor, fields = self._cursor, Fields()
        location, start = cursor.location, cursor.offset
        has_field, is_decodable, values = False, True, 0
        for key in self._keys():
            has_field |= find_key([key], *self._names) is not None
            if cursor.peek() == "[" and not has_field:
                before = cursor.offset
                columns = fields.get("columns") if key == "data" else None
                fields[key] = yield from self._array(is_wrapped=True, columns=columns)
                count = len(fields[key]) + 1
                if not fields[key]:  # its records were streamed, so they do not count as held
                    start += cursor.offset - before
            else:
                fields[key], count = cursor.counted_value()
            is_decodable &= cursor.was_decodable
            require_fits(cursor.offset - start, location)
            values += count
            if values > records.MAX_VALUES:
                raise TooManyValuesError(location)
        return fields, is_decodable

    def _keys(self) -> Iterator[str]:
        for _ in self._cursor.items("{", "}"):
            key = self._cursor.value()
            self._cursor.take(":")
            yield str(key)

    def _array(
        self, is_wrapped: bool, columns: Any = None
    ) -> Generator[Record | RetroError, None, list[Any]]:
        """Yield an array's records, or else return its strings and numbers, which may be a column.

        Its first item says whether it holds records. In a wrapper, that must have the field.
        """
        cursor, holds_records, cells = self._cursor, None, list[Any]()
        array_location, start = cursor.location, cursor.offset
        header = list(map(str, columns)) if isinstance(columns, list) else []
        for count, _ in enumerate(cursor.items("[", "]")):
            line, value = cursor.line, cursor.value()
            if header and isinstance(value, list) and len(value) == len(header):
                value = dict(zip(header, value, strict=True))  # pandas' orient="split"
            if holds_records is None:
                if is_wrapped:
                    holds_records = _has_field(value, self._names)
                elif self._position or isinstance(value, dict | str | None):
                    holds_records = True
                else:
                    self._refuse_bare_row(value)
                    break
                if isinstance(value, dict) and not self.is_table:
                    self.other_fields, self.is_table = list(value), True
            if holds_records:
                is_bare = value is None or isinstance(value, str)
                fields = {"text": value} if is_bare else value
                yield self._next_record(line, fields, cursor.was_decodable, is_doubtful=is_bare)
            elif count > records.MAX_VALUES:
                raise TooManyValuesError(array_location)
            elif not isinstance(value, dict | list):
                cells.append(value)
                require_fits(cursor.offset - start, array_location)
        return cells

    def _refuse_bare_row(self, value: Any) -> None:
        """Refuse a named table without column names, which must not pass for plain text."""
        is_row = isinstance(value, list) and any(isinstance(cell, str) for cell in value)
        require(
            not (is_row and self._file.is_named and self._file.suffix == ".json"),
            f"{self._file} holds rows without the names of their columns; save each row as an "
            "object, as pandas does with orient='records'",
        )

    def _next_record(
        self, line: int, value: Any, is_decodable: bool, is_doubtful: bool
    ) -> Record | RetroError:
        self._position += 1
        location = f"{self._file}:{line} (record {self._position})"
        return self._record(location, self._position, value, is_decodable, is_doubtful)

    def _record(
        self, location: str, number: int, value: Any, is_decodable: bool, is_doubtful: bool
    ) -> Record | RetroError:
        if not is_decodable:
            return UndecodableError(location, self._file.encoding)
        if not isinstance(value, dict):
            return RetroError(f"{location} is not a JSON object; make it one")
        return Record(location, number, value, is_doubtful)


def _frame_rows(frame: Fields, names: Sequence[str]) -> Iterator[Fields] | None:
    """Return the rows of an object that is a pandas table with one of the columns `names`."""
    if find_key(frame, *names) is not None:
        return _by_column(frame, names)
    rows = frame.values()
    if rows and all(isinstance(row, dict) and _has_cell(row, names) for row in rows):
        return iter(rows)  # orient="index"
    return None


def _frame_columns(frame: Fields) -> list[str] | None:
    """Return the names of the columns, if the object is laid out as pandas lays out a table."""
    if isinstance(frame.get("columns"), list) and "data" in frame:
        return list(map(str, frame["columns"]))
    if not _is_numbered(frame):
        return None
    if _has_numbers_for_keys(frame):  # orient="index"
        return list(next(iter(frame.values())))
    return list(frame)


def _is_numbered(frame: Fields) -> bool:
    """Return whether a table's rows have numbers for labels, which a program's settings lack."""
    if not frame or not all(isinstance(value, dict) for value in frame.values()):
        return False
    return _has_numbers_for_keys(frame) or all(map(_has_numbers_for_keys, frame.values()))


def _by_column(frame: Fields, names: Sequence[str]) -> Iterator[Fields] | None:
    """Return the rows of a table that has an object (orient="columns") or a list per column."""
    texts, columns = frame[find_key(frame, *names) or ""], frame.values()
    if not _is_nested(texts) or any(type(column) is not type(texts) for column in columns):
        return None
    cells = texts if isinstance(texts, list) else texts.values()
    if any(map(_is_nested, cells)):
        return None
    if isinstance(texts, list) and all(len(column) == len(texts) for column in columns):
        return (dict(zip(frame, row, strict=True)) for row in zip(*columns, strict=True))
    if isinstance(texts, dict) and not any(map(texts.keys().isdisjoint, columns)):
        return ({name: column.get(label) for name, column in frame.items()} for label in texts)
    return None


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list)


def _has_cell(row: Fields, names: Sequence[str]) -> bool:
    key = find_key(row, *names)
    return key is not None and not _is_nested(row[key])


def _has_numbers_for_keys(value: Fields) -> bool:
    return bool(value) and all(key.isdigit() for key in value)

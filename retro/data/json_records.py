"""Records in JSON Lines, in JSON arrays, and in objects that wrap such arrays."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from retro.data.json_cursor import Cursor, InvalidJSONError
from retro.data.records import (
    Fields,
    NoRecordsError,
    Record,
    Records,
    TooLargeError,
    UndecodableError,
    bounded_lines,
    is_too_large,
    is_unicode,
    key_of,
)
from retro.data.source import Source
from retro.errors import RetroError

JSON_LINES = (".jsonl", ".ndjson")
_PREVIEW = 1 << 22  # an object of more characters is taken for a wrapper before its end is seen
_SPREAD_OVER_LINES = re.compile(r'\[\s*\{|\{\s*\n\s*"|\{.*\[\s*\n')


def json_records(source: Source, names: Sequence[str]) -> Records:
    """The records, where one of the fields `names` tells a record from what is around it."""
    start = source.sample().lstrip()
    if start.startswith("{") and start.count("\n") < 2:  # its first lines may be long
        start = source.sample(_PREVIEW).lstrip()
    if _is_line_by_line(start, names, source.suffix in JSON_LINES):
        yield from _lines(source)
        return
    is_empty = True
    with source.open_text(errors="surrogateescape") as file:
        reader = _Values(Cursor(file, str(source)), source, names)
        try:
            for record in reader.records():
                is_empty = False
                yield record
        except InvalidJSONError:
            is_json = source.suffix == ".json" or _SPREAD_OVER_LINES.match(start)
            is_meant = is_json and source.is_named and mentions(start, names[0])
            if not is_empty or is_meant or source.suffix in JSON_LINES:
                raise
    if is_empty:
        raise NoRecordsError(str(source), names[0], reader.other_fields, reader.is_table)


def mentions(text: str, name: str) -> bool:
    """Whether JSON, valid or not, has the field somewhere."""
    return bool(re.search(rf'"{re.escape(name)}"\s*:', text, flags=re.IGNORECASE))


def parsed(text: str) -> Any:
    """The JSON value, or None if `text` is not one."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_line_by_line(start: str, names: Sequence[str], is_so_named: bool) -> bool:
    """JSON Lines are often named `.json`, and arrays `.jsonl`."""
    if _SPREAD_OVER_LINES.match(start):
        return False
    first, _, rest = start.partition("\n")
    second = rest.lstrip().partition("\n")[0]
    has_more = first.startswith("{") and isinstance(parsed(second), dict)
    return is_so_named or has_more or _has(parsed(first), names)


def _has(value: Any, names: Sequence[str]) -> bool:
    return isinstance(value, dict) and key_of(value, *names) is not None


def _lines(source: Source) -> Records:
    path = str(source)
    with source.open_text(errors="surrogateescape") as file:
        for number, line in enumerate(bounded_lines(file), start=1):
            place = f"{path}:{number}"
            if is_too_large(len(line)):
                yield TooLargeError(place)
            elif not is_unicode(line):
                yield UndecodableError(place, source.encoding)
            elif line := line.strip():
                fields = parsed(line)
                if isinstance(fields, dict):
                    yield Record(place, number, fields)
                else:
                    yield RetroError(f"{place} is not a JSON object; put one on each line")


class _Values:
    """Finds the records in a JSON text, or else what it has in their place."""

    def __init__(self, cursor: Cursor, source: Source, names: Sequence[str]) -> None:
        self._cursor, self._source, self._names = cursor, source, names
        self._position = 0  # an array may be on one line, so lines make no ids
        self.other_fields: list[str] = []
        self.is_table = False

    def records(self) -> Records:
        """Of one value, or of several in a row as jq and cat write them."""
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
        """A record, or a wrapper whose arrays hold records."""
        cursor, fields = self._cursor, Fields()
        place, line, start, position = cursor.place, cursor.line, cursor.offset, self._position
        if _has(cursor.preview(_PREVIEW), self._names):
            fields = cursor.value()
        else:
            has_field = False
            for key in self._keys():
                has_field |= key_of([key], *self._names) is not None
                if cursor.peek() == "[" and not has_field:
                    before = cursor.offset
                    yield from self._array(is_wrapped=True)
                    fields[key], start = [], start + cursor.offset - before
                else:
                    fields[key] = cursor.value()
                if is_too_large(cursor.offset - start):
                    raise TooLargeError(place)
        is_spread, has_field = cursor.line > line, _has(fields, self._names)
        is_alone = is_first and not cursor.peek()
        if has_field or not (is_alone or self._position > position):
            yield self._record(place, line, fields, is_doubtful=is_spread and is_alone)
        self.other_fields = self.other_fields or list(fields)
        # Settings such as package.json have arrays of objects too, among much else.
        self.is_table &= sum(isinstance(x, list | dict) for x in fields.values()) == 1

    def _keys(self) -> Iterator[str]:
        for _ in self._cursor.items("{", "}"):
            key = self._cursor.value()
            self._cursor.take(":")
            yield str(key)

    def _array(self, is_wrapped: bool) -> Records:
        """Its first item says whether it holds records. In a wrapper, that must have the field."""
        cursor, holds_records = self._cursor, None
        for _ in cursor.items("[", "]"):
            line, value = cursor.line, cursor.value()
            if holds_records is None:
                is_item = bool(self._position) or isinstance(value, dict | str | None)
                holds_records = _has(value, self._names) if is_wrapped else is_item
                if not (is_wrapped or holds_records):
                    return
                if isinstance(value, dict) and not self.is_table:
                    self.other_fields, self.is_table = list(value), True
            if holds_records:
                self._position += 1
                place = f"{self._source}:{line} (record {self._position})"
                is_bare = value is None or isinstance(value, str)
                fields = {"text": value} if is_bare else value
                yield self._record(place, self._position, fields, is_doubtful=is_bare)

    def _record(
        self, place: str, number: int, value: Any, is_doubtful: bool = False
    ) -> Record | RetroError:
        if not self._cursor.was_decodable:
            return UndecodableError(place, self._source.encoding)
        if not isinstance(value, dict):
            return RetroError(f"{place} is not a JSON object; make it one")
        return Record(place, number, value, is_doubtful)

"""Parsing JSON of any size one value at a time, within limits on depth and on count."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from retro.corpus import records
from retro.corpus.records import (
    BLOCK,
    TooLargeError,
    TooManyValuesError,
    UnreadableError,
    is_too_large,
    is_unicode,
)

_STRUCTURE = re.compile(r'([\[{])|([\]}])|(,)|"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_OPENING, _CLOSING, _COMMA = 1, 2, 3  # its groups

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_TOKEN = 16  # an error this near the end of the window may be a token that was cut


class InvalidJSONError(UnreadableError):
    """Text that is not JSON."""

    def __init__(self, location: str, problem: str) -> None:
        super().__init__(f"{location} is not valid JSON ({problem}); correct it")


class _TooDeepError(InvalidJSONError):
    """JSON that is nested deeper than Python's parser can go."""

    def __init__(self, location: str) -> None:
        UnreadableError.__init__(
            self, f"{location} is nested past the limit of about 1,000 levels; flatten it"
        )


def _count_values(text: str, start: int = 0) -> int:
    """Count the values in the array or object at `start`, and stop just past the limit."""
    count = depth = 0
    for match in _STRUCTURE.finditer(text, start):
        kind = match.lastindex
        if kind == _CLOSING:
            depth -= 1
        elif kind == _OPENING:
            count += 1
            depth += 1
        elif kind == _COMMA:
            count += 1
        if depth <= 0 or count > records.MAX_VALUES:
            break
    return count


def _require_few_values(text: str, start: int, location: str) -> None:
    """Refuse too many values before parsing them, as a parsed `[]` takes twenty times its text."""
    limit = records.MAX_VALUES
    may_be_over = len(text) - start > limit and sum(text.count(x, start) for x in "[{,") > limit
    if may_be_over and _count_values(text, start) > limit:
        raise TooManyValuesError(location)


def parse(text: str, location: str) -> Any:
    """Return the value, or None if `text` is not one. Raise if it is over a limit."""
    _require_few_values(text, 0, location)
    try:
        return json.loads(text)
    except ValueError:
        return None
    except RecursionError:
        raise _TooDeepError(location) from None


def try_parse(text: str) -> Any:
    """Return the value, or None if `text` is not one or is over a limit."""
    try:
        return parse(text, "")
    except UnreadableError:
        return None


class JSONCursor:
    """A position in a JSON stream. It holds only a window of the text in memory."""

    def __init__(self, stream: TextIO, path: str) -> None:
        self._stream, self._path = stream, path
        self._window, self._at = "", 0
        self.line, self.offset = 1, 0
        self.was_decodable = True  # of the last value

    @property
    def location(self) -> str:
        return f"{self._path}:{self.line}"

    def peek(self) -> str:
        """Skip spaces, and return the next character without consuming it, or "" at the end."""
        while True:
            space = _SPACE.match(self._window, self._at)
            assert space, "the pattern matches an empty string too"
            self._advance(space.end())
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]

    def take(self, expected: str) -> str:
        """Consume and return the next character, which must be one of `expected`."""
        found = self.peek()
        if not found or found not in expected:
            raise InvalidJSONError(self.location, f"expecting {' or '.join(map(repr, expected))}")
        self._advance(self._at + 1)
        return found

    def value(self) -> Any:
        """Consume and return the next value."""
        self.peek()
        value, end = self._parse(None)
        self.was_decodable = is_unicode(self._window[self._at : end])
        self._advance(end)
        return value

    def counted_value(self) -> tuple[Any, int]:
        """Consume the next value, and return it with the number of values that it is made of."""
        self.peek()
        start = self.offset
        value = self.value()
        if not isinstance(value, dict | list):
            return value, 1
        return value, _count_values(self._window, self._at - (self.offset - start))

    def preview(self, characters: int) -> Any:
        """Return the next value without consuming it, or None if it is invalid or too long."""
        self.peek()
        try:
            return self._parse(characters)[0]
        except UnreadableError:
            return None

    def items(self, opening: str, closing: str) -> Iterator[None]:
        """Yield before each item of an array or object. The caller consumes the item."""
        self.take(opening)
        if self.peek() == closing:
            self.take(closing)
            return
        yield
        while self.take("," + closing) == ",":
            self.peek()  # to the item's line
            yield

    def _parse(self, max_characters: int | None) -> tuple[Any, int]:
        """Return the next value and its end in the window, reading more text until it is whole."""
        while True:
            held = len(self._window) - self._at
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or self._is_near_end(error.pos)
                if is_cut and (is_too_large(held) or (max_characters and held > max_characters)):
                    raise TooLargeError(self.location) from None
                if is_cut and self._read_more():
                    _require_few_values(self._window, self._at, self.location)
                    continue
                line = self.line + self._window.count("\n", self._at, error.pos)
                problem = error.msg.removesuffix(" at").removesuffix(" starting").lower()
                raise InvalidJSONError(f"{self._path}:{line}", problem) from None
            except RecursionError:
                raise _TooDeepError(self.location) from None
            except ValueError:
                raise InvalidJSONError(self.location, "too long a number") from None
            if is_too_large(end - self._at):
                raise TooLargeError(self.location)
            if not (self._is_near_end(end) and self._read_more()):  # a number may go on
                return value, end

    def _is_near_end(self, position: int) -> bool:
        return position + _LONGEST_TOKEN >= len(self._window)

    def _advance(self, end: int) -> None:
        self.line += self._window.count("\n", self._at, end)
        self.offset += end - self._at
        self._at = end

    def _read_more(self) -> bool:
        """Double the window, so that a long value is parsed only a few times. False at the end."""
        held = len(self._window) - self._at
        more = self._stream.read(max(BLOCK, min(held, records.MAX_DOCUMENT_CHARACTERS - held + 1)))
        if more:
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

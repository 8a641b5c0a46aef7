"""Parsing one JSON value within the limits on its depth and on how many values it holds."""

import json
import re
from typing import Any

from retro.data import records
from retro.data.records import TooManyValuesError, UnreadableError

_STRUCTURE = re.compile(r'([\[{])|([\]}])|(,)|"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_OPENING, _CLOSING = 1, 2  # its groups


class InvalidJSONError(UnreadableError):
    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place} is not valid JSON ({problem}); correct it")


class TooDeepError(InvalidJSONError):
    def __init__(self, place: str) -> None:
        UnreadableError.__init__(
            self, f"{place} is nested past the limit of about 1,000 levels; flatten it"
        )


def count_values(text: str, start: int = 0) -> int:
    """Count the values in the array or object at `start`, and stop just past the limit."""
    count = depth = 0
    for match in _STRUCTURE.finditer(text, start):
        kind = match.lastindex
        if kind == _CLOSING:
            depth -= 1
        elif kind:
            count += 1
            depth += kind == _OPENING
        if depth <= 0 or count > records.MAX_VALUES:
            break
    return count


def require_few_values(text: str, start: int, place: str) -> None:
    """Refuse a value before it is parsed, when each `[]` would take twenty times its size."""
    limit = records.MAX_VALUES
    may_be_over = len(text) - start > limit and sum(text.count(x, start) for x in "[{,") > limit
    if may_be_over and count_values(text, start) > limit:
        raise TooManyValuesError(place)


def parse(text: str, place: str) -> Any:
    """Return the value, or None if `text` is not one. Raise if it is over a limit."""
    require_few_values(text, 0, place)
    try:
        return json.loads(text)
    except ValueError:
        return None
    except RecursionError:
        raise TooDeepError(place) from None


def parsed(text: str) -> Any:
    """Return the value, or None if `text` is not one or is over a limit."""
    try:
        return parse(text, "")
    except UnreadableError:
        return None

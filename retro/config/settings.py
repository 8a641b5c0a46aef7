"""The base class of all settings, which checks types and names the option in each error."""

import dataclasses
import math
import numbers
import types
import typing
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Literal, Self

from retro.errors import RetroError, require, require_known

_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    type(None): "null",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A frozen group of options, whose values are converted to the types of their fields."""

    prefix: ClassVar[str] = ""  # how users spell the group, such as "model."

    def __post_init__(self) -> None:
        kind: type = type(self)
        hints = _type_hints(kind)
        for field in dataclasses.fields(self):
            try:
                value = _converted(getattr(self, field.name), hints[field.name])
            except TypeError:
                raise self._error(field.name, _describe(hints[field.name])) from None
            object.__setattr__(self, field.name, value)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build the settings from `values`, and refuse unknown keys."""
        require(isinstance(values, Mapping), f"{cls.prefix[:-1]} is a group; set one of its keys")
        require_known(values, (field.name for field in dataclasses.fields(cls)), cls.prefix)
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values."""
        items = dataclasses.asdict(self).items()
        return {name: list(value) if isinstance(value, tuple) else value for name, value in items}

    def _option(self, name: str) -> str:
        """Return what users call the field `name`: a dotted key, or else an argument."""
        if self.prefix:
            return self.prefix + name
        return f"`{name}`"

    def _error(self, name: str, expected: str) -> RetroError:
        return RetroError(f"{self._option(name)} is {getattr(self, name)!r}; it must be {expected}")

    def _check(self, name: str, holds: object, expected: str) -> None:
        if not holds:
            raise self._error(name, expected)

    def _check_at_least(self, minimum: int, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self._check(name, value is None or value >= minimum, f"at least {minimum}")

    def _check_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self._check(name, value is None or value > 0, "above 0")

    def _check_fraction(self, *names: str) -> None:
        for name in names:
            self._check(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")


@cache
def _type_hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _converted(value: Any, hint: Any) -> Any:
    """Return `value` as the type `hint`, or raise `TypeError` if that would change it."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if origin is types.UnionType:  # always `X | None`
        return None if value is None else _converted(value, arguments[0])
    if origin is tuple and isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(_converted(item, arguments[0]) for item in value)
    if origin is Literal and value in arguments:
        return value
    if is_number and math.isfinite(value) and hint in (int, float) and hint(value) == value:
        return hint(value)
    if (hint in (bool, str) or dataclasses.is_dataclass(hint)) and isinstance(value, hint):
        return value
    raise TypeError


def _describe(hint: Any) -> str:
    """Return the type `hint` in words, for an error message."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    if origin is tuple and arguments[0] is str:
        return "a list of strings"
    if origin is tuple and arguments[0] is float:
        return "a list of numbers"
    if origin is tuple:
        return "a list of whole numbers"
    return _KINDS[hint]

"""The error that users see."""

import difflib
import importlib
import textwrap
from collections.abc import Iterable
from types import ModuleType


class RetroError(ValueError):
    """Bad input. The message is one line that names the file or option, and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RetroError(message)


def one_line(error: object) -> str:
    """Another library's message, cut to fit inside one of ours."""
    return textwrap.shorten(str(error), 300) or type(error).__name__


def require_known(names: Iterable[str], known: Iterable[str], prefix: str = "") -> None:
    """Refuse the first of `names` that is not a `known` option, and suggest the nearest."""
    options = sorted(known)
    for name in names:
        if name not in options:
            nearest = difflib.get_close_matches(str(name), options, n=1)
            hint = f"did you mean {prefix}{nearest[0]}?" if nearest else f"use {', '.join(options)}"
            raise RetroError(f"unknown option {prefix}{name}; {hint}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RetroError(
            f"{module} is not installed; run pip install '.[{extra}]' in retro's source folder"
        ) from error

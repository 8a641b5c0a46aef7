"""`RetroError`, the error that users see, and the checks that raise it."""

import difflib
import errno
import importlib
import sys
import textwrap
from collections.abc import Iterable
from types import ModuleType

from retro.terminal import escaped_line

# PyTorch, CUDA and the C++ libraries raise `RuntimeError`, and say so only in words.
_OUT_OF_MEMORY = (
    "out of memory",
    "allocate memory",
    "bad_alloc",
    "_alloc_failed",
    "size calculation overflowed",
)


class RetroError(ValueError):
    """Bad input. The message is one line that names the cause and the remedy.

    A message puts Python in backticks: `out`, `replace=True`, `retro.prepare` or a whole call. The
    command line shows its own spelling in their place, such as --out.
    """

    def __str__(self) -> str:
        return escaped_line(super().__str__())


def require(condition: object, message: str) -> None:
    """Raise a `RetroError` with `message` unless `condition` holds."""
    if not condition:
        raise RetroError(message)


def one_line(error: object) -> str:
    """Shorten another library's message to fit inside one of ours."""
    return textwrap.shorten(str(error), 300) or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on any device."""
    if isinstance(error, RuntimeError):
        return any(words in str(error).lower() for words in _OUT_OF_MEMORY)
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def require_known(
    names: Iterable[str], known: Iterable[str], prefix: str = "", otherwise: str | None = None
) -> None:
    """Refuse the first of `names` that is not a `known` option, and suggest the nearest.

    If none is near, the remedy is `otherwise`, or else a list of them all.
    """
    options = sorted(known)
    for name in names:
        if name not in options:
            hint = otherwise or f"use {', '.join(options)}"
            if nearest := difflib.get_close_matches(str(name), options, n=1):
                hint = f"did you mean {prefix}{nearest[0]}?"
            raise RetroError(f"unknown option {prefix}{name}; {hint}")


def require_supported_system() -> None:
    """Refuse an operating system or a version of Python that retro does not run on."""
    require(
        sys.platform == "linux",
        f"retro runs only on Linux, and this is {sys.platform}; use WSL, a container or a virtual "
        "machine",
    )
    require(sys.version_info < (3, 14), "retro needs Python 3.11, 3.12 or 3.13; use one of those")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RetroError(
            f"{module} is not installed; run pip install '.[{extra}]' in retro's source folder"
        ) from error

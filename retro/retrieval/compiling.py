"""Compiling the search's inner loops with Numba."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(**options: Any) -> Any:
    """Return a decorator that compiles a function, which then runs without the GIL."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(nogil=True, cache=True, **options)(function)
        except RuntimeError:  # no folder for the cache is writable, so each process compiles anew
            return numba.njit(nogil=True, **options)(function)

    return decorate

"""Sliding windows, in which every position is scored once."""

from collections.abc import Iterator
from typing import NamedTuple


class Window(NamedTuple):
    """The model reads from `start` to `end`, and what comes before `scored` is only context."""

    start: int
    scored: int
    end: int


def sliding_windows(
    first: int, stop: int, length: int, stride: int, unit: int = 1
) -> Iterator[Window]:
    """Score the positions from `first` to `stop`, in windows of at most `length`.

    Each starts at a multiple of `unit`, which divides `length` and `stride`, and as early as it
    can. Only one that starts at 0 scores more than `stride` positions.
    """
    while first < stop:
        end = min(stop, max(length, (first + stride) // unit * unit))
        yield Window(max(0, -((length - end) // unit) * unit), first, end)
        first = end

"""Encoding a long text a window at a time, since encoders need 100 bytes or more per character.

No cut is safe for every tokenizer: some mark the start of a text, and some texts have no spaces.
So windows overlap, and are joined where both give the same tokens.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

Encode = Callable[[str], list[int]]

_OVERLAP = 2048  # characters
_MAX_SHIFT = 256  # starts to try for an overlap, which is the length of the longest tokens
_MIN_SHARED_TOKENS = 8
_NON_SPACE = re.compile(r"\S")


class _Window(NamedTuple):
    """A range of the text's characters, and the ids that it has when encoded alone."""

    start: int
    end: int
    ids: list[int]


def encode_in_windows(encode: Encode, text: str, size: int) -> Iterable[int]:
    """Return the ids of `encode(text)`, from calls on about `size` characters each."""
    if len(text) <= size:
        return encode(text)
    return itertools.chain.from_iterable(_joined_windows(encode, text, size))


def _joined_windows(encode: Encode, text: str, size: int) -> Iterator[list[int]]:
    """Yield each window's ids, from its seam with the last window to its seam with the next."""

    def encode_window(start: int, length: int) -> _Window:
        # How a run of spaces is split may depend on what follows it, however far away.
        found = _NON_SPACE.search(text, start + length)
        end = found.end() if found else len(text)
        return _Window(start, end, encode(text[start:end]))

    window, first_id = encode_window(0, size), 0
    while window.end < len(text):
        if overlap := _overlap(encode, text, window):
            following = encode_window(overlap.start, window.end - overlap.start + size)
            num_shared = len(overlap.ids)
            # The overlap's last tokens may be spoilt by its end, so the seam is in its middle.
            if following.ids[: num_shared * 3 // 4] == overlap.ids[: num_shared * 3 // 4]:
                yield window.ids[first_id : -(num_shared // 2)]
                window, first_id = following, num_shared - num_shared // 2
                continue
        window = encode_window(window.start, 2 * (window.end - window.start))  # no seam was found
    yield window.ids[first_id:]


def _overlap(encode: Encode, text: str, window: _Window) -> _Window | None:
    """Find a tail of `window` that, encoded alone, soon has the same ids as the window.

    In a run of one character, or of digits, that depends on just where the tail starts.
    """
    first = window.end - _OVERLAP
    for start in range(first, first + _MAX_SHIFT):
        ids = encode(text[start : window.end])
        if len(ids) < _MIN_SHARED_TOKENS:
            break
        settled = ids[len(ids) // 4 :]
        if window.ids[-len(settled) :] == settled:
            return _Window(start, window.end, ids)
    return None

"""Sorting the positions of a text by the tokens that lead up to them, compiled by Numba.

This gives the suffix array of the reversed text, to a depth of `MAX_SUFFIX` tokens. A library's
suffix array is built whole, in one process's memory. This one is built in pieces: a position's
*key* packs its last few tokens, and each piece is a range of keys.

A text holds its documents one after another, each after a separator, which is the highest value of
the text's type. Nothing before a separator counts, and equal positions stay in the text's order.
"""

import numpy as np

from retro.retrieval.index.kernels import compiled
from retro.store.arrays import Array

MAX_SUFFIX = 32  # tokens. It is part of the stored format
HIGHEST_KEY = (1 << 63) - 1


@compiled()
def key_at(text: Array, position: int, bits: int) -> int:
    """Pack the tokens up to `position` with `bits` for each, and the last one highest."""
    separator, key = (1 << bits) - 1, 0
    for _ in range(63 // bits):
        token = min(int(text[position]), separator)
        key = key << bits | token
        position -= token != separator
    return key


@compiled()
def _select(text: Array, bits: int, low: int, high: int, positions: Array) -> int:
    """Count the positions whose keys are from `low` to below `high`, and list as many as fit.

    A document's last position is left out, as nothing follows it.
    """
    separator, highest_token, count = (1 << bits) - 1, bits * (63 // bits - 1), 0
    key = at_separator = key_at(text, 0, bits)
    for position in range(1, len(text) - 1):
        token = np.int64(text[position])
        if token >= separator:
            key = at_separator
            continue
        key = token << highest_token | key >> bits
        if low <= key < high and text[position + 1] < separator:
            if count < len(positions):
                positions[count] = position
            count += 1
    return count


@compiled()
def sorted_positions(text: Array, bits: int, low: int, high: int) -> Array:
    """Return the positions whose keys are from `low` to below `high`, in order."""
    positions = np.empty(_select(text, bits, low, high, np.empty(0, np.uint32)), np.uint32)
    _select(text, bits, low, high, positions)
    separator, tokens_per_key = (1 << bits) - 1, 63 // bits
    tied = [(0, len(positions), 0)]  # ranges whose positions agree to some depth
    while tied:
        start, stop, depth = tied.pop()
        too_deep = bits * max(0, depth + tokens_per_key - MAX_SUFFIX)
        unsorted, keys = positions[start:stop].copy(), np.empty(stop - start, np.int64)
        for number, position in enumerate(unsorted):
            keys[number] = key_at(text, np.int64(position) - depth, bits) >> too_deep
        order, first = np.argsort(keys, kind="mergesort"), 0
        for number in range(len(order)):
            positions[start + number], key = unsorted[order[number]], keys[order[number]]
            if number + 1 < len(order) and keys[order[number + 1]] == key:
                continue
            goes_on = depth + tokens_per_key < MAX_SUFFIX and key & separator != separator
            if goes_on and number > first:
                tied.append((start + first, start + number + 1, depth + tokens_per_key))
            first = number + 1
    return positions

"""The terms of lexical search: hashed token n-grams."""

import numpy as np

from retro.data.arrays import ABSENT, Array
from retro.retrieval.compiling import compiled

ORDERS = np.array([1, 2, 4])
TERM_BITS = 40
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@compiled()
def hash_terms(tokens: Array, orders: Array) -> Array:
    """Hash the n-grams of `tokens` [rows, length] into [rows, length * orders].

    The terms that end latest come first. One that would leave the text, or that a row has
    already had, is `ABSENT`. The hash is part of the stored format.
    """
    rows, length = tokens.shape
    terms = np.full((rows, length * len(orders)), ABSENT, dtype=np.int64)
    slots = 1 << int(np.log2(terms.shape[1] + 1) + 3)
    seen = np.empty(slots, dtype=np.int64)
    for row in range(rows):
        seen[:] = ABSENT
        for end in range(length - 1, -1, -1):
            state, taken = np.uint64(0), 0
            for number, order in enumerate(orders):
                while taken < order and taken <= end and tokens[row, end - taken] != ABSENT:
                    state = (state + np.uint64(tokens[row, end - taken] + 1)) * _MULTIPLIER
                    state ^= state >> np.uint64(32)
                    taken += 1
                if taken < order:
                    break
                term = np.int64((state * _MULTIPLIER) >> np.uint64(64 - TERM_BITS))
                slot = term & (slots - 1)
                while seen[slot] != ABSENT and seen[slot] != term:
                    slot = (slot + 1) & (slots - 1)
                if seen[slot] == ABSENT:
                    seen[slot] = term
                    terms[row, (length - 1 - end) * len(orders) + number] = term
    return terms

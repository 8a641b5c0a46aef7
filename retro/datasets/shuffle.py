"""Passes over a dataset, each in an order of its own."""

from functools import lru_cache, partial

import numpy as np

from retro.store.arrays import Array


def permutation(size: int, seed: int, pass_number: int, corpus: int = 0) -> Array:
    """Return the order of one pass. Each `corpus` of a blend has orders of its own."""
    key = [seed, pass_number, 0, corpus] if corpus else [seed, pass_number]
    return np.random.default_rng(key).permutation(size)


class Shuffle:
    """An endless stream of the numbers below `size`."""

    def __init__(self, size: int, seed: int, corpus: int = 0) -> None:
        self._size = size
        self._order_of_pass = lru_cache(2)(partial(permutation, size, seed, corpus=corpus))

    def at(self, positions: Array) -> Array:
        """Return the numbers at `positions` in the stream."""
        passes, numbers = np.divmod(positions, self._size)
        for number in np.unique(passes).tolist():
            numbers[passes == number] = self._order_of_pass(number)[numbers[passes == number]]
        return numbers

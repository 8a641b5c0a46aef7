"""Which corpus has each position in the stream of sequences.

One period is laid out by Tijdeman's rule for the chairman assignment problem, and then repeats.
With k corpora, each one's count in any prefix is within 1 - 1/(2k - 2) of its share. So in any
window it is within 2 - 1/(k - 1), and in any whole number of periods it is exact.

The order is part of a run's format: another would change what a resumed run trains on.
"""

import heapq
from functools import lru_cache

import numpy as np

from retro.store.arrays import Array


def corpora_at(quotas: tuple[int, ...], positions: Array) -> tuple[Array, Array]:
    """Return the corpus at each of `positions`, and how many sequences it has given before.

    `quotas` has each corpus's number of sequences in a period.
    """
    corpora, turns = _period(quotas)
    periods, slots = np.divmod(positions, len(corpora))
    return corpora[slots], periods * np.array(quotas)[corpora[slots]] + turns[slots]


def counts_before(quotas: tuple[int, ...], position: int) -> list[int]:
    """Return how many sequences each corpus has given before `position`."""
    corpora, _ = _period(quotas)
    periods, slot = divmod(position, len(corpora))
    in_last = np.bincount(corpora[:slot], minlength=len(quotas)).tolist()
    return [periods * quota + count for quota, count in zip(quotas, in_last, strict=True)]


@lru_cache(maxsize=2)
def _period(quotas: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the corpus in each slot of a period, and which of its turns that is.

    A turn may not come so early that its corpus is too far ahead, nor so late that it is too far
    behind. Each slot goes to the most urgent of the turns that may come, and in a tie to the
    larger corpus.
    """
    period, parts = sum(quotas), max(2, 2 * len(quotas) - 2)

    def earliest(corpus: int, turn: int) -> int:
        return ((turn * parts + 1) * period - 1) // (parts * quotas[corpus])

    def latest(corpus: int, turn: int) -> int:
        return (turn * parts + parts - 1) * period // (parts * quotas[corpus])

    waiting = sorted((earliest(corpus, 0), corpus, 0) for corpus in range(len(quotas)))
    ready: list[tuple[int, int, int, int]] = []
    corpora, turns = np.empty(period, np.int32), np.empty(period, np.int32)
    for slot in range(period):
        while waiting and waiting[0][0] <= slot:
            _, corpus, turn = heapq.heappop(waiting)
            heapq.heappush(ready, (latest(corpus, turn), -quotas[corpus], corpus, turn))
        _, _, corpus, turn = heapq.heappop(ready)
        corpora[slot], turns[slot] = corpus, turn
        heapq.heappush(waiting, (earliest(corpus, turn + 1), corpus, turn + 1))
    return corpora, turns

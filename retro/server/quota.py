"""Limits on what open calls hold together, which calls of one size cannot use up for the rest."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from retro.server.protocol import ApiError

_SPARE_SHARE = 32  # each size class has this part of the limits to itself, once they are reached


class Claim(NamedTuple):
    size_class: Hashable
    places: int
    amount: int


class Quota:
    """So many `places`, and an `amount` of some `unit`. It is for one thread."""

    def __init__(self, places: int, amount: int, unit: str) -> None:
        self.places, self.amount, self._unit = places, amount, unit
        self._places: Counter[Hashable] = Counter()
        self._amounts: Counter[Hashable] = Counter()

    def take(self, claim: Claim) -> None:
        """Grant `claim` until `release`, or refuse it with a 429."""
        size, places, amount = claim
        fits_spare = (
            self._places[size] + places <= max(1, self.places // _SPARE_SHARE)
            and self._amounts[size] + amount <= self.amount // _SPARE_SHARE
        )
        if not fits_spare and self._places.total() + places > self.places:
            raise ApiError(429, f"the queue's {self.places:,} places are taken; try again soon")
        if not fits_spare and self._amounts.total() + amount > self.amount:
            raise ApiError(
                429, f"open calls would hold over {self.amount:,} {self._unit}; try again soon"
            )
        self._places[size] += places
        self._amounts[size] += amount

    def release(self, claim: Claim) -> None:
        self._places[claim.size_class] -= claim.places
        self._amounts[claim.size_class] -= claim.amount

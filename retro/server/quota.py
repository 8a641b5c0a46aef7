"""Limits on what open calls hold together, which calls of one size cannot use up for the rest."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from retro.server.protocol import ApiError

_SPARE_SHARE = 32  # each size class has this part of the limits to itself, once they are reached


class Reservation(NamedTuple):
    size_class: Hashable
    requests: int
    amount: int


class Quota:
    """So many `places`, and an `amount` of some `unit`. It is for one thread."""

    def __init__(self, requests: int, amount: int, unit: str) -> None:
        self.requests, self.amount, self._unit = requests, amount, unit
        self._requests: Counter[Hashable] = Counter()
        self._amounts: Counter[Hashable] = Counter()

    def reserve(self, reservation: Reservation) -> None:
        """Grant `claim` until `release`, or refuse it with a 429."""
        size, requests, amount = reservation
        fits_spare = (
            self._requests[size] + requests <= max(1, self.requests // _SPARE_SHARE)
            and self._amounts[size] + amount <= self.amount // _SPARE_SHARE
        )
        if not fits_spare and self._requests.total() + requests > self.requests:
            raise ApiError(429, f"the queue's {self.requests:,} places are taken; try again soon")
        if not fits_spare and self._amounts.total() + amount > self.amount:
            raise ApiError(
                429, f"open calls would hold over {self.amount:,} {self._unit}; try again soon"
            )
        self._requests[size] += requests
        self._amounts[size] += amount

    def release(self, reservation: Reservation) -> None:
        self._requests[reservation.size_class] -= reservation.requests
        self._amounts[reservation.size_class] -= reservation.amount

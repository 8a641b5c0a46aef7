"""Limits on what open calls hold together, which calls of one size cannot use up for the rest."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from retro.server.protocol import ApiError

_SPARE_DIVISOR = 32  # once a limit is reached, each size class still has 1/32 of it to itself


class Reservation(NamedTuple):
    """What one call holds of a `Quota`."""

    size_class: Hashable
    requests: int
    amount: int


class Quota:
    """A limit on requests, and on their total amount of some `unit`. It is for one thread."""

    def __init__(self, max_requests: int, max_amount: int, unit: str) -> None:
        self._max_requests = max_requests
        self._max_amount = max_amount
        self._unit = unit
        self._requests: Counter[Hashable] = Counter()  # by size class
        self._amounts: Counter[Hashable] = Counter()

    def reserve(self, reservation: Reservation) -> None:
        """Grant `reservation` until `release`, or refuse it with a 429."""
        size_class, requests, amount = reservation
        fits_spare = (
            self._requests[size_class] + requests <= max(1, self._max_requests // _SPARE_DIVISOR)
            and self._amounts[size_class] + amount <= self._max_amount // _SPARE_DIVISOR
        )
        if not fits_spare and self._requests.total() + requests > self._max_requests:
            raise ApiError(
                429, f"the queue of {self._max_requests:,} requests is full; try again soon"
            )
        if not fits_spare and self._amounts.total() + amount > self._max_amount:
            raise ApiError(
                429, f"open calls would hold over {self._max_amount:,} {self._unit}; try again soon"
            )
        self._requests[size_class] += requests
        self._amounts[size_class] += amount

    def release(self, reservation: Reservation) -> None:
        self._requests[reservation.size_class] -= reservation.requests
        self._amounts[reservation.size_class] -= reservation.amount

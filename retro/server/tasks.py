"""Parsing, tokenizing, searching and formatting, done by the engine's thread between steps.

On threads of their own these would hold Python's lock, which a step has to win hundreds of times.
"""

import heapq
import itertools
import math
import time
from collections.abc import Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
# It yields where it may pause, with a new estimate of its cost if it has one.
Resumable = Generator[int | None, None, T]

SHORT_COST = 1 << 14
_TURN_SECONDS = 0.05
_PAUSE_SHARE = 0.2


@dataclass(eq=False)
class Task:
    work: Resumable[Any]
    cost: int  # as that of tokenizing so many bytes, each of which takes about a microsecond
    result: Future[Any] = field(default_factory=Future)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):  # it is done, or its caller has gone
            self.result.set_exception(error)

    def advance(self) -> None:
        try:
            self.cost = next(self.work) or self.cost
        except StopIteration as end:
            with suppress(InvalidStateError):
                self.result.set_result(end.value)
        except Exception as error:
            self.fail(error)


class TaskQueue:
    """Short chores have a turn before every step. Long ones get at most half of the time."""

    def __init__(self) -> None:
        self.pending: list[Task] = []
        self._rested_at = self._ended_at = 0.0
        # The cheapest alone would keep a costly one waiting for ever, and the oldest the reverse.
        self._favours_oldest = itertools.cycle([True, False])

    def run_turn(self, has_steps: bool) -> None:
        """Work for a moment. `has_steps` says whether the model waits meanwhile."""
        self.pending = [task for task in self.pending if not task.result.done()]
        started = time.monotonic()
        # After a long step, more of them are waiting.
        seconds = max(_TURN_SECONDS, (started - self._ended_at) / 2 if has_steps else 0)
        if self.pending and (started >= self._rested_at or not has_steps):
            long = [task for task in self.pending if task.cost > SHORT_COST]
            chosen = self.pending[:1] if next(self._favours_oldest) else long
            _work_on(chosen, math.inf, _TURN_SECONDS)
            if long and not has_steps:  # a tokenizer keeps Python's lock from the event loop
                time.sleep(_PAUSE_SHARE * (time.monotonic() - started))
            self._rested_at = 2 * time.monotonic() - started
        _work_on(self.pending, SHORT_COST, seconds)
        self._ended_at = time.monotonic()


def _work_on(tasks: list[Task], most_cost: float, seconds: float) -> None:
    """Advance the cheapest of `chores`, again and again, for so many `seconds`."""
    deadline = time.monotonic() + seconds
    heap = sorted((task.cost, number, task) for number, task in enumerate(tasks))
    while heap and heap[0][0] <= most_cost and time.monotonic() < deadline:
        _, number, task = heapq.heappop(heap)
        if not task.result.done():
            task.advance()
            heapq.heappush(heap, (task.cost, number, task))

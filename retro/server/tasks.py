"""The work of a call, other than its steps.

The engine's thread parses, tokenizes and formats between steps. On threads of their own these would
hold the GIL, which a step has to win hundreds of times. Searching and reranking can be slow, so a
task hands them to other threads.
"""

import heapq
import itertools
import math
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from retro.inference.threads import Threads

T = TypeVar("T")
# Work that yields where it may be paused: None, a new estimate of its cost, or what it waits for.
Resumable = Generator[int | Future[Any] | None, None, T]

_MAX_SHORT_COST = 1 << 14
_TURN_SECONDS = 0.05
_SLEEP_SHARE = 0.2
_SHORT_SEARCH_THREADS = 4
_BUSY_REST = 3  # times as long as the last long search took, before the next
_LONGEST_SEARCH_SECONDS = 0.1  # that counts towards a rest


@dataclass(eq=False)
class Task:
    """Resumable work, and the future that receives its result."""

    work: Resumable[Any]
    cost: int  # in about microseconds, the time that it takes to tokenize one byte
    result: Future[Any] = field(default_factory=Future)
    awaited: Future[Any] | None = None

    @property
    def is_ready(self) -> bool:
        """Whether it is unfinished, and waits for no other thread."""
        return not self.result.done() and (self.awaited is None or self.awaited.done())

    def advance(self) -> None:
        """Run the work until it next yields, returns or raises."""
        try:
            yielded = next(self.work)
            if isinstance(yielded, Future):
                self.awaited = yielded
            elif yielded:
                self.cost = yielded
        except StopIteration as end:
            with suppress(InvalidStateError):  # its caller has gone
                self.result.set_result(end.value)
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):  # it is done, or its caller has gone
            self.result.set_exception(error)


class TaskQueue:
    """Short tasks have a turn before every step. Long ones get at most half of the time."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """Any thread may call `wake`, to say that a task is ready again."""
        self.pending: list[Task] = []
        self._wake = wake
        # Each kind has its own threads, so that a short search never queues behind the others.
        self._short_searches = Threads(_SHORT_SEARCH_THREADS)
        self._long_searches = Threads(1)
        self._rerankings = Threads(1)
        self._long_search_seconds = 0.0  # of the last one
        self._is_busy = False  # whether the engine's thread has work of its own
        self._next_long_turn = 0.0
        self._last_turn_ended = 0.0
        # Always serving the cheapest would starve a costly task, and the oldest the cheap ones.
        self._favours_oldest = itertools.cycle([True, False])

    @property
    def has_ready_tasks(self) -> bool:
        return any(task.is_ready for task in self.pending)

    def searching(self, search: Callable[[], T], cost: int, reranks: bool) -> Resumable[T]:
        """Within a task, return what `search` returns on another thread."""
        if reranks:
            future = self._rerankings.submit(search)
        elif cost <= _MAX_SHORT_COST:
            future = self._short_searches.submit(search)
        else:
            future = self._long_searches.submit(partial(self._search_in_turn, search))
        future.add_done_callback(lambda _: self._wake())
        try:
            yield future
        finally:
            future.cancel()  # if its caller has gone before it began
        return future.result()

    def _search_in_turn(self, search: Callable[[], T]) -> T:
        """Run a long search, which mostly holds the GIL, after a rest for the steps."""
        time.sleep(self._long_search_seconds * (_BUSY_REST if self._is_busy else _SLEEP_SHARE))
        started = time.monotonic()
        try:
            return search()
        finally:
            self._long_search_seconds = min(time.monotonic() - started, _LONGEST_SEARCH_SECONDS)

    def run_turn(self, has_steps: bool) -> None:
        """Work on the tasks for a moment. `has_steps` says whether the model waits meanwhile."""
        self.pending = [task for task in self.pending if not task.result.done()]
        started = time.monotonic()
        ready = [task for task in self.pending if task.is_ready]
        self._is_busy = has_steps or bool(ready)
        if ready and (started >= self._next_long_turn or not has_steps):
            self._run_long_turn(ready, started, has_steps)
        seconds = _TURN_SECONDS
        if has_steps:  # after a long step, more short tasks are waiting
            seconds = max(seconds, (started - self._last_turn_ended) / 2)
        _run_cheapest(self.pending, _MAX_SHORT_COST, seconds)
        self._last_turn_ended = time.monotonic()

    def _run_long_turn(self, ready: list[Task], started: float, has_steps: bool) -> None:
        long_tasks = [task for task in ready if task.cost > _MAX_SHORT_COST]
        chosen = ready[:1] if next(self._favours_oldest) else long_tasks
        _run_cheapest(chosen, math.inf, _TURN_SECONDS)
        if long_tasks and not has_steps:  # a tokenizer keeps the GIL from the event loop
            time.sleep(_SLEEP_SHARE * (time.monotonic() - started))
        ended = time.monotonic()
        self._next_long_turn = ended + (ended - started)  # the steps get as long as this took


def _run_cheapest(tasks: list[Task], max_cost: float, seconds: float) -> None:
    """Keep advancing the cheapest of `tasks`, until `seconds` pass or it is above `max_cost`."""
    deadline = time.monotonic() + seconds
    heap = sorted((task.cost, order, task) for order, task in enumerate(tasks))
    while heap and heap[0][0] <= max_cost and time.monotonic() < deadline:
        _, order, task = heapq.heappop(heap)
        if task.is_ready:
            task.advance()
            heapq.heappush(heap, (task.cost, order, task))

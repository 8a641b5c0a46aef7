"""Between the HTTP server's event loop and the thread that runs the engine."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue

from retro.errors import RetroError
from retro.inference.core import EngineCore, SearchError
from retro.inference.request import Completion, Request
from retro.retrieval.database import Database
from retro.server.metrics import Metrics
from retro.server.protocol import ApiError
from retro.server.quota import Quota, Reservation
from retro.server.tasks import Resumable, T, Task, TaskQueue

log = logging.getLogger(__name__)

CALL_TOKENS = 1 << 18  # unless the cache is larger
_LARGEST_CALLS = 2  # as many as may be open at once
_IDLE_SECONDS = 0.5  # between checks that the workers are alive, and for edits to the database


class Call:
    """One HTTP call: what it holds, and a request for each of its choices."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.requests: list[Request] = []
        self.streams = False
        self.reservation: Reservation | None = None
        self.task: Task | None = None
        self._loop = asyncio.get_running_loop()
        self._outputs: asyncio.Queue[tuple[int, Completion] | ApiError] = asyncio.Queue()

    def put_output(self, output: tuple[int, Completion] | ApiError) -> None:
        """Pass `news` on to `parts`, from any thread."""
        with suppress(RuntimeError):  # the loop has ended, and so has the options
            self._loop.call_soon_threadsafe(self._outputs.put_nowait, output)

    async def parts(self) -> AsyncIterator[tuple[int, Completion]]:
        """Yield each part with its choice. Unless the job streams, a choice has just one."""
        unfinished = len(self.requests)
        while unfinished:
            output = await self._outputs.get()
            if isinstance(output, ApiError):
                raise output
            unfinished -= bool(output[1].finish_reason)
            yield output


class AsyncEngine:
    """`job` and `do` are for the event loop. `run`, `admit` and `start` are for the engine's."""

    def __init__(self, core: EngineCore, max_queue: int) -> None:
        self.core, self.metrics = core, Metrics(core)
        self.failure: ApiError | None = None
        self.max_requests = core.config.max_batch_size + max_queue
        self.max_call_tokens = max(CALL_TOKENS, core.max_length)
        self._quota = Quota(self.max_requests, _LARGEST_CALLS * self.max_call_tokens, "tokens")
        self._tasks = TaskQueue()
        self._calls: set[Call] = set()
        self._input_queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._owners: dict[Request, tuple[Call, int]] = {}
        self._logged_outage = ""
        self._is_stopped = False

    @contextmanager
    def open_call(self) -> Iterator[Call]:
        """Open a call. Leaving cancels what is left of it, and frees all that it holds."""
        self._calls.add(call := Call())
        try:
            yield call
        finally:
            self._calls.remove(call)
            self._input_queue.put(partial(self._end, call))

    async def run_task(self, call: Call, work: Resumable[T], cost: int) -> T:
        """Have the engine's thread do `work` between steps, and return its result."""
        call.task = task = Task(work, cost)
        try:
            if self.failure:  # checked after joining, so that `fail` cannot miss this chore
                raise ApiError(503, str(self.failure))
            self._input_queue.put(lambda: self._tasks.pending.append(task))
            result: T = await asyncio.wrap_future(task.result)
            return result
        finally:
            task.result.cancel()
            call.task = None

    def reserve(self, call: Call, reservation: Reservation) -> None:
        """Give `job` its places and tokens until it ends, or refuse it."""
        self._quota.reserve(reservation)
        call.reservation = reservation

    def add_requests(self, call: Call, requests: list[Request], streams: bool) -> None:
        call.requests, call.streams = requests, streams
        self.core.add_requests(*requests)
        for choice, request in enumerate(requests):
            self._owners[request] = call, choice
            self.metrics.prompt_tokens.inc(len(request.prompt.tokens))
            self._report(request)

    def database(self) -> Database | None:
        """Return the database as it is now, if there is one. While it is gone, raise a 503."""
        db = self.core.input_processor.db
        try:
            pinned = db and db.pinned()
        except RetroError as error:
            raise self.outage(error) from None
        self._logged_outage = ""
        return pinned

    def outage(self, cause: RetroError) -> ApiError:
        """Log `cause`, which may name paths, and return what clients are told in its place."""
        if str(cause) != self._logged_outage:
            self._logged_outage = str(cause)
            log.warning("Answering 503 until the database can be read: %s", cause)
        return ApiError(503, "the database cannot be read; try again later")

    def run(self) -> None:
        """Take turns at chores and steps, until `stop` or an error."""
        scheduler = self.core.scheduler
        while not self._is_stopped:
            with suppress(Empty):
                if scheduler.is_idle and not self._tasks.pending:
                    with suppress(ApiError):
                        self.database()  # which lets go of the files that edits have deleted
                    self._input_queue.get(timeout=_IDLE_SECONDS)()
                for _ in range(self._input_queue.qsize()):
                    self._input_queue.get_nowait()()
            self._tasks.run_turn(has_steps=not scheduler.is_idle)
            for request in self.core.step():
                self._report(request)

    def stop(self) -> None:
        self._is_stopped = True
        self._input_queue.put(lambda: None)

    def fail(self, failure: ApiError) -> None:
        """Answer every open call, and every later one, with an error."""
        self.failure = failure
        for call in self._calls.copy():
            call.put_output(failure)
            if task := call.task:
                task.fail(failure)

    def _end(self, call: Call) -> None:
        unfinished = [request for request in call.requests if self._owners.pop(request, None)]
        self.metrics.finished.labels("cancelled").inc(len(unfinished))
        self.core.abort_requests(unfinished)
        if call.reservation:
            self._quota.release(call.reservation)

    def _report(self, request: Request) -> None:
        if not request.has_new_output:
            return
        call, choice = self._owners[request]
        self.metrics.record(request, time.monotonic() - call.started)
        if request.is_finished:
            del self._owners[request]
        if isinstance(request.error, SearchError):
            call.put_output(self.outage(request.error))
        elif request.error:
            call.put_output(ApiError(500, str(request.error)))
        elif call.streams or request.is_finished:
            call.put_output((choice, request.take_output()))

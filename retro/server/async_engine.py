"""The bridge between the HTTP server's event loop and the thread that runs the engine."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue

from retro.errors import RetroError
from retro.inference.core import EngineCore
from retro.inference.request import Completion, Request, SearchError
from retro.retrieval.database import Database
from retro.server.metrics import Metrics
from retro.server.protocol import ApiError
from retro.server.quota import Quota, Reservation
from retro.server.tasks import Resumable, T, Task, TaskQueue

log = logging.getLogger(__name__)

_MAX_CALL_TOKENS = 1 << 18  # unless the cache is larger
_LARGEST_CALLS = 2  # this many may be open at once
_IDLE_SECONDS = 0.5  # between checks that the workers are alive, and for edits to the database


class Call:
    """One HTTP request: what it holds, and an engine `Request` for each of its choices."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.requests: list[Request] = []
        self.streams = False
        self.reservation: Reservation | None = None
        self.task: Task | None = None
        self._loop = asyncio.get_running_loop()
        self._outputs: asyncio.Queue[tuple[int, Completion] | ApiError] = asyncio.Queue()

    def put_output(self, output: tuple[int, Completion] | ApiError) -> None:
        """Pass a choice's index and output, or an error, to `outputs`. Any thread may call this."""
        with suppress(RuntimeError):  # the loop has ended, and so has the call
            self._loop.call_soon_threadsafe(self._outputs.put_nowait, output)

    async def outputs(self) -> AsyncIterator[tuple[int, Completion]]:
        """Yield each output with its choice's index. Unless the call streams, a choice has one."""
        num_unfinished = len(self.requests)
        while num_unfinished:
            output = await self._outputs.get()
            if isinstance(output, ApiError):
                raise output
            index, delta = output
            if delta.finish_reason:
                num_unfinished -= 1
            yield index, self.requests[index].with_text(delta)


class AsyncEngine:
    """Runs an `EngineCore` in one thread, for the calls of an event loop in another."""

    def __init__(self, core: EngineCore, max_queue: int) -> None:
        self.core = core
        self.metrics = Metrics(core)
        self.failure: ApiError | None = None
        self.max_requests = core.sizes.max_batch_size + max_queue  # a search counts as one
        self.max_call_tokens = max(_MAX_CALL_TOKENS, core.max_length)
        self._quota = Quota(self.max_requests, _LARGEST_CALLS * self.max_call_tokens, "tokens")
        self.tasks = TaskQueue(self._wake)
        self._calls: set[Call] = set()
        self._input_queue: SimpleQueue[Callable[[], None]] = SimpleQueue()  # run between steps
        self._choices: dict[Request, tuple[Call, int]] = {}  # each unfinished one's call and index
        self._logged_outage = ""
        self._is_stopped = False

    # In the event loop

    @contextmanager
    def open_call(self) -> Iterator[Call]:
        """Open a call. Leaving the block aborts what is left of it, and frees all that it holds."""
        call = Call()
        self._calls.add(call)
        try:
            yield call
        finally:
            self._calls.remove(call)
            self._input_queue.put(partial(self._close_call, call))

    async def run_task(self, call: Call, work: Resumable[T], cost: int) -> T:
        """Have the engine's thread do `work` between steps, and return its result."""
        call.task = task = Task(work, cost)
        try:
            if self.failure:  # checked after `call.task` is set, so that `fail` cannot miss it
                raise ApiError(503, str(self.failure))
            self._input_queue.put(lambda: self.tasks.pending.append(task))
            result: T = await asyncio.wrap_future(task.result)
            return result
        finally:
            task.result.cancel()
            call.task = None

    # In the engine's thread

    def run(self) -> None:
        """Alternate between tasks and steps, until `stop` or an error."""
        while not self._is_stopped:
            self._process_input_queue()
            self.tasks.run_turn(has_steps=self.core.scheduler.has_unfinished_requests())
            for request in self.core.step():
                self._send_output(request)

    def reserve(self, call: Call, reservation: Reservation) -> None:
        """Count `call` against the server's limits until it is closed, or refuse it with a 429."""
        self._quota.reserve(reservation)
        call.reservation = reservation

    def add_requests(self, call: Call, requests: list[Request], streams: bool) -> None:
        """Queue a request for each choice of `call`."""
        call.requests, call.streams = requests, streams
        self.core.add_requests(*requests)
        for index, request in enumerate(requests):
            self._choices[request] = call, index
            self.metrics.prompt_tokens.inc(request.prompt.num_given_tokens)
            self._send_output(request)  # one that asks for no token may be finished already

    def _process_input_queue(self) -> None:
        """Run what the event loop has sent. If there is no other work, wait a moment for some."""
        with suppress(Empty):
            if not (self.core.scheduler.has_unfinished_requests() or self.tasks.has_ready_tasks):
                with suppress(ApiError):
                    self.database()  # which lets go of the files that edits have deleted
                self._input_queue.get(timeout=_IDLE_SECONDS)()
            for _ in range(self._input_queue.qsize()):
                self._input_queue.get_nowait()()

    def _send_output(self, request: Request) -> None:
        if not request.has_new_output or request not in self._choices:
            return
        call, index = self._choices[request]
        self.metrics.record(request, time.monotonic() - call.started)
        if request.is_finished:
            del self._choices[request]
        if isinstance(request.error, SearchError):
            call.put_output(self.report_outage(request.error))
        elif request.error:
            call.put_output(ApiError(500, str(request.error)))
        elif call.streams or request.is_finished:
            call.put_output((index, request.take_tokens()))

    def _close_call(self, call: Call) -> None:
        unfinished = [request for request in call.requests if request in self._choices]
        for request in unfinished:
            del self._choices[request]
        self.metrics.finished.labels("cancelled").inc(len(unfinished))
        self.core.abort_requests(unfinished)
        if call.reservation:
            self._quota.release(call.reservation)

    # In any thread

    def database(self) -> Database | None:
        """Return the database as it is now, if there is one. While it is gone, raise a 503."""
        db = self.core.input_processor.db
        if db is None:
            return None
        try:
            pinned = db.pinned()
        except RetroError as error:
            raise self.report_outage(error) from None
        self._logged_outage = ""
        return pinned

    def report_outage(self, cause: RetroError) -> ApiError:
        """Log `cause`, which may name paths, and return what clients are told in its place."""
        if str(cause) != self._logged_outage:
            self._logged_outage = str(cause)
            log.warning("Answering 503 until the database can be read: %s", cause)
        return ApiError(503, "the database cannot be read; try again later")

    def fail(self, failure: ApiError) -> None:
        """Answer every open call, and every later one, with an error."""
        self.failure = failure
        for call in self._calls.copy():
            call.put_output(failure)
            if task := call.task:
                task.fail(failure)

    def stop(self) -> None:
        """Make `run` return after its current step."""
        self._is_stopped = True
        self._wake()

    def _wake(self) -> None:
        self._input_queue.put(lambda: None)

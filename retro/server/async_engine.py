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
from retro.server.quota import Claim, Quota
from retro.server.tasks import Chore, Chores, T, Work

log = logging.getLogger(__name__)

CALL_TOKENS = 1 << 18  # unless the cache is larger
_LARGEST_CALLS = 2  # as many as may be open at once
_IDLE_SECONDS = 0.5  # between checks that the workers are alive, and for edits to the database


class Job:
    """One HTTP call: what it holds, and a request for each of its choices."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.requests: list[Request] = []
        self.streams = False
        self.claim: Claim | None = None
        self.chore: Chore | None = None
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[tuple[int, Completion] | ApiError] = asyncio.Queue()

    def tell(self, news: tuple[int, Completion] | ApiError) -> None:
        """Pass `news` on to `parts`, from any thread."""
        with suppress(RuntimeError):  # the loop has ended, and so has the call
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    async def parts(self) -> AsyncIterator[tuple[int, Completion]]:
        """Yield each part with its choice. Unless the job streams, a choice has just one."""
        unfinished = len(self.requests)
        while unfinished:
            news = await self._news.get()
            if isinstance(news, ApiError):
                raise news
            unfinished -= bool(news[1].finish_reason)
            yield news


class Service:
    """`job` and `do` are for the event loop. `run`, `admit` and `start` are for the engine's."""

    def __init__(self, core: EngineCore, max_queue: int) -> None:
        self.core, self.metrics = core, Metrics(core)
        self.failure: ApiError | None = None
        self.places = core.capacity.max_batch_size + max_queue
        self.call_tokens = max(CALL_TOKENS, core.max_length)
        self._quota = Quota(self.places, _LARGEST_CALLS * self.call_tokens, "tokens")
        self._chores = Chores()
        self._jobs: set[Job] = set()
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._owners: dict[Request, tuple[Job, int]] = {}
        self._logged_outage = ""
        self._is_stopped = False

    @contextmanager
    def job(self) -> Iterator[Job]:
        """Open a call. Leaving cancels what is left of it, and frees all that it holds."""
        self._jobs.add(job := Job())
        try:
            yield job
        finally:
            self._jobs.remove(job)
            self._orders.put(partial(self._end, job))

    async def do(self, job: Job, work: Work[T], cost: int) -> T:
        """Have the engine's thread do `work` between steps, and return its result."""
        job.chore = chore = Chore(work, cost)
        try:
            if self.failure:  # checked after joining, so that `fail` cannot miss this chore
                raise ApiError(503, str(self.failure))
            self._orders.put(lambda: self._chores.pending.append(chore))
            result: T = await asyncio.wrap_future(chore.result)
            return result
        finally:
            chore.result.cancel()
            job.chore = None

    def admit(self, job: Job, claim: Claim) -> None:
        """Give `job` its places and tokens until it ends, or refuse it."""
        self._quota.take(claim)
        job.claim = claim

    def start(self, job: Job, requests: list[Request], streams: bool) -> None:
        job.requests, job.streams = requests, streams
        self.core.submit(*requests)
        for choice, request in enumerate(requests):
            self._owners[request] = job, choice
            self.metrics.prompt_tokens.inc(len(request.prompt.tokens))
            self._report(request)

    def database(self) -> Database | None:
        """Return the database as it is now, if there is one. While it is gone, raise a 503."""
        db = self.core.reader.db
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
                if scheduler.is_idle and not self._chores.pending:
                    with suppress(ApiError):
                        self.database()  # which lets go of the files that edits have deleted
                    self._orders.get(timeout=_IDLE_SECONDS)()
                for _ in range(self._orders.qsize()):
                    self._orders.get_nowait()()
            self._chores.take_turn(has_steps=not scheduler.is_idle)
            for request in self.core.step():
                self._report(request)

    def stop(self) -> None:
        self._is_stopped = True
        self._orders.put(lambda: None)

    def fail(self, failure: ApiError) -> None:
        """Answer every open call, and every later one, with an error."""
        self.failure = failure
        for job in self._jobs.copy():
            job.tell(failure)
            if chore := job.chore:
                chore.fail(failure)

    def _end(self, job: Job) -> None:
        unfinished = [request for request in job.requests if self._owners.pop(request, None)]
        self.metrics.finished.labels("cancelled").inc(len(unfinished))
        self.core.cancel(unfinished)
        if job.claim:
            self._quota.release(job.claim)

    def _report(self, request: Request) -> None:
        if not request.has_news:
            return
        job, choice = self._owners[request]
        self.metrics.record(request, time.monotonic() - job.started)
        if request.is_finished:
            del self._owners[request]
        if isinstance(request.error, SearchError):
            job.tell(self.outage(request.error))
        elif request.error:
            job.tell(ApiError(500, str(request.error)))
        elif job.streams or request.is_finished:
            job.tell((choice, request.take()))

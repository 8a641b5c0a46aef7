"""Between the HTTP server's event loop and the thread that runs the engine."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue

from retro.errors import RetroError
from retro.inference.batcher import Batcher
from retro.inference.sequence import Completion, Request
from retro.server.errors import ApiError
from retro.server.metrics import Metrics

_IDLE_SECONDS = 0.5  # between checks that the workers are alive, and for edits to the database


class Job:
    """The requests of one HTTP call: one for each of its choices."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.requests: list[Request] = []
        self.streams = False
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[tuple[int, Completion] | ApiError] = asyncio.Queue()

    def tell(self, news: tuple[int, Completion] | ApiError) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # the loop has ended, and so has the call
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    async def parts(self) -> AsyncIterator[tuple[int, Completion]]:
        """With each one's choice. Unless the job streams, a choice has just one part."""
        unfinished = len(self.requests)
        while unfinished:
            news = await self._news.get()
            if isinstance(news, ApiError):
                raise news
            unfinished -= bool(news[1].finish_reason)
            yield news


class Service:
    """`run` is for the engine's thread, `job` and `start` for the event loop."""

    def __init__(self, batcher: Batcher, max_queue: int) -> None:
        self.batcher, self.metrics = batcher, Metrics(batcher)
        self.failure: ApiError | None = None
        self._limit, self._places_taken = batcher.capacity.max_batch_size + max_queue, 0
        self._jobs: set[Job] = set()
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._owners: dict[Request, tuple[Job, int]] = {}
        self._is_stopped = False

    @contextmanager
    def job(self, choices: int) -> Iterator[Job]:
        """Take places in the queue, before any work is spent. Leaving cancels what is left."""
        if choices > self._limit:
            raise ApiError(
                400,
                f"that is {choices:,} choices; ask for at most {self._limit:,} in one call",
                "n",
            )
        if self._places_taken + choices > self._limit:
            raise ApiError(
                429, f"all {self._limit:,} places in the queue are taken; try again soon"
            )
        job = Job()
        self._places_taken += choices
        self._jobs.add(job)
        try:
            if self.failure:  # checked after joining, so that `fail` cannot miss this job
                raise ApiError(503, str(self.failure))
            yield job
        finally:
            self._places_taken -= choices
            self._jobs.remove(job)
            self._orders.put(partial(self._cancel, job))

    def start(self, job: Job, requests: list[Request], streams: bool) -> None:
        job.requests, job.streams = requests, streams
        self._orders.put(partial(self._submit, job))

    def run(self) -> None:
        """Until `stop`, or an error."""
        while not self._is_stopped:
            with suppress(Empty):
                if self.batcher.scheduler.is_idle:
                    if db := self.batcher.reader.db:
                        db.refresh()
                    self._orders.get(timeout=_IDLE_SECONDS)()
                for _ in range(self._orders.qsize()):
                    self._orders.get_nowait()()
            for request in self.batcher.step():
                self._report(request)

    def stop(self) -> None:
        self._is_stopped = True
        self._orders.put(lambda: None)

    def fail(self, failure: ApiError) -> None:
        """Answer every open call, and every later one, with an error."""
        self.failure = failure
        for job in self._jobs.copy():
            job.tell(failure)

    def _submit(self, job: Job) -> None:
        self.batcher.submit(*job.requests)
        for choice, request in enumerate(job.requests):
            self._owners[request] = job, choice
            self.metrics.prompt_tokens.inc(len(request.prompt.tokens))
            self._report(request)

    def _cancel(self, job: Job) -> None:
        unfinished = [request for request in job.requests if self._owners.pop(request, None)]
        self.metrics.finished.labels("cancelled").inc(len(unfinished))
        self.batcher.cancel(unfinished)

    def _report(self, request: Request) -> None:
        if not request.has_news:
            return
        job, choice = self._owners[request]
        self.metrics.record(request, time.monotonic() - job.started)
        if request.is_finished:
            del self._owners[request]
        if job.streams or request.is_finished:
            try:
                job.tell((choice, request.take()))
            except RetroError as error:
                job.tell(ApiError(500, str(error)))

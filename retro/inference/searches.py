"""Searching for the neighbours of chunks, on threads other than the engine's."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent import futures
from functools import partial
from typing import NamedTuple

from retro.config import RetroConfig
from retro.errors import RetroError
from retro.inference.request import Request, SearchError
from retro.inference.threads import Threads
from retro.retrieval.database import Database
from retro.retrieval.passages.passage import Passage
from retro.retrieval.prompts import search_passages

_THREADS = 8  # for the ends of chunks, and again for the prompts of each size class

_Chunk = tuple[int, ...]
_Filter = tuple[str, ...] | None  # a request's document prefixes


class _Search(NamedTuple):
    """One call of the database, for the chunks of several requests."""

    db: Database
    prefixes: _Filter
    queries: list[tuple[Request, _Chunk]]
    size_class: float | None  # of the prompts, or None if the requests are running
    patience: float  # the seconds for which `collect` waits for it


class Searches:
    """The searches that are under way. A request sits out the steps until its own has ended."""

    def __init__(self, config: RetroConfig) -> None:
        self._config = config
        self._threads: dict[float | None, Threads] = defaultdict(partial(Threads, _THREADS))
        self._added: list[_Search] = []
        # Each with the end of its patience, by `time.monotonic`.
        self._running: dict[futures.Future[dict[_Chunk, list[Passage]]], tuple[_Search, float]] = {}

    def add(
        self,
        db: Database | None,
        requests: Iterable[Request],
        patience: float,
        size_class: float | None = None,
        max_chunks: float = math.inf,
    ) -> int:
        """Add a search for each filter, for the complete chunks that have no passages.

        `collect` waits for these for `patience` seconds. Prompts queue only behind those of their
        `size_class`. At most `max_chunks` distinct chunks are taken. Returns how many were.
        """
        chunk_size = self._config.chunk_size
        by_filter: dict[_Filter, list[tuple[Request, _Chunk]]] = defaultdict(list)
        distinct: set[tuple[_Filter, _Chunk]] = set()
        for request in requests:
            if db is None or not request.searches:
                request.add_given_sources()
                continue
            prefixes = request.prompt.document_prefixes
            for index in range(len(request.sources), len(request.tokens) // chunk_size):
                chunk = tuple(request.tokens[index * chunk_size : (index + 1) * chunk_size])
                if (prefixes, chunk) not in distinct and len(distinct) >= max_chunks:
                    break
                distinct.add((prefixes, chunk))
                by_filter[prefixes].append((request, chunk))
        for prefixes, queries in by_filter.items():
            assert db is not None
            self._added.append(_Search(db, prefixes, queries, size_class, patience))
            for request, _ in queries:
                request.is_searching = True
        return len(distinct)

    def start(self) -> None:
        """Hand the searches that have been added to the threads."""
        while self._added:
            search = self._added[0]
            future = self._threads[search.size_class].submit(partial(_search, self._config, search))
            self._running[future] = self._added.pop(0), time.monotonic() + search.patience

    def collect(self) -> list[Request]:
        """Give the requests whose searches have ended their passages or an error, and list them."""
        self.start()
        answered: dict[Request, None] = {}
        for future, (search, deadline) in list(self._running.items()):
            if all(request.is_finished for request, _ in search.queries):  # as they were aborted
                future.cancel()
                del self._running[future]
                continue
            if (seconds := deadline - time.monotonic()) > 0:
                futures.wait([future], None if seconds == math.inf else seconds)
            if not future.done():
                continue
            del self._running[future]
            for request, _ in search.queries:
                request.is_searching, answered[request] = False, None
            try:
                found = future.result()
            except RetroError as error:
                for request, _ in search.queries:
                    request.error = SearchError(*error.args)
            else:
                for request, chunk in search.queries:
                    request.sources.append(list(found[chunk]))
        return list(answered)

    def wait_for_any(self, seconds: float) -> None:
        """Wait until a search ends, for at most `seconds`."""
        if self._running:
            futures.wait(self._running, seconds, futures.FIRST_COMPLETED)


def _search(config: RetroConfig, search: _Search) -> dict[_Chunk, list[Passage]]:
    chunks = list(dict.fromkeys(chunk for _, chunk in search.queries))
    found = search_passages(config, search.db, chunks, search.prefixes)
    return dict(zip(chunks, found, strict=True))

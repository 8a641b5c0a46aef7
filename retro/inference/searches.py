"""Searching for the neighbours of chunks, on threads other than the engine's."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent import futures
from typing import NamedTuple

from retro.config import RetroConfig
from retro.errors import RetroError
from retro.inference.request import Request, SearchError
from retro.retrieval.database import Database
from retro.retrieval.passages.passage import Passage
from retro.retrieval.prompts import search_passages

_THREADS = 8

_Chunk = tuple[int, ...]
_Filter = tuple[str, ...] | None  # a request's document prefixes


class _Search(NamedTuple):
    """One call of the database, for the chunks of several requests."""

    queries: list[tuple[Request, _Chunk]]
    deadline: float  # until which a step waits for it, by `time.monotonic`


class Searches:
    """The searches that are under way. A request sits out the steps until its own has ended."""

    def __init__(self, config: RetroConfig) -> None:
        self._config = config
        self._pool = futures.ThreadPoolExecutor(_THREADS, "retro-search")
        self._running: dict[futures.Future[dict[_Chunk, list[Passage]]], _Search] = {}

    def start(
        self,
        db: Database | None,
        requests: Iterable[Request],
        patience: float,
        max_chunks: float = math.inf,
    ) -> None:
        """Search for the complete chunks that have no passages, once for each filter.

        `collect` waits for these for `patience` seconds. At most `max_chunks` distinct chunks are
        taken, and the rest are left for a later call.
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
            chunks = list(dict.fromkeys(chunk for _, chunk in queries))
            future = self._pool.submit(_search, self._config, db, chunks, prefixes)
            self._running[future] = _Search(queries, time.monotonic() + patience)
            for request, _ in queries:
                request.is_searching = True

    def collect(self) -> list[Request]:
        """Give the requests whose searches have ended their passages or an error, and list them."""
        answered: dict[Request, None] = {}
        for future, search in list(self._running.items()):
            if (seconds := search.deadline - time.monotonic()) > 0:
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


def _search(
    config: RetroConfig, db: Database, chunks: list[_Chunk], prefixes: _Filter
) -> dict[_Chunk, list[Passage]]:
    return dict(zip(chunks, search_passages(config, db, chunks, prefixes), strict=True))

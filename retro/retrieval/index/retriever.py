"""The `Retriever` interface, and the `Index` that holds any retriever to the rules of search.

Chunks have two numberings. A retriever sees those of the documents that are present, counted from
0. Index files, rankings and exclusions use the *stored* numbers, which count removed documents too.
"""

import dataclasses
import inspect
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, Self, cast

import numpy as np

from retro.errors import RetroError, require
from retro.retrieval.index.embedder import Embedder
from retro.retrieval.index.kernels import ExcludedRanges, Ranking, offer
from retro.retrieval.index.shard import IndexShard
from retro.storage import fingerprint
from retro.store.arrays import ABSENT, Array, batches
from retro.store.token_store import TokenStore

_FEWEST_CANDIDATES = 32  # so that asking for fewer passages gives the first of the same ones
_RETRY_FACTOR = 8  # times as many candidates, where too many were excluded or copies
_CANDIDATES_PER_CALL = 1 << 22
REMEMBERED_FILTERS = 64
_Scalar = str | int | float | np.number | None


class Chunks:
    """The chunks of some documents, numbered from 0. No chunk spans two documents."""

    def __init__(self, store: TokenStore) -> None:
        self._store, self.tokenizer = store, store.tokenizer

    def __len__(self) -> int:
        return self._store.num_chunks

    def read(self, numbers: Array) -> Array:
        """Return the token ids [..., m] of the chunks `numbers` [...], without loading the rest."""
        return self._store.read(self._store.places(np.asarray(numbers)), self._store.chunk_size)

    @cached_property
    def token_ids(self) -> Array:
        """All token ids [chunks, m]. A document's last chunk is padded with -1."""
        return self.read(np.arange(len(self)))

    @cached_property
    def texts(self) -> list[str]:
        """Each chunk's text."""
        return [self.tokenizer.decode(row) for row in self.token_ids]

    @cached_property
    def documents(self) -> list[str]:
        """The id of each chunk's document."""
        counts = zip(self._store.ids(), np.diff(self._store.first_chunk).tolist(), strict=True)
        return [name for name, count in counts for _ in range(count)]


class IndexedChunks(Chunks):
    """Chunks with the index files that the database stores for them.

    `shards` cover the segments of `store` in order.
    """

    def __init__(
        self, store: TokenStore, shards: Sequence[IndexShard], embedder: Embedder | None
    ) -> None:
        super().__init__(store)
        self.store, self.embedder = store, embedder
        starts = np.cumsum([0, *(shard.store.num_chunks for shard in shards)]).tolist()
        self.shards = list(zip(starts, shards, strict=False))  # each after its first stored number

    def passage_hashes(self, stored: Array) -> Array:
        """Return the hashes by which copies are recognised, for the stored numbers `stored`."""
        hashes = np.full(stored.shape, ABSENT)
        for first, shard in self.shards:
            inside = (stored >= first) & (stored < first + shard.store.num_chunks)
            hashes[inside] = shard.passages[stored[inside] - first]
        return hashes

    def vectors_at(self, places: Array) -> Array:
        """Return the stored embeddings [c, width] at `places` [c, 2], and zeros for `ABSENT`."""
        assert self.embedder is not None
        stored = self.store.stored.chunks_at(places)
        vectors = np.zeros((len(stored), self.embedder.width), np.float16)
        for first, shard in self.shards:
            inside = (stored >= first) & (stored < first + shard.store.num_chunks)
            vectors[inside] = shard.vectors.rows[stored[inside] - first]
        return vectors

    def enter(
        self, ranking: Ranking, numbers: Array, scores: Array, excluded: ExcludedRanges
    ) -> None:
        """Enter the chunks `numbers` [q, any] into `ranking`, but for excluded ones and copies."""
        stored = self.store.stored.chunks_at(self.store.places(numbers))
        offer(ranking, Ranking(stored, scores, self.passage_hashes(stored)), excluded)


@dataclass(frozen=True)
class Queries:
    """What is searched for: chunks that a model has read, or a text given to `Database.search`.

    A retriever reads `token_ids` or `texts`. The other fields are for the built-in ones.
    """

    token_ids: Array  # [queries, length], with -1 where there is no token
    searched: IndexedChunks
    excluded: ExcludedRanges
    num_visible: int  # the chunks that are neither removed nor filtered out
    typed_text: str | None = None  # of a single query that is no chunk
    vectors: Array | None = None  # [queries, width], where the database has embedded them already

    def __len__(self) -> int:
        return len(self.token_ids)

    @cached_property
    def texts(self) -> list[str]:
        """Each query's text."""
        if self.typed_text is not None:
            return [self.typed_text]
        return [self.searched.tokenizer.decode(row) for row in self.token_ids]

    def rows(self, rows: Array) -> "Queries":
        """Return a copy of some queries, without any ids that only a model's vocabulary has."""
        token_ids = self.token_ids[rows]
        token_ids[token_ids >= self.searched.tokenizer.vocab_size] = ABSENT
        vectors = None if self.vectors is None else self.vectors[rows]
        excluded = self.excluded.rows(rows)
        return dataclasses.replace(self, token_ids=token_ids, excluded=excluded, vectors=vectors)


class Retriever(ABC):
    """A way to find the chunks that are like a query. Subclasses write `index` and `search`.

    A retriever only proposes. The database drops the chunks that a query must not read and the
    copies of a better passage, and asks for more if that leaves too few.
    """

    _arguments: str | None  # a fingerprint of the constructor's, or None if they are not plain
    _scalars: dict[str, object]  # those of them that are numbers or strings, by name

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        retriever = super().__new__(cls)
        vars(retriever).update(_arguments=None, _scalars={})
        with suppress(TypeError, RetroError):  # which `__init__` or `name` reports, if it matters
            call = inspect.signature(cls.__init__).bind(retriever, *args, **kwargs)
            call.apply_defaults()
            values = [x for x in call.arguments.values() if x is not retriever]
            vars(retriever).update(
                _arguments=fingerprint(_as_json(values))[:8],
                _scalars={key: x for key, x in call.arguments.items() if isinstance(x, _Scalar)},
            )
        return retriever

    @abstractmethod
    def index(self, chunks: Chunks) -> Any:
        """Return whatever `search` needs to search `chunks`.

        It is called for each set of chunks that is searched, such as the training split, or both
        splits after an edit. So keep what it builds in the result, and not in `self`.
        """

    @abstractmethod
    def search(self, index: Any, queries: Queries, k: int) -> tuple[Array, Array]:
        """Return the numbers and the scores of each query's `k` best chunks, both [queries, k].

        Higher scores are better, and the order is free. `k` is at most the number of chunks. Where
        fewer match, return fewer columns or fill up with the number -1.
        """

    @property
    def name(self) -> str:
        """What a database knows this retriever by: its class and its constructor's arguments.

        Set it yourself if those are not plain values, and change it when the results change.
        """
        if "name" in vars(self):
            return cast(str, vars(self)["name"])
        kind = type(self).__name__
        require(
            self._arguments,
            f"a {kind} cannot be told from another, as its arguments are not all plain values; "
            "give it an attribute name, which says what sets it apart",
        )
        if changes := self._changed_arguments():
            return f"{kind}-{self._arguments}-{fingerprint(_as_json(changes))[:8]}"
        return f"{kind}-{self._arguments}"

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    def _changed_arguments(self) -> dict[str, object]:
        """Return the attributes that have other values than the arguments of the same names."""
        changes: dict[str, object] = {}
        for key, value in vars(self).items():
            if isinstance(value, Retriever) and (inner := value._changed_arguments()):
                changes[key] = inner
            elif isinstance(value, _Scalar) and self._scalars.get(key, value) != value:
                changes[key] = value
        return changes

    @property
    def is_thread_safe(self) -> bool:
        """Whether several threads may search one index at once."""
        return False

    @property
    def stored_indexes(self) -> frozenset[str]:
        """The index files that it reads: by default, those of the retrievers in its attributes."""
        wrapped = (x for x in vars(self).values() if isinstance(x, Retriever))
        return frozenset(kind for retriever in wrapped for kind in retriever.stored_indexes)


def _as_json(value: object) -> object:
    """Return a constructor's argument as JSON values, or raise a `TypeError`."""
    if isinstance(value, Retriever):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return [value.shape, value.dtype.str, fingerprint(value.tobytes())]
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, str | int | float | None):
        return value
    raise TypeError


class BuiltinRetriever(Retriever):
    """A retriever that applies the rules as it searches, and so needs no second try."""

    @abstractmethod
    def rank(self, index: Any, queries: Queries, k: int) -> Ranking:
        """Return the best `k` chunks that each query may read, by their stored numbers."""

    @property
    def overrides_search(self) -> bool:
        """Whether a user's subclass has its own `search`, whose results then need checking."""
        return type(self).search is not BuiltinRetriever.search

    @property
    def is_thread_safe(self) -> bool:
        return not self.overrides_search

    def search(self, index: Any, queries: Queries, k: int) -> tuple[Array, Array]:
        ranking, store = self.rank(index, queries, k), queries.searched.store
        return store.chunks_at(store.stored.places(ranking.chunks)), ranking.scores


def build_index(retriever: Retriever, chunks: Chunks) -> Any:
    """Return `retriever.index(chunks)`, and refuse a retriever that keeps the index to itself."""
    index = retriever.index(chunks)
    require(
        index is not None and index is not retriever,
        f"{type(retriever).__name__}.index returned no index; return it, and keep it out of self, "
        "as one retriever indexes several sets of chunks",
    )
    return index


def rank(retriever: Retriever, index: Any, queries: Queries, k: int) -> Ranking:
    """Return the best `k` chunks that each query may read, whatever `retriever` proposes."""
    if isinstance(retriever, BuiltinRetriever) and not retriever.overrides_search:
        return retriever.rank(index, queries, k)
    ranking, num_chunks = Ranking.empty(len(queries), k), len(queries.searched)
    pending = np.flatnonzero((queries.token_ids != ABSENT).any(axis=1))
    count = min(max(2 * k, _FEWEST_CANDIDATES), num_chunks)
    while len(pending):
        has_more = np.zeros(len(queries), bool)
        for batch in batches(len(pending), _CANDIDATES_PER_CALL // count):
            rows = pending[batch]
            asked, best = queries.rows(rows), Ranking.empty(len(rows), k)
            numbers, scores = _checked(retriever.search(index, asked, count), retriever, asked)
            queries.searched.enter(best, numbers, scores, asked.excluded)
            ranking.set_rows(rows, best)
            has_more[rows] = (numbers != ABSENT).sum(axis=1) >= count
        if count == num_chunks:
            break
        pending = np.flatnonzero(has_more & (ranking.chunks[:, -1] == ABSENT))
        count = min(_RETRY_FACTOR * count, num_chunks)
    return ranking


def _checked(result: Any, retriever: Retriever, queries: Queries) -> tuple[Array, Array]:
    """Return the chunk numbers and the scores in a retriever's `result`, or say what is wrong."""
    returned = f"{type(retriever).__name__}.search returned"
    remedy = f"return chunk numbers and their scores, as two arrays of shape [{len(queries)}, k]"
    require(
        isinstance(result, tuple) and len(result) == 2,
        f"{returned} a {type(result).__name__} that is no pair; {remedy}",
    )
    try:
        numbers, scores = np.asarray(result[0]), np.array(result[1], np.float64, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise RetroError(f"{returned} what NumPy cannot read as arrays; {remedy}") from error
    require(
        numbers.ndim == 2 and len(numbers) == len(queries) and numbers.shape == scores.shape,
        f"{returned} the shapes {list(numbers.shape)} and {list(scores.shape)}; {remedy}",
    )
    numbers = checked_chunk_numbers(numbers, len(queries.searched), returned)
    require(
        not np.isnan(scores[numbers != ABSENT]).any(),
        f"{returned} a score of NaN; check for a division by zero, as a text may be empty",
    )
    return numbers, scores


def checked_chunk_numbers(numbers: Array, num_chunks: int, subject: str) -> Array:
    """Return `numbers` as int64, or refuse them with a message that starts with `subject`."""
    require(
        numbers.dtype.kind in "iu" or not numbers.size,
        f"{subject} chunk numbers of the type {numbers.dtype}; they must be integers",
    )
    outside = numbers[(numbers < ABSENT) | (numbers >= num_chunks)]
    if len(outside):
        raise RetroError(
            f"{subject} the chunk number {outside[0]}; it must be from 0 to {num_chunks - 1}, or "
            "-1 for none"
        )
    return numbers.astype(np.int64, order="C")


class Index:
    """A token store with the retriever that searches it. Any thread may search."""

    def __init__(
        self,
        store: TokenStore,
        shards: Sequence[IndexShard],
        retriever: Retriever,
        embedder: Embedder | None,
    ) -> None:
        self.store, self.shards = store, list(shards)
        self.retriever, self.embedder = retriever, embedder
        self.chunks = IndexedChunks(store, shards, embedder)
        edges = partial(filtered_edges, store, store.stored.first_chunk)
        self._filtered_edges = lru_cache(REMEMBERED_FILTERS)(edges)
        self._lock = threading.Lock()

    def __add__(self, other: "Index") -> "Index":
        shards = self.shards + other.shards
        return Index(self.store + other.store, shards, self.retriever, self.embedder)

    @cached_property
    def _built(self) -> Any:
        return build_index(self.retriever, self.chunks)

    def count_chunks(self, prefixes: tuple[str, ...] | None) -> int:
        """Count the chunks of the documents whose ids start with one of `prefixes`."""
        filtered_out = np.diff(self._filtered_edges(prefixes))[::2].sum()
        return self.store.stored.num_chunks - int(filtered_out)

    def search(
        self,
        token_ids: Array,
        k: int,
        *,
        excluded: ExcludedRanges | None = None,
        prefixes: tuple[str, ...] | None = None,
        typed_text: str | None = None,
        vectors: Array | None = None,
    ) -> tuple[Array, Array]:
        """Return the places [q, k, 2] and scores [q, k] of the best chunks for `token_ids` [q, l].

        No two are copies of one passage. Where there are too few, the rest are `ABSENT`. With
        `prefixes`, only the documents whose ids start with one of them are searched.
        """
        edges, num_visible = self._filtered_edges(prefixes), self.count_chunks(prefixes)
        if excluded is None:
            excluded = ExcludedRanges(edges, edges[:0], np.zeros((len(token_ids), 2), np.int64))
        else:
            excluded = excluded._replace(for_all=edges)
        queries = Queries(token_ids, self.chunks, excluded, num_visible, typed_text, vectors)
        ranking = self._rank(queries, k)
        ranking.chunks[(token_ids == ABSENT).all(axis=1)] = ABSENT
        return self.store.stored.places(ranking.chunks), ranking.scores

    def search_text(
        self, text: str, k: int, prefixes: tuple[str, ...] | None = None
    ) -> tuple[Array, Array]:
        """Return the places [k, 2] and scores [k] of the chunks that are most like `text`."""
        # A word is tokenized differently after a space, and the query does not say which it means.
        plain, spaced = (self.store.tokenizer.encode(x) for x in (text, " " + text))
        tokens = [*plain, ABSENT, *(spaced if plain and spaced[1:] != plain else [])]
        places, scores = self.search(np.array([tokens]), k, prefixes=prefixes, typed_text=text)
        return places[0], scores[0]

    def _rank(self, queries: Queries, k: int) -> Ranking:
        if not queries.num_visible:
            return Ranking.empty(len(queries), k)
        if self.retriever.is_thread_safe:
            return rank(self.retriever, self._built, queries, k)
        with self._lock:
            return rank(self.retriever, self._built, queries, k)


def filtered_edges(store: TokenStore, firsts: Array, prefixes: tuple[str, ...] | None) -> Array:
    """Return the edges of the chunks, passages or positions that are removed or filtered out.

    `firsts` has the number of each document's first one, and then the total.
    """
    is_rejected = np.zeros(store.num_documents, dtype=bool)
    if prefixes is not None:
        is_rejected[:] = [not name.startswith(prefixes) for name in store.ids()]
    is_rejected[store.removed] = True
    changes = np.flatnonzero(np.diff(is_rejected, prepend=False, append=False))
    return firsts[changes]

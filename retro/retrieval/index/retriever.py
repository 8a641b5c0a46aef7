"""Searching a store with its retriever: lexical, dense, or the two fused."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from retro.config.database import RetrieverName
from retro.retrieval.index.embedder import Embedder
from retro.retrieval.index.kernels import ExcludedRanges, Ranking, offer
from retro.retrieval.index.lexical import search_terms
from retro.retrieval.index.shard import IndexShard
from retro.store.arrays import ABSENT, Array
from retro.store.token_store import TokenStore

MOST_RESULTS = 4096
_FUSED_DEPTH = 16  # at least, so that asking for fewer passages gives the first of the same ones
_RANK_OFFSET = 10
_REMEMBERED_FILTERS = 64


class Index:
    """`shards` cover the segments of `store` in order, and number chunks as `store.stored` does."""

    def __init__(
        self,
        store: TokenStore,
        shards: Sequence[IndexShard],
        retriever: RetrieverName,
        embedder: Embedder | None,
    ) -> None:
        self.store, self.shards = store, list(shards)
        self.retriever, self.embedder = retriever, embedder
        self._first_chunks = np.cumsum([0, *(shard.store.num_chunks for shard in shards)])
        self._placed = list(zip(self._first_chunks.tolist(), shards, strict=False))
        self._hidden_edges = lru_cache(_REMEMBERED_FILTERS)(partial(_hidden_edges, store))

    def __add__(self, other: "Index") -> "Index":
        shards = self.shards + other.shards
        return Index(self.store + other.store, shards, self.retriever, self.embedder)

    def count_chunks(self, prefixes: tuple[str, ...] | None) -> int:
        """Of the documents whose ids start with one of `prefixes`."""
        hidden = np.diff(self._hidden_edges(prefixes))[::2].sum()
        return self.store.stored.num_chunks - int(hidden)

    def search(
        self,
        queries: Array,
        k: int,
        *,
        vectors: Array | None = None,
        excluded: ExcludedRanges | None = None,
        prefixes: tuple[str, ...] | None = None,
        continuing: bool = True,
    ) -> tuple[Array, Array]:
        """The places [q, k, 2] and scores [q, k] of the best chunks for `queries` [q, length].

        No two are copies of one passage. Where there are too few, the rest are `ABSENT`.
        `vectors` [q, width] spares embedding the queries. With `prefixes`, it is as if there were
        only the documents whose ids start so.
        """
        for_all = self._hidden_edges(prefixes)
        nothing = ExcludedRanges(for_all, for_all[:0], np.zeros((len(queries), 2), np.int64))
        hidden = excluded._replace(for_all=for_all) if excluded else nothing
        depth = max(k, _FUSED_DEPTH) if self.retriever == "hybrid" else k
        found = []
        if self.retriever != "dense":
            count = self.count_chunks(prefixes)
            found.append(search_terms(self._placed, queries, depth, hidden, count, continuing))
        if self.embedder:
            if vectors is None:
                texts = [self.store.tokenizer.decode(row) for row in queries]
                vectors = self.embedder.embed(texts, "query")
            found.append(self._search_vectors(vectors, depth, hidden))
        ranking = _fuse(found[0], found[1], k, hidden) if len(found) > 1 else found[0]
        ranking.chunks[(queries == ABSENT).all(axis=1)] = ABSENT
        return self.store.stored.places(ranking.chunks), ranking.scores

    def _search_vectors(self, queries: Array, k: int, hidden: ExcludedRanges) -> Ranking:
        from retro.retrieval.index.dense import DenseSearch

        ranking = Ranking.empty(len(queries), k)
        for first, shard in self._placed:
            stored = shard.vectors
            search = DenseSearch(stored.rows, stored.similarity, shard.passages, first)
            offer(
                ranking,
                search.rank(queries, k, hidden, stored.faiss_index, stored.ef_search),
                hidden,
            )
        return ranking

    def vectors_at(self, places: Array) -> Array:
        """The stored embeddings [c, width] of the chunks at `places` [c, 2]; zeros for none."""
        assert self.embedder is not None
        chunks = self.store.stored.chunks_at(places)
        vectors = np.zeros((len(chunks), self.embedder.width), np.float16)
        for first, shard in self._placed:
            rows = (chunks >= first) & (chunks < first + shard.store.num_chunks)
            vectors[rows] = shard.vectors.rows[chunks[rows] - first]
        return vectors


def _hidden_edges(store: TokenStore, prefixes: tuple[str, ...] | None) -> Array:
    is_hidden = np.zeros(store.num_documents, dtype=bool)
    if prefixes is not None:
        is_hidden[:] = [not name.startswith(prefixes) for name in store.ids()]
    is_hidden[store.removed] = True
    changes = np.flatnonzero(np.diff(is_hidden, prepend=False, append=False))
    return store.stored.first_chunk[changes]


def _fuse(first: Ranking, second: Ranking, k: int, hidden: ExcludedRanges) -> Ranking:
    """Reciprocal rank fusion. A passage in both rankings has the sum of its two scores."""
    by_rank = 1 / (_RANK_OFFSET + np.arange(1, first.chunks.shape[1] + 1))
    bonus = (first.passages[:, :, None] == second.passages[:, None, :]) @ by_rank
    fused = Ranking.empty(len(first.chunks), k)
    offer(fused, first._replace(scores=by_rank + bonus), hidden)
    offer(fused, second._replace(scores=by_rank + np.zeros_like(bonus)), hidden)
    return fused

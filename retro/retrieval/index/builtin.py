"""The built-in retrievers, which search the index files that a database stores."""

from typing import Any

import numpy as np

from retro.errors import RetroError, require
from retro.retrieval.index.kernels import ExcludedRanges, Ranking, offer
from retro.retrieval.index.lexical import search_terms
from retro.retrieval.index.retriever import (
    BuiltinRetriever,
    Chunks,
    IndexedChunks,
    Queries,
    Retriever,
    build_index,
    rank,
)
from retro.retrieval.index.shard import DENSE, LEXICAL

FUSED_DEPTH = 16  # at least, so that asking for fewer passages gives the first of the same ones
_RANK_OFFSET = 10


class LexicalRetriever(BuiltinRetriever):
    """Finds the chunks that share rare runs of tokens with the query."""

    stored_indexes = frozenset({LEXICAL})

    def index(self, chunks: Chunks) -> IndexedChunks:
        return _with_stored_index(chunks, LEXICAL)

    def rank(self, index: IndexedChunks, queries: Queries, k: int) -> Ranking:
        continuing = queries.typed_text is None
        return search_terms(
            index.shards, queries.token_ids, k, queries.excluded, queries.num_visible, continuing
        )


class DenseRetriever(BuiltinRetriever):
    """Finds the chunks that are nearest to the query for the database's embedder."""

    stored_indexes = frozenset({DENSE})

    def index(self, chunks: Chunks) -> IndexedChunks:
        return _with_stored_index(chunks, DENSE)

    def rank(self, index: IndexedChunks, queries: Queries, k: int) -> Ranking:
        from retro.retrieval.index.dense import DenseSearch  # whose libraries are slow to import

        assert index.embedder is not None
        vectors, excluded = queries.vectors, queries.excluded
        if vectors is None:
            vectors = index.embedder.embed(queries.texts, "query")
        ranking = Ranking.empty(len(queries), k)
        for first, shard in index.shards:
            stored = shard.vectors
            search = DenseSearch(stored.rows, stored.similarity, shard.passages, first)
            found = search.rank(vectors, k, excluded, stored.faiss_index, stored.ef_search)
            offer(ranking, found, excluded)
        return ranking


class HybridRetriever(BuiltinRetriever):
    """Fuses two retrievers by reciprocal rank. A passage that both find gets both scores."""

    def __init__(self, first: Retriever, second: Retriever) -> None:
        self.first, self.second = as_retriever(first), as_retriever(second)

    @property
    def is_thread_safe(self) -> bool:
        return super().is_thread_safe and self.first.is_thread_safe and self.second.is_thread_safe

    def index(self, chunks: Chunks) -> tuple[Any, Any]:
        return build_index(self.first, chunks), build_index(self.second, chunks)

    def rank(self, index: tuple[Any, Any], queries: Queries, k: int) -> Ranking:
        depth = max(k, FUSED_DEPTH)
        first = rank(self.first, index[0], queries, depth)
        second = rank(self.second, index[1], queries, depth)
        return fused(first, second, k, queries.excluded)


def fused(first: Ranking, second: Ranking, k: int, excluded: ExcludedRanges) -> Ranking:
    """Return the best `k` of two rankings [queries, depth], by reciprocal rank."""
    by_rank = 1 / (_RANK_OFFSET + np.arange(1, first.chunks.shape[1] + 1))
    bonus = (first.passages[:, :, None] == second.passages[:, None, :]) @ by_rank
    both = Ranking.empty(len(first.chunks), k)
    offer(both, first._replace(scores=by_rank + bonus), excluded)
    offer(both, second._replace(scores=by_rank + np.zeros_like(bonus)), excluded)
    return both


def _with_stored_index(chunks: Chunks, kind: str) -> IndexedChunks:
    if not isinstance(chunks, IndexedChunks):
        raise RetroError("a built-in retriever searches only the chunks that a database gives it")
    require(
        all(kind in shard.kinds for _, shard in chunks.shards),
        f"the database stores no {kind} index; prepare it with this retriever, which must hold "
        "any built-in one that it uses as an attribute",
    )
    return chunks


def as_retriever(retriever: object) -> Retriever:
    """Return `retriever`, or the built-in one that it names."""
    if isinstance(retriever, Retriever):
        return retriever
    if isinstance(retriever, str) and retriever in BUILTIN:
        return BUILTIN[retriever]
    shown = (
        repr(retriever) if isinstance(retriever, str | type) else f"a {type(retriever).__name__}"
    )
    raise RetroError(
        f"`retriever` is {shown}; it must be one of {', '.join(BUILTIN)}, or an instance of a "
        "subclass of retro.Retriever"
    )


BUILTIN: dict[str, Retriever] = {
    "lexical": LexicalRetriever(),
    "dense": DenseRetriever(),
    "hybrid": HybridRetriever(LexicalRetriever(), DenseRetriever()),
}


def stored_name(retriever: Retriever) -> str:
    """Return what manifests call `retriever`. It is only ever compared, and never imported."""
    name = retriever.name
    require(
        name and isinstance(name, str),
        f"the name of a {type(retriever).__name__} is {name!r}; make it a string",
    )
    for key, builtin in BUILTIN.items():
        if type(retriever) is type(builtin) and name == builtin.name:
            return key
    return f"custom:{name}"

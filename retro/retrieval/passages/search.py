"""`PassageIndex`: the passages of a token store's documents, ranked for a typed query."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial

import numpy as np

from retro.corpus.documents import Document, Source
from retro.errors import RetroError
from retro.retrieval.index.builtin import (
    FUSED_DEPTH,
    DenseRetriever,
    HybridRetriever,
    LexicalRetriever,
    fused,
)
from retro.retrieval.index.kernels import ExcludedRanges, Ranking, offer
from retro.retrieval.index.retriever import REMEMBERED_FILTERS, Index, Retriever, filtered_edges
from retro.retrieval.passages.bm25 import BM25
from retro.retrieval.passages.passage import Passage
from retro.retrieval.passages.shard import PassageShard
from retro.store.arrays import ABSENT, Array, batches
from retro.store.token_store import TokenStore

_VECTORS_AT_ONCE = 1 << 12
_CHUNKS_PER_PASSAGE = 8  # that a custom retriever is asked for, as several may be in one passage


class StoredDocuments:
    """The texts and the details of `store`'s documents. `shards` has one for each segment."""

    def __init__(self, store: TokenStore, shards: Sequence[PassageShard]) -> None:
        self.store, self.shards = store, shards

    def locate(self, document: int) -> tuple[PassageShard, int]:
        """Return a document's shard, and its number there."""
        number, local = self.store.locate(document)
        return self.shards[number], local

    def length(self, name: str) -> int:
        """Count the characters of the document with the id `name`."""
        shard, number = self.locate(self.store.numbers[name])
        return shard.texts.length(number)

    @cached_property
    def sources(self) -> list[Source | None]:
        """The file that each document came from, the removed ones too."""
        return [source for shard in self.shards for source in shard.sources()]

    def documents(self, numbers: Iterable[int]) -> Iterator[Document]:
        """Yield the documents `numbers`, as they were given."""
        for shard, located in itertools.groupby(map(self.locate, numbers), lambda x: x[0]):
            yield from shard.documents(number for _, number in located)


class PassageIndex(StoredDocuments):
    """Ranks the passages of the documents that `chunk_index` searches, as its retriever would.

    Passages are numbered through all shards, with those of removed documents.
    """

    def __init__(self, chunk_index: Index, shards: Sequence[PassageShard]) -> None:
        super().__init__(chunk_index.store, shards)
        self._chunk_index = chunk_index
        self._chunk_indexes = {id(chunk_index.retriever): chunk_index}
        self._shard_starts = np.cumsum([0, *map(len, shards)]).tolist()
        counts = [np.diff(shard.first_passage) for shard in shards]
        self._first_passage = np.concatenate([[0], *counts]).cumsum()  # of each document
        filtered = partial(_filtered, self.store, shards, self._first_passage)
        self._filtered = lru_cache(REMEMBERED_FILTERS)(filtered)

    def bm25(self, prefixes: tuple[str, ...] | None) -> BM25:
        """Return the scorer for a filter. Other documents move no score, and so cannot leak."""
        return self._filtered(prefixes)[1]

    def search(
        self, query: str, k: int, prefixes: tuple[str, ...] | None, conversation: str = ""
    ) -> list[Passage]:
        """Return up to `k` different passages, best first and without their tokens."""
        edges, bm25 = self._filtered(prefixes)
        excluded = ExcludedRanges(edges, edges[:0], np.zeros((1, 2), np.int64))
        whole = f"{conversation} {query}" if conversation else query

        def rank(retriever: Retriever, count: int) -> Ranking:
            if type(retriever) is LexicalRetriever:
                return self._best(bm25.scores(query, conversation), 0, count, excluded)
            if type(retriever) is DenseRetriever:
                return self._best(self._similarities(whole), -np.inf, count, excluded)
            if type(retriever) is HybridRetriever:
                depth = max(count, FUSED_DEPTH)
                both = rank(retriever.first, depth), rank(retriever.second, depth)
                return fused(*both, count, excluded)
            ranking = Ranking.empty(1, count)
            offer(ranking, self._holding_chunks(retriever, whole, count, prefixes), excluded)
            return ranking

        ranking = rank(self._chunk_index.retriever, k)
        found = zip(ranking.chunks[0].tolist(), ranking.scores[0].tolist(), strict=True)
        return [self._passage(number, score) for number, score in found if number != ABSENT]

    def _best(
        self, scores: Iterable[Array], floor: float, k: int, excluded: ExcludedRanges
    ) -> Ranking:
        """Rank the passages that score over `floor`. `scores` has an array for each shard."""
        ranking = Ranking.empty(1, k)
        for first, shard, values in zip(self._shard_starts, self.shards, scores, strict=False):
            chosen = np.flatnonzero(values > float(max(floor, ranking.scores[0, -1])))[None]
            found = Ranking(chosen + first, values[chosen].astype(float), shard.digests[chosen])
            offer(ranking, found, excluded)
        return ranking

    def _similarities(self, query: str) -> Iterator[Array]:
        """Yield each shard's similarities [passages] to `query`, by the database's embedder."""
        from retro.retrieval.index.dense import similarities  # whose libraries are slow to import

        embedder = self._chunk_index.embedder
        if embedder is None:
            raise RetroError("the database stores no dense index; prepare it with this retriever")
        vector = embedder.embed([query], "query")
        for shard in self.shards:
            scores = np.empty(len(shard), np.float32)
            for rows in batches(len(shard), _VECTORS_AT_ONCE):
                assert shard.vectors is not None
                scores[rows] = similarities(vector, shard.vectors[rows], embedder.similarity)[0]
            yield scores

    def _holding_chunks(
        self, retriever: Retriever, query: str, k: int, prefixes: tuple[str, ...] | None
    ) -> Ranking:
        """Return the passages that hold the chunks which a custom retriever finds for `query`."""
        store, tokenizer, whole = self.store, self.store.tokenizer, self._chunk_index
        if id(retriever) not in self._chunk_indexes:  # it is a part of the database's retriever
            self._chunk_indexes[id(retriever)] = Index(
                store, whole.shards, retriever, whole.embedder
            )
        index = self._chunk_indexes[id(retriever)]
        places, scores = index.search_text(query, _CHUNKS_PER_PASSAGE * k, prefixes)
        found = Ranking.empty(1, len(places))._replace(scores=scores[None])
        for rank, (document, offset) in enumerate(places[places[:, 0] != ABSENT].tolist()):
            shard, number = self.locate(document)
            first, stop = shard.first_passage[number : number + 2]
            if first == stop:
                continue
            before = store.document(document)[2][: offset + store.chunk_size // 2]
            nth = shard.places[first + 1 : stop, 0].searchsorted(len(tokenizer.decode(before)))
            found.chunks[0, rank] = self._first_passage[document] + nth
            found.passages[0, rank] = shard.digests[first + nth]
        return found

    def _passage(self, passage: int, score: float) -> Passage:
        document = int(np.searchsorted(self._first_passage, passage, side="right")) - 1
        shard, number = self.locate(document)
        row = shard.first_passage[number] + passage - self._first_passage[document]
        start, end, line, page = shard.places[row].tolist()
        text = shard.texts.read(number, start, end)
        name, metadata = self.store.document_id(document), shard.details(number).get("metadata", {})
        return Passage(name, text, [], score, start, end, line, page or None, metadata)


def _filtered(
    store: TokenStore,
    shards: Sequence[PassageShard],
    first_passage: Array,
    prefixes: tuple[str, ...] | None,
) -> tuple[Array, BM25]:
    """Return the edges of the passages that a search skips, and the scorer of the others."""
    edges = filtered_edges(store, first_passage, prefixes)
    runs = np.diff([0, *edges, first_passage[-1]])
    is_present = np.repeat(np.arange(len(runs)) % 2 == 0, runs)
    masks = np.split(is_present, first_passage[store.first_document[1:]])[: len(shards)]
    return edges, BM25(shards, [None if mask.all() else mask for mask in masks])

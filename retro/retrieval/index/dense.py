"""Dense search: faiss proposes candidates, and the stored vectors score them exactly."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from retro.errors import RetroError, import_extra, one_line
from retro.progress import progress
from retro.retrieval.index.embedder import Embedder
from retro.retrieval.index.kernels import ExcludedRanges, Ranking, offer
from retro.retrieval.index.postings import require_built_for
from retro.storage import Format, replacing
from retro.store.arrays import ABSENT, Array, batches, map_array, numbers_in, release
from retro.store.build_group import BuildGroup
from retro.store.token_store import TokenStore

faiss = import_extra("faiss", "dense")
log = logging.getLogger(__name__)

DENSE_FORMAT = Format("dense index", "index.json", 1, made_by="`retro.prepare`")
_VECTORS_FILE, _FAISS_FILE = "vectors.npy", "index.faiss"
_SECOND_TRY = 8  # times as many candidates, where too many were excluded or copies
_VECTORS_AT_ONCE = 1 << 12
_DISTANCE_POWERS = {"euclidean": 2, "manhattan": 1}
_EXACT = "Flat"
_MOST_FOR_EXACT, _MOST_FOR_HNSW = 20_000, 1_000_000  # chunks
_WANTED_RECALL = 0.95
_EF_SEARCH_STEPS = (32, 64, 128, 256, 512, 1024, 2048)
_RECALL_QUERIES = 500
_CHUNKS_PER_STEP = 1 << 11
_VECTORS_PER_ADD = 1 << 16
_TRAINING_VECTORS = 1 << 16  # at least
_TRAINING_VECTORS_PER_LIST = 40  # with fewer, faiss warns
_MOST_LISTS = 1 << 13  # which bounds the memory for training

# From chunks [c] to their vectors [c, width] and whether each is known [c].
KnownVectors = Callable[[Array], tuple[Array, Array]]


class Vectors:
    """A shard's stored embeddings, and its faiss index unless search is exact."""

    def __init__(self, folder: Path, store: TokenStore) -> None:
        manifest = DENSE_FORMAT.read(folder)
        with DENSE_FORMAT.reading(folder, RuntimeError):
            require_built_for(store, folder, manifest["chunk_size"], manifest["segments"])
            self.rows = map_array(folder / _VECTORS_FILE)
            self.similarity: str = manifest["similarity"]
            self.facts = {key: manifest[key] for key in ("faiss_index", "recall_at_10")}
            self.ef_search: int = manifest["effort"]
            self.faiss_index = None
            if self.ef_search:
                self.faiss_index = faiss.read_index(
                    str(folder / _FAISS_FILE), faiss.IO_FLAG_MMAP_IFC
                )
                _set_ef_search(self.faiss_index, self.ef_search)


def _set_ef_search(faiss_index: Any, ef_search: int) -> None:
    """Set how widely faiss searches: HNSW's efSearch, or a quarter of it as IVF's nprobe."""
    for name, value in {"efSearch": ef_search, "nprobe": ef_search // 4}.items():
        with suppress(RuntimeError):  # this kind of index has no such setting
            faiss.ParameterSpace().set_index_parameter(faiss_index, name, value)


class DenseSearch:
    """The search of one shard's vectors, whose chunks are numbered from `first`."""

    def __init__(self, rows: Array, similarity: str, passages: Array, first: int) -> None:
        self.rows, self.similarity, self.passages, self.first = rows, similarity, passages, first

    def rank(
        self, queries: Array, k: int, excluded: ExcludedRanges, faiss_index: Any, ef_search: int
    ) -> Ranking:
        """Return the best `k` chunks for the vectors `queries` [q, width].

        A query that is left with fewer asks faiss for more candidates, and at last reads every
        vector.
        """
        ranking, short = Ranking.empty(len(queries), k), np.arange(len(queries))
        count = max(ef_search, 2 * k)
        widths = (count, _SECOND_TRY * count) if faiss_index else ()
        for width in widths:
            found = Ranking.empty(len(short), k)
            self._rescore(found, queries[short], excluded.rows(short), faiss_index, width)
            ranking.set_rows(short, found)
            short = short[found.chunks[:, -1] == ABSENT]
            if not len(short):
                return ranking
        found = Ranking.empty(len(short), k)
        self._scan(found, queries[short], excluded.rows(short))
        ranking.set_rows(short, found)
        return ranking

    def _rescore(
        self,
        ranking: Ranking,
        queries: Array,
        excluded: ExcludedRanges,
        faiss_index: Any,
        width: int,
    ) -> None:
        """Enter faiss's `width` candidates into `ranking`, with their exact scores."""
        _, proposed = faiss_index.search(queries.astype(np.float32), width)
        for rows in batches(len(queries), _VECTORS_AT_ONCE // width):
            local = proposed[rows]  # where faiss has too few, it says -1
            scores = similarities(queries[rows, None], self.rows[local], self.similarity)[:, 0]
            chunks = np.where(local < 0, ABSENT, local + self.first)
            candidates = Ranking(chunks, scores, self.passages[local].astype(np.int64))
            offer(Ranking(*(x[rows] for x in ranking)), candidates, excluded.rows(rows))

    def _scan(self, ranking: Ranking, queries: Array, excluded: ExcludedRanges) -> None:
        """Enter every chunk into `ranking`."""
        for rows in batches(len(self.rows), _VECTORS_AT_ONCE):
            chunks = numbers_in(rows) + self.first
            before, through = excluded.for_all.searchsorted(chunks[[0, -1]], side="right")
            if before == through and before % 2:  # all of them are excluded
                continue
            scores = similarities(queries, self.rows[rows], self.similarity)
            passages = self.passages[rows].astype(np.int64)
            chunks, passages = (np.broadcast_to(x, scores.shape) for x in (chunks, passages))
            offer(ranking, Ranking(chunks, scores, passages), excluded)


def similarities(queries: Array, vectors: Array, similarity: str) -> Array:
    """Return the similarities [..., q, v] of [..., q, width] and [..., v, width]."""
    left, right = (torch.from_numpy(x.copy()).float() for x in (queries, vectors))
    if power := _DISTANCE_POWERS.get(similarity):
        return (-torch.cdist(left, right, power)).numpy()
    return (left @ right.mT).numpy()


def index_by_size(chunks: int, width: int) -> str:
    """Return the faiss factory string that suits so many vectors of this width."""
    if chunks <= _MOST_FOR_EXACT:
        return _EXACT
    if chunks <= _MOST_FOR_HNSW:
        return "HNSW32,SQ8"
    lists = min(1 << round(math.log2(2 * math.sqrt(chunks))), _MOST_LISTS)
    codes = max(n for n in range(1, width // 2 + 1) if width % n == 0)
    return f"IVF{lists},PQ{codes}x4fs"


def new_faiss_index(factory: str, embedder: Embedder) -> Any:
    """Return an empty faiss index for `embedder`'s vectors, or refuse a wrong `factory`."""
    by_product = embedder.similarity in ("cosine", "dot")
    try:
        metric = faiss.METRIC_INNER_PRODUCT if by_product else faiss.METRIC_L2
        return faiss.index_factory(embedder.width, factory, metric)
    except RuntimeError as error:
        raise RetroError(
            f"`faiss_index` {factory} is not one for vectors of {embedder.width} numbers "
            f"({_reason(error)}); try {_EXACT}, HNSW32 or IVF1024,SQ8"
        ) from error


def _reason(error: Exception) -> str:
    return one_line(str(error).rsplit(": ", 1)[-1])


@dataclass(frozen=True)
class DenseBuilder:
    """The steps that embed a store's chunks and index them. `known` spares embedding some."""

    store: TokenStore
    embedder: Embedder
    factory: str | None  # None chooses by size
    known: KnownVectors | None
    group: BuildGroup

    def build(self, folder: Path, passages: Array) -> None:
        """Write the files that `Vectors` opens. `passages` has the chunks' hashes."""
        shape = self.store.num_chunks, self.embedder.width
        rows = self.group.array(
            "Embedding",
            folder / _VECTORS_FILE,
            self._vectors,
            shape,
            np.float16,
            _CHUNKS_PER_STEP,
            1,
        )
        if self.group.is_leader and not DENSE_FORMAT.is_in(folder):
            self._index(folder, DenseSearch(rows, self.embedder.similarity, passages, 0))
        self.group.barrier()

    def _vectors(self, rows: slice) -> Array:
        chunks = numbers_in(rows)
        if not self.known:
            return self._embed(chunks, "passage")
        vectors, is_known = self.known(chunks)
        if not is_known.all():
            vectors[~is_known] = self._embed(chunks[~is_known], "passage")
        return vectors

    def _embed(self, chunks: Array, kind: str) -> Array:
        tokens = self.store.read(self.store.places(chunks), self.store.chunk_size)
        return self.embedder.embed([self.store.tokenizer.decode(row) for row in tokens], kind)

    def _index(self, folder: Path, search: DenseSearch) -> None:
        """Fill, tune and write the faiss index, and then the manifest."""
        by_size = index_by_size(*search.rows.shape)
        factory = self.factory or by_size
        try:
            faiss_index = self._filled(factory, search.rows)
        except RuntimeError as error:
            message = "%s cannot index %d chunks (%s), so they get %s"
            log.warning(message, factory, len(search.rows), _reason(error), by_size)
            factory, faiss_index = by_size, self._filled(by_size, search.rows)
        ef_search, recall = 0, 1.0  # which stand for exact search
        if faiss_index:
            ef_search, recall = self._tune(faiss_index, search)
            log.info("%s finds %.1f%% of exact search's ten neighbours", factory, 100 * recall)
            with replacing(folder / _FAISS_FILE) as partial, partial.open("wb") as file:
                faiss.write_index(faiss_index, faiss.PyCallbackIOWriter(file.write))
        manifest = {
            "segments": self.store.fingerprints,
            "chunk_size": self.store.chunk_size,
            "similarity": search.similarity,
            "faiss_index": factory,
            "effort": ef_search,
            "recall_at_10": recall,
        }
        DENSE_FORMAT.write(folder, manifest)

    def _filled(self, factory: str, rows: Array) -> Any:
        """Return a trained index of `rows`, or None for exact search, which needs only those."""
        if factory == _EXACT:
            return None
        faiss_index = new_faiss_index(factory, self.embedder)
        lists = getattr(faiss.try_extract_index_ivf(faiss_index), "nlist", 0)
        count = max(_TRAINING_VECTORS, _TRAINING_VECTORS_PER_LIST * lists)
        faiss_index.train(rows[_spread(len(rows), count)].astype(np.float32))
        for some in progress("Indexing", batches(len(rows), _VECTORS_PER_ADD), unit=" steps"):
            faiss_index.add(rows[some].astype(np.float32))
            release(rows)
        return faiss_index

    def _tune(self, faiss_index: Any, search: DenseSearch) -> tuple[int, float]:
        """Return the least `ef_search` that is enough for a sample of chunks, and its recall."""
        chunks = _spread(self.store.num_chunks, _RECALL_QUERIES)
        symmetric = self.embedder.is_symmetric
        queries = search.rows[chunks] if symmetric else self._embed(chunks, "query")
        own_edges = self.store.first_chunk[self.store.places(chunks)[:, :1] + [0, 1]].flatten()
        spans = 2 * np.arange(len(chunks))[:, None] + [0, 2]
        excluded = ExcludedRanges(own_edges[:0], own_edges, spans)
        exact = search.rank(queries, 10, excluded, None, 0).scores
        for ef_search in _EF_SEARCH_STEPS:
            _set_ef_search(faiss_index, ef_search)
            found = search.rank(queries, 10, excluded, faiss_index, ef_search)
            # A chunk that ties with the tenth, within rounding, is as good.
            bar = exact[:, -1:] - 1e-5 * np.abs(exact[:, -1:])
            hits = (found.scores >= bar) & (found.chunks != ABSENT)
            wanted = int(np.isfinite(exact).sum())
            recall = int(hits.sum()) / wanted if wanted else 1.0
            if recall >= _WANTED_RECALL:
                break
        return ef_search, recall


def _spread(size: int, count: int) -> Array:
    """Return up to `count` numbers that are evenly spread below `size`."""
    return np.linspace(0, size - 1, min(count, size), dtype=np.int64)

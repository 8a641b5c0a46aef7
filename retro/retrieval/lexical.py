"""Search by shared token n-grams, weighted by rarity.

Each segment of a store has an inverted index of its own. A term's weight comes from its count in
all the segments searched, and scores are integers, so results do not depend on the segmentation.
"""

from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from retro.data.store import ABSENT, Array, Segment, TokenStore, map_array
from retro.errors import require
from retro.retrieval.kernels import TERM_BITS, best_chunks, find_postings, hash_terms
from retro.storage import Format

INDEX_FORMAT = Format("lexical index", "index.json", 1, made_by="retro prepare")
ORDERS = np.array([1, 2, 4])
# A query reads its rarest terms' postings up to this many, which bounds its time on any corpus.
POSTINGS_PER_QUERY = 4096
_CHUNK_BITS = 64 - TERM_BITS
_SCORE_UNIT = 256
_TOKENS_PER_PASS = 1 << 19
_REMEMBERED_FILTERS = 64


class _SegmentIndex:
    """The chunks `postings[starts[i]:starts[i + 1]]` hold term i. Terms are in order of hash.

    `buckets` finds a hash's high bits, and `keys` holds its low 32.
    """

    def __init__(self, segment: Segment, chunk_size: int) -> None:
        folder = _index_folder(segment)
        manifest = INDEX_FORMAT.read(folder)
        with INDEX_FORMAT.reading(folder):
            require(
                manifest["chunk_size"] == chunk_size,
                f"{folder} was built for chunk size {manifest['chunk_size']}, not {chunk_size}; "
                "run retro prepare again",
            )
            require(
                manifest["segment"] == segment.fingerprint,
                f"{folder} was built for other tokens; run retro prepare again",
            )
            self.arrays = [
                map_array(folder / f"{name}.npy")
                for name in ("buckets", "keys", "starts", "postings")
            ]
        self.postings = self.arrays[-1]


def _index_folder(segment: Segment) -> Path:
    return segment.folder / "lexical"


def build_index(store: TokenStore) -> None:
    """Write an index into each segment of `store`."""
    for segment in store.segments:
        _index_segment(TokenStore([segment], store.chunk_size, store.tokenizer))


def _index_segment(store: TokenStore) -> None:
    (segment,) = store.segments
    require(
        store.num_chunks <= 1 << _CHUNK_BITS,
        f"--chunk-size {store.chunk_size} cuts a document into too many chunks; use a larger one",
    )
    pairs = _sorted_pairs(store)
    postings = pairs.astype(np.uint32) & np.uint32((1 << _CHUNK_BITS) - 1)
    pairs >>= np.uint64(_CHUNK_BITS)
    starts = np.flatnonzero(np.concatenate([[True], pairs[1:] != pairs[:-1], [True]]))
    terms = pairs[starts[:-1]]
    bucket_bits = max(TERM_BITS - 32, len(terms).bit_length() - 2)
    edges = np.arange((1 << bucket_bits) + 1, dtype=np.uint64) << np.uint64(TERM_BITS - bucket_bits)

    folder = _index_folder(segment)
    folder.mkdir()
    arrays = {"buckets": terms.searchsorted(edges), "keys": terms, "starts": starts}
    for name, array in {**arrays, "postings": postings}.items():
        np.save(folder / f"{name}.npy", array.astype(np.uint32, copy=False))
    INDEX_FORMAT.write(folder, {"segment": segment.fingerprint, "chunk_size": store.chunk_size})


def _sorted_pairs(store: TokenStore) -> Array:
    """Every (term, chunk that holds it), packed into 64 bits and sorted."""
    pairs, count = np.empty(store.num_tokens * len(ORDERS), dtype=np.uint64), 0
    for chunks in store.chunk_batches(_TOKENS_PER_PASS):
        terms = hash_terms(store.read(store.places(chunks), store.chunk_size), ORDERS)
        packed = ((terms << _CHUNK_BITS) | chunks[:, None])[terms != ABSENT]
        pairs[count : count + len(packed)] = packed.view(np.uint64)
        count += len(packed)
    pairs[:count].sort()
    return pairs[:count]


class LexicalIndex:
    """Searches the segments of `store`, which `build_index` has indexed."""

    def __init__(self, store: TokenStore) -> None:
        self.store = store
        self._indexes = [_SegmentIndex(segment, store.chunk_size) for segment in store.segments]
        self._first_chunk = store.first_chunk[store.first_document]  # of each segment
        self.chunks_of = lru_cache(_REMEMBERED_FILTERS)(store.chunks_of)

    def search(
        self,
        queries: Array,
        k: int,
        exclude: Array | None = None,
        *,
        continuing: bool = True,
        within: Array | None = None,
    ) -> tuple[Array, Array]:
        """The best chunks for the tokens `queries` [q, length], and their scores, both [q, k].

        `exclude` [q] names a document that each query must not be given. Where fewer than `k`
        chunks share a term with a query, the rest are `ABSENT`. With `continuing`, a query's last
        tokens count most, as suits a search for the text that follows it. `within` [ranges, 2]
        searches as if the store held only those ranges of chunks.
        """
        terms = hash_terms(np.ascontiguousarray(queries, dtype=np.int64), ORDERS)
        excluded = np.zeros((len(terms), 2), dtype=np.int64)
        if exclude is not None:
            rows = exclude != ABSENT
            excluded[rows] = self.store.first_chunk[exclude[rows, None] + [0, 1]]
        ranges = [
            (index, first, end, None if within is None else within.flatten() - first)
            for index, (first, end) in zip(self._indexes, pairwise(self._first_chunk), strict=True)
        ]
        found = [
            find_postings(terms, excluded.clip(first, end) - first, edges, *index.arrays)
            for index, first, end, edges in ranges
        ]
        frequencies = np.sum([counts for _, counts in found], axis=0)
        emphasis = _emphasis(queries.shape[1]) if continuing else np.ones(terms.shape[1])
        limits = _reading_limits(frequencies, emphasis)
        searched = self.store.num_chunks if within is None else np.diff(within).sum()
        rarity = np.log1p(searched / np.maximum(frequencies, 1))
        weights = np.ceil(rarity * emphasis * _SCORE_UNIT).astype(np.int32)

        chunks, scores = [], []
        for (index, first, end, edges), (spans, counts) in zip(ranges, found, strict=True):
            local, local_scores = best_chunks(
                spans, edges, limits, weights, index.postings, end - first, k
            )
            chunks.append(np.where(local == ABSENT, ABSENT, local + first))
            scores.append(local_scores)
            limits = np.maximum(limits - counts, 0)
        best = np.argsort(-np.hstack(scores), axis=1, kind="stable")[:, :k]
        return (
            np.take_along_axis(np.hstack(chunks), best, axis=1),
            np.take_along_axis(np.hstack(scores), best, axis=1) / _SCORE_UNIT,
        )


def _emphasis(length: int) -> Array:
    """A factor for each term of a query, by how far before the query's end it ends."""
    return np.repeat(1 + 2 * np.exp(-np.arange(length) / 4), len(ORDERS))


def _reading_limits(frequencies: Array, emphasis: Array) -> Array:
    """How many postings to read for each term [q, terms]: the rarest first, within the budget."""
    order = np.argsort(frequencies / emphasis, axis=1, kind="stable")
    ranked = np.take_along_axis(frequencies, order, axis=1)
    spent = ranked.cumsum(axis=1)
    # The rarest term is always read, in part if need be, so that common words find something.
    wanted = (spent <= POSTINGS_PER_QUERY) | (spent == ranked)
    limits = np.empty_like(frequencies)
    np.put_along_axis(limits, order, wanted * np.minimum(ranked, POSTINGS_PER_QUERY), axis=1)
    return limits

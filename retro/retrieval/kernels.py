"""The inner loops of lexical search, compiled by Numba on first use and cached."""

from typing import Any

import numba
import numpy as np

from retro.data.store import ABSENT, Array

TERM_BITS = 40
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

_compiled = numba.njit(nogil=True, cache=True)


@_compiled
def hash_terms(tokens: Array, orders: Array) -> Array:
    """Hash the n-grams of `tokens` [rows, length] into [rows, length * orders].

    The terms that end latest come first. One that would leave the text, or that a row has
    already had, is `ABSENT`. The hash is part of the stored format.
    """
    rows, length = tokens.shape
    terms = np.full((rows, length * len(orders)), ABSENT, dtype=np.int64)
    slots = 4 * terms.shape[1] + 1
    seen = np.empty(slots, dtype=np.int64)
    for row in range(rows):
        seen[:] = ABSENT
        for end in range(length - 1, -1, -1):
            state, taken = np.uint64(0), 0
            for number, order in enumerate(orders):
                while taken < order and taken <= end and tokens[row, end - taken] != ABSENT:
                    state = (state + np.uint64(tokens[row, end - taken] + 1)) * _MULTIPLIER
                    state ^= state >> np.uint64(32)
                    taken += 1
                if taken < order:
                    break
                term = np.int64((state * _MULTIPLIER) >> np.uint64(64 - TERM_BITS))
                slot = term % slots
                while seen[slot] != ABSENT and seen[slot] != term:
                    slot = (slot + 1) % slots
                if seen[slot] == ABSENT:
                    seen[slot] = term
                    terms[row, (length - 1 - end) * len(orders) + number] = term
    return terms


@_compiled
def _next_run(postings: Array, start: int, stop: int, edges: Array | None) -> tuple[int, int]:
    """The first run of `postings[start:stop]` in a range of chunks `edges[2i]:edges[2i + 1]`."""
    if edges is None:
        return start, stop
    while start < stop:
        edge = np.searchsorted(edges, postings[start], side="right")
        if edge == len(edges):
            break
        end = start + int(np.searchsorted(postings[start:stop], edges[edge]))
        if edge % 2:
            return start, end
        start = end
    return stop, stop


@_compiled
def _count(postings: Array, start: int, stop: int, edges: Array | None) -> int:
    count = 0
    while start < stop:
        first, start = _next_run(postings, start, stop, edges)
        count += start - first
    return count


@_compiled
def find_postings(
    terms: Array,
    excluded: Array,
    edges: Array | None,
    buckets: Array,
    keys: Array,
    starts: Array,
    postings: Array,
) -> tuple[Array, Array]:
    """Look `terms` [queries, terms] up in one segment.

    Returns the spans [queries, terms, 4] of the postings before and after the range of chunks
    `excluded` [queries, 2], and how many of those lie within any `edges`: [queries, terms].
    """
    spans = np.zeros((*terms.shape, 4), dtype=np.uint32)
    counts = np.zeros(terms.shape, dtype=np.int64)
    terms_per_bucket = (1 << TERM_BITS) // (len(buckets) - 1)
    for query in range(terms.shape[0]):
        low, high = excluded[query]
        for column, term in enumerate(terms[query]):
            if term == ABSENT:
                continue
            bucket = term // terms_per_bucket
            for entry in range(buckets[bucket], buckets[bucket + 1]):
                if keys[entry] == term & 0xFFFFFFFF:
                    start, stop = np.int64(starts[entry]), np.int64(starts[entry + 1])
                    cut = resume = stop
                    if low < high:
                        cut = start + np.searchsorted(postings[start:stop], low)
                        resume = cut + np.searchsorted(postings[cut:stop], high)
                    spans[query, column] = (start, cut, resume, stop)
                    counts[query, column] = _count(postings, start, cut, edges)
                    counts[query, column] += _count(postings, resume, stop, edges)
                    break
    return spans, counts


@_compiled
def best_chunks(
    spans: Array,
    edges: Array | None,
    limits: Array,
    weights: Array,
    postings: Array,
    num_chunks: int,
    k: int,
) -> tuple[Array, Array]:
    """Add each term's weight to the chunks of its first `limits` postings, and keep the top `k`.

    Returns chunks and scores, both [queries, k], best first and the lower chunk first on a tie.
    """
    chunks = np.full((len(spans), k), ABSENT, dtype=np.int64)
    scores = np.zeros((len(spans), k), dtype=np.int32)
    totals = np.zeros(num_chunks, dtype=np.int32)
    touched = np.empty(num_chunks + 1, dtype=np.int32)
    for query in range(len(spans)):
        count = 0
        for column in range(spans.shape[1]):
            left, weight = limits[query, column], weights[query, column]
            for side in (0, 2):
                start: Any = np.int64(spans[query, column, side])
                stop: Any = np.int64(spans[query, column, side + 1])
                while left and start < stop:
                    first, start = _next_run(postings, start, stop, edges)
                    end = min(start, first + left)
                    left -= end - first
                    for posting in range(first, end):
                        chunk = postings[posting]
                        touched[count] = chunk
                        count += totals[chunk] == 0
                        totals[chunk] += weight
        best, best_scores = chunks[query], scores[query]
        for chunk in touched[:count]:
            score, rank = totals[chunk], k
            totals[chunk] = 0
            while rank and (score, -chunk) > (best_scores[rank - 1], -best[rank - 1]):
                rank -= 1
                if rank + 1 < k:
                    best[rank + 1], best_scores[rank + 1] = best[rank], best_scores[rank]
            if rank < k:
                best[rank], best_scores[rank] = chunk, score
    return chunks, scores

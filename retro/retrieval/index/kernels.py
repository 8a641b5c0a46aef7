"""The inner loops of search, compiled by Numba on first use and cached.

They call each other, and Numba's cache notices changes only in a function's own file. So they
must stay in one file. After changing one that `suffixes/kernels.py` imports, touch that file too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from retro.store.arrays import ABSENT, Array

_SCORE_BITS = 28  # of an entry in the table of sums. The others hold its chunk
SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)
_END = 1 << 62
_POSTINGS_PER_RESULT = 24  # that are summed exactly at the first attempt


def compiled(**options: Any) -> Any:
    """Return a decorator that compiles a function, which then runs without the GIL."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(nogil=True, cache=True, **options)(function)
        except RuntimeError:  # no folder for the cache is writable, so each process compiles anew
            return numba.njit(nogil=True, **options)(function)

    return decorate


# These kernels allocate nothing, so Numba's reference counting is switched off.
_compiled = compiled(_nrt=False)
_inlined = numba.njit(inline="always")


class ExcludedRanges(NamedTuple):
    """Ranges of chunks or positions to skip, as ascending edges: start, end, start, and so on."""

    for_all: Array
    per_query: Array
    spans: Array  # [queries, 2]: each query's slice of `per_query`

    def rows(self, queries: slice | Array) -> "ExcludedRanges":
        """Return the ranges for some of the queries."""
        return self._replace(spans=self.spans[queries])


class Ranking(NamedTuple):
    """Each query's best chunks so far, all [queries, k]. The lower chunk wins a tie."""

    chunks: Array
    scores: Array
    passages: Array  # hashes, of which a row holds none twice

    @classmethod
    def empty(cls, queries: int, k: int) -> "Ranking":
        shape = queries, k
        return cls(np.full(shape, ABSENT), np.full(shape, -np.inf), np.full(shape, ABSENT))

    def set_rows(self, queries: Array, other: "Ranking") -> None:
        """Replace the rows `queries` with those of `other`."""
        for ours, theirs in zip(self, other, strict=True):
            ours[queries] = theirs


class Scratch(NamedTuple):
    """Space for scoring one query, which stays in the processor's cache."""

    runs: Array  # [runs, 3]: the start, stop and weight of the postings that it reads
    bounds: Array  # for each of those postings, an upper bound on its chunk's score
    shared_sums: Array  # one sum for all chunks with the same low bits
    picked: Array  # postings, counted from the start of their run
    sums: Array  # a hash table of chunks and their scores
    used: Array  # its slots

    @classmethod
    def for_postings(cls, most: int) -> "Scratch":
        bounds, picked, used = (np.empty(most + 1, x) for x in (np.int32, np.uint32, np.uint32))
        slots = 2 << (most - 1).bit_length()
        shared_sums, sums = np.zeros(slots, np.int32), np.zeros(slots, np.int64)
        return cls(np.empty((most + 1, 3), np.uint64), bounds, shared_sums, picked, sums, used)


@intrinsic
def prefetch(_: Any, values: Any, position: Any) -> Any:
    """Start to read `values[position]`, which need not exist, into the processor's cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = arguments[0]
        if isinstance(values, numba.types.Array):  # and not a pointer
            data = context.make_array(values)(context, builder, data).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        flags = [cgutils.int32_t(x) for x in (0, 3, 1)]  # to read, to keep, and data
        kind = ir.FunctionType(ir.VoidType(), [x.type for x in (address, *flags)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, *flags])

    return numba.void(values, numba.int64), generate


@_inlined
def _first_from(values: Array, start: int, stop: int, least: int) -> int:
    """Return the first position at which the ascending `values[start:stop]` reach `least`."""
    if start >= stop or np.int64(values[np.uint64(stop - 1)]) < least:
        return stop
    length = stop - start
    while length > 1:  # without a branch on the values, which could not be predicted
        half = length >> 1
        start += half & int((np.int64(values[np.uint64(start + half - 1)]) - least) >> 63)
        length -= half
    return start


@_inlined
def stretch(edges: Array, start: int, stop: int, chunk: int) -> tuple[bool, int]:
    """Return whether `edges[start:stop]` exclude `chunk`, and the chunk at which that changes."""
    edge = _first_from(edges, start, stop, chunk + 1)
    return (edge - start) & 1 == 1, edges[edge] if edge < stop else _END


@_inlined
def excludes(excluded: ExcludedRanges, query: int, chunk: int) -> tuple[bool, int]:
    """Return whether `chunk` is excluded for `query`, and a chunk up to which the same holds."""
    from_all, end = stretch(excluded.for_all, 0, len(excluded.for_all), chunk)
    if from_all:
        return True, end
    start, stop = excluded.spans[query, 0], excluded.spans[query, 1]
    from_query, query_end = stretch(excluded.per_query, start, stop, chunk)
    return from_query, query_end if from_query else min(end, query_end)


@_inlined
def _visible_run(
    postings: Array,
    first: int,
    start: int,
    stop: int,
    most: int,
    excluded: ExcludedRanges,
    query: int,
) -> tuple[int, int]:
    """Return the first run of up to `most` of `postings[start:stop]` that is not excluded.

    The postings count their chunks from `first`.
    """
    while start < stop:
        is_excluded, end = excludes(excluded, query, first + np.int64(postings[start]))
        if not is_excluded:
            return start, _first_from(postings, start, min(stop, start + most), end - first)
        start = _first_from(postings, start, stop, end - first)
    return stop, stop


@_inlined
def _beats(ranking: Ranking, query: int, rank: int, chunk: int, score: float) -> bool:
    """Return whether `chunk` with `score` is better than the query's entry at `rank`."""
    held = ranking.scores[query, rank]
    return bool(score > held or (score == held and chunk < ranking.chunks[query, rank]))


@_compiled
def _insert(ranking: Ranking, query: int, chunk: int, score: float, passage: int) -> None:
    """Insert `chunk` by its score, evicting a worse copy of its passage or else the last entry."""
    chunks, scores, passages = ranking
    rank = 0
    while rank + 1 < chunks.shape[1] and passages[query, rank] not in (passage, ABSENT):
        rank += 1
    if not _beats(ranking, query, rank, chunk, score):
        return
    while rank and _beats(ranking, query, rank - 1, chunk, score):
        chunks[query, rank], scores[query, rank] = chunks[query, rank - 1], scores[query, rank - 1]
        passages[query, rank] = passages[query, rank - 1]
        rank -= 1
    chunks[query, rank], scores[query, rank], passages[query, rank] = chunk, score, passage


@_compiled
def offer(ranking: Ranking, candidates: Ranking, excluded: ExcludedRanges) -> None:
    """Enter `candidates` [queries, any number], which need be in no order, into `ranking`."""
    last = ranking.chunks.shape[1] - 1
    for query in range(len(candidates.chunks)):
        for column in range(candidates.chunks.shape[1]):
            chunk, score = candidates.chunks[query, column], candidates.scores[query, column]
            is_better = chunk != ABSENT and _beats(ranking, query, last, chunk, score)
            if is_better and not excludes(excluded, query, chunk)[0]:
                _insert(ranking, query, chunk, score, candidates.passages[query, column])


@_compiled
def find_terms(
    terms: Array, shift: int, buckets: Array, keys: Array, starts: Array, spans: Array
) -> None:
    """Fill `spans` [queries, terms, 2] with the ranges of postings of `terms` [queries, terms]."""
    for query in range(terms.shape[0]):
        # In a loop without branches, the processor waits for many reads at once.
        for column in range(terms.shape[1]):
            bucket = max(terms[query, column], 0) >> shift
            spans[query, column, 0], spans[query, column, 1] = buckets[bucket], buckets[bucket + 1]
        for column in range(terms.shape[1]):
            term, start, stop = terms[query, column], np.int64(0), np.int64(0)
            for entry in range(spans[query, column, 0], spans[query, column, 1]):
                if term != ABSENT and keys[entry] == term & 0xFFFFFFFF:
                    start, stop = np.int64(starts[entry]), np.int64(starts[entry + 1])
            spans[query, column, 0], spans[query, column, 1] = start, stop


@_compiled
def count_visible(
    spans: Array, postings: Array, first: int, excluded: ExcludedRanges, most: int, counts: Array
) -> None:
    """Add each span's visible postings to `counts` [queries, terms], until those reach `most`."""
    for query in range(spans.shape[0]):
        for column in range(spans.shape[1]):
            start, stop = spans[query, column, 0], spans[query, column, 1]
            prefetch(postings, start)
            prefetch(postings, min(stop, start + most) - 1)
        for column in range(spans.shape[1]):
            start, stop = spans[query, column, 0], spans[query, column, 1]
            while start < stop and counts[query, column] < most:
                left = most - counts[query, column]
                begin, start = _visible_run(postings, first, start, stop, left, excluded, query)
                counts[query, column] += start - begin


@_inlined
def _add(sums: Array, used: Array, count: int, chunk: int, weight: int) -> int:
    """Add to a chunk's entry in the hash table `sums`, and return how many slots are `used`."""
    mask, key = np.uint64(len(sums) - 1), (np.int64(chunk) + 1) << _SCORE_BITS
    slot = (np.uint64(chunk) * SCRAMBLER >> np.uint64(40)) & mask
    while min(sums[slot], (sums[slot] ^ key) >> _SCORE_BITS):  # neither free nor its own
        slot = (slot + np.uint64(1)) & mask
    entry = sums[slot]
    used[np.uint64(count)], sums[slot] = slot, (entry | key) + weight
    return int(count + (entry == 0))


@_compiled
def _set_bounds(scratch: Scratch, runs: int, postings: Array) -> tuple[int, int]:
    """Bound each posting's score from above, and return the number of bounds and the highest.

    Chunks with the same low bits share a sum, so no hash table has to be probed.
    """
    bounds, shared_sums = scratch.bounds, scratch.shared_sums
    mask, count, highest = np.uint64(len(shared_sums) - 1), np.uint64(0), np.int32(0)
    for run in range(runs):
        weight = np.int32(scratch.runs[run, 2])
        for position in range(scratch.runs[run, 0], scratch.runs[run, 1]):
            shared_sums[np.uint64(postings[position]) & mask] += weight
    for run in range(runs):
        for position in range(scratch.runs[run, 0], scratch.runs[run, 1]):
            bounds[count] = shared_sums[np.uint64(postings[position]) & mask]
            count += np.uint64(1)
    for number in range(count):
        highest = max(highest, bounds[number])
    for slot in range(len(shared_sums)):
        shared_sums[slot] = 0
    return int(count), int(highest)


@_compiled
def _floor_for(bounds: Array, count: int, highest: int, wanted: int) -> int:
    """Return a high value that at least `wanted` of `bounds[:count]` reach, or else 0."""
    low, high = 0, highest
    for _ in range(7):
        middle, reaching = np.int32((low + high) >> 1), np.int32(0)
        for number in range(np.uint64(count)):
            reaching = np.int32(reaching + np.int32(bounds[number] >= middle))
        low, high = (int(middle), high) if reaching >= wanted else (low, int(middle))
    return low


@_compiled
def _rank_between(
    ranking: Ranking,
    query: int,
    scratch: Scratch,
    runs: int,
    low: int,
    high: int,
    first: int,
    postings: Array,
    passages: Array,
) -> None:
    """Score and enter the chunks whose bounds are from `low` to below `high`."""
    _, bounds, _, picked, sums, used = scratch
    last, slots, before = ranking.chunks.shape[1] - 1, 0, np.uint64(0)
    least, width = np.int32(low), np.uint32(high - low)
    for run in range(runs):
        start, weight, count = scratch.runs[run, 0], np.int64(scratch.runs[run, 2]), np.uint64(0)
        length = scratch.runs[run, 1] - start
        for number in range(length):  # without a branch, which could not be predicted
            picked[count] = number
            count += np.uint64(np.uint32(bounds[before + number] - least) < width)
        for number in range(count):
            slots = _add(sums, used, slots, postings[start + picked[number]], weight)
        before += length
    for number in range(slots):
        entry, sums[used[number]] = sums[used[number]], 0
        chunk, score = (entry >> _SCORE_BITS) - 1, float(entry & ((1 << _SCORE_BITS) - 1))
        if _beats(ranking, query, last, first + chunk, score):
            _insert(ranking, query, first + chunk, score, np.int64(passages[chunk]))


@_compiled
def rank_postings(
    ranking: Ranking,
    spans: Array,
    postings: Array,
    passages: Array,
    first: int,
    excluded: ExcludedRanges,
    limits: Array,
    weights: Array,
    scratch: Scratch,
) -> None:
    """Give each term's weight to its first `limits` visible chunks, and use those limits up.

    The chunks with the highest bounds are scored first, and then any that could still beat them.
    """
    k = ranking.chunks.shape[1]
    for query in range(spans.shape[0]):
        runs = 0
        for column in range(spans.shape[1]):
            for offset in range(0, limits[query, column], 16):
                prefetch(postings, spans[query, column, 0] + offset)
        for column in range(spans.shape[1]):
            start, stop = spans[query, column, 0], spans[query, column, 1]
            while limits[query, column] and start < stop:
                left = limits[query, column]
                begin, start = _visible_run(postings, first, start, stop, left, excluded, query)
                scratch.runs[runs, 0], scratch.runs[runs, 1] = begin, start
                scratch.runs[runs, 2] = weights[query, column]
                limits[query, column], runs = left - (start - begin), runs + (start > begin)
        count, highest = _set_bounds(scratch, runs, postings)
        floor = _floor_for(scratch.bounds, count, highest + 1, _POSTINGS_PER_RESULT * k)
        _rank_between(ranking, query, scratch, runs, floor, highest + 1, first, postings, passages)
        worst = int(max(0.0, ranking.scores[query, k - 1]))
        if worst < floor:
            _rank_between(ranking, query, scratch, runs, worst, floor, first, postings, passages)

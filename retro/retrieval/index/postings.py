"""The inverted index on disk, and the external sort that builds it in bounded memory."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from retro.errors import require
from retro.progress import progress
from retro.retrieval.index.kernels import compiled
from retro.storage import Format
from retro.store.arrays import ABSENT, Array, appending, batches, map_array, numbers_in, release
from retro.store.build_group import BuildGroup, in_threads
from retro.store.token_store import TokenStore

ORDERS = np.array([1, 2, 4])
# A large shard holds only what its searches gain by. Bigrams are too common there, and so is a term
# with a very long list, of which a search without a filter reads only the start.
LARGE_SHARD_TOKENS = 1 << 25
LARGE_SHARD_ORDERS = np.array([1, 4])
LARGE_SHARD_POSTINGS = 1 << 16  # for one term
TERM_BITS = 40
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

LEXICAL_FORMAT = Format(
    "lexical index",
    "index.json",
    2,
    made_by="`retro.prepare`",
    oldest=2,
    upgrade="run `Database.compact` with commit 2c2df69",
)
TOKENS_PER_RUN = 1 << 22
PAIRS_PER_MERGE = 1 << 22
_CHUNK_BITS = 64 - TERM_BITS  # in a run
_TOKENS_PER_PASS = 1 << 18
_ARRAYS = ("buckets", "keys", "starts", "postings")


@compiled()
def hash_terms(tokens: Array, orders: Array) -> Array:
    """Hash the n-grams of `tokens` [rows, length] into [rows, length * orders].

    The terms that end latest come first. One that would leave the text, or that a row has
    already had, is `ABSENT`. The hash is part of the stored format.
    """
    rows, length = tokens.shape
    terms = np.full((rows, length * len(orders)), ABSENT, dtype=np.int64)
    slots = 1 << int(np.log2(terms.shape[1] + 1) + 3)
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
                slot = term & (slots - 1)
                while seen[slot] != ABSENT and seen[slot] != term:
                    slot = (slot + 1) & (slots - 1)
                if seen[slot] == ABSENT:
                    seen[slot] = term
                    terms[row, (length - 1 - end) * len(orders) + number] = term
    return terms


def require_built_for(store: TokenStore, folder: Path, chunk_size: int, tokens: list[str]) -> None:
    """Refuse the index in `folder` unless its chunk size and `tokens` are those of `store`."""
    require(
        chunk_size == store.chunk_size,
        f"{folder} was built for chunk size {chunk_size}, not {store.chunk_size}; "
        "run `retro.prepare` again",
    )
    store.require_indexed_by(folder, tokens)


class Postings:
    """An inverted index: the chunks `postings[starts[i]:starts[i + 1]]` hold term i.

    Terms are in order of their hashes. A hash's high bits choose a range of terms in `buckets`, and
    `keys` holds the low 32 bits of each.
    """

    def __init__(self, folder: Path, store: TokenStore) -> None:
        manifest = LEXICAL_FORMAT.read(folder)
        with LEXICAL_FORMAT.reading(folder):
            require_built_for(store, folder, manifest["chunk_size"], manifest["segments"])
            arrays = [map_array(folder / f"{name}.npy") for name in _ARRAYS]
            self.orders = np.array(manifest.get("orders", ORDERS))
        self.buckets, self.keys, self.starts, self.postings = arrays
        self.bucket_shift = TERM_BITS - (len(self.buckets) - 1).bit_length() + 1


def build_postings(folder: Path, store: TokenStore, group: BuildGroup) -> None:
    """Sort runs of (term, chunk) pairs, and merge those one range of hashes at a time."""
    runs = batches(store.num_chunks, TOKENS_PER_RUN // store.chunk_size)

    def merge(target: Path, files: list[Path]) -> None:
        sorted_runs = [(run.start, map_array(file)) for run, file in zip(runs, files, strict=True)]
        _Merge(store, sorted_runs).write(target, group.threads)

    pieces = [partial(_sorted_run, store, run) for run in runs]
    group.from_pieces("Indexing", folder, pieces, merge, group.threads)


def _is_large(store: TokenStore) -> bool:
    return store.num_tokens > LARGE_SHARD_TOKENS


def _orders_for(store: TokenStore) -> Array:
    return LARGE_SHARD_ORDERS if _is_large(store) else ORDERS


def _sorted_run(store: TokenStore, run: slice) -> Array:
    """Return every pair of a term and a chunk of `run` that holds it, packed and sorted."""
    size, length, orders = store.chunk_size, run.stop - run.start, _orders_for(store)
    pairs, count = np.empty(length * size * len(orders), dtype=np.uint64), 0
    for rows in batches(length, _TOKENS_PER_PASS // size):
        chunks = slice(run.start + rows.start, run.start + rows.stop)
        terms = hash_terms(store.scan(chunks, size), orders)
        packed = ((terms << _CHUNK_BITS) | numbers_in(rows)[:, None])[terms != ABSENT]
        pairs[count : count + len(packed)] = packed.view(np.uint64)
        count += len(packed)
    pairs[:count].sort()
    return pairs[:count]


class _Merge:
    """The merging of sorted runs into `Postings`, one range of hashes at a time.

    The terms of a range share their top bits. Dropping those frees enough bits to number all the
    store's chunks, where a run numbers only its own.
    """

    def __init__(self, store: TokenStore, runs: list[tuple[int, Array]]) -> None:
        self.store, self.runs = store, runs  # each with its first chunk
        pairs = sum(len(run) for _, run in runs)
        self.range_bits = max(
            (pairs // PAIRS_PER_MERGE).bit_length(), store.num_chunks.bit_length() - _CHUNK_BITS
        )
        self.bucket_bits = max(TERM_BITS - 32, self.range_bits, store.num_tokens.bit_length() - 4)
        self.offset_type = np.uint32 if pairs < 1 << 32 else np.int64

    def write(self, folder: Path, threads: int) -> None:
        folder.mkdir()
        chunk_type = np.uint32 if self.store.num_chunks < 1 << 32 else np.int64
        types = self.offset_type, np.uint32, self.offset_type, chunk_type
        with ExitStack() as stack:
            add_buckets, add_keys, add_starts, add_postings = (
                stack.enter_context(appending(folder / f"{name}.npy", dtype))
                for name, dtype in zip(_ARRAYS, types, strict=True)
            )
            terms = pairs = 0
            for some in progress("Merging", batches(1 << self.range_bits, threads), unit=" steps"):
                ranges = range(some.start, some.stop)
                for buckets, keys, starts, postings in in_threads(self._merged, ranges, threads):
                    add_buckets(buckets + terms)
                    add_keys(keys)
                    add_starts(starts + pairs)
                    add_postings(postings)
                    terms, pairs = terms + len(keys), pairs + len(postings)
            add_buckets(np.array([terms]))
            add_starts(np.array([pairs]))
        built_for = {"segments": self.store.fingerprints, "chunk_size": self.store.chunk_size}
        LEXICAL_FORMAT.write(folder, built_for | {"orders": _orders_for(self.store).tolist()})

    def _merged(self, number: int) -> tuple[Array, ...]:
        """Return the four arrays for one range of hashes, with offsets from the range's start."""
        chunk_bits, free_bits = _CHUNK_BITS + self.range_bits, 64 - self.range_bits
        lowest, highest = np.array([number << free_bits, (number + 1 << free_bits) - 1], np.uint64)
        slices = []
        for first, run in self.runs:
            in_range = run[run.searchsorted(lowest) : run.searchsorted(highest, side="right")]
            chunks = (in_range & ((1 << _CHUNK_BITS) - 1)) + first
            slices.append((in_range >> _CHUNK_BITS << chunk_bits) | chunks)
            release(run)
        pairs = np.concatenate(slices)
        del slices
        pairs.sort()
        if _is_large(self.store):
            terms, most = pairs >> chunk_bits, LARGE_SHARD_POSTINGS
            pairs = np.concatenate([pairs[:most], pairs[most:][terms[most:] != terms[:-most]]])
        postings = pairs & ((1 << chunk_bits) - 1)
        pairs >>= chunk_bits
        starts = np.flatnonzero(np.concatenate([[len(pairs) > 0], pairs[1:] != pairs[:-1]]))
        terms = pairs[starts].astype(np.int64)
        buckets = np.arange(1 << (self.bucket_bits - self.range_bits))
        edges = terms.searchsorted(buckets << (TERM_BITS - self.bucket_bits))
        return edges, terms | number << (TERM_BITS - self.range_bits), starts, postings

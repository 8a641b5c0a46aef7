"""A shard of the suffix index: a copy of some documents' tokens, and their positions in order."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from retro.retrieval.suffixes.kernels import BLOCK_SIZE
from retro.retrieval.suffixes.sorting import HIGHEST_KEY, key_at, sorted_positions
from retro.storage import Format
from retro.store.arrays import Array, appending, batches, join_arrays, map_array, release
from retro.store.build_group import BuildGroup
from retro.store.token_store import TokenStore

SUFFIX_FORMAT = Format("suffix index", "suffixes.json", 1, made_by="`retro.prepare`")
# A look-up searches every shard, and sorting a piece scans its shard's whole text.
TOKENS_PER_SHARD = 1 << 30
POSITIONS_PER_PIECE = 1 << 23
_SAMPLES_PER_PIECE = 256
_BLOCKS_PER_PASS = 1 << 14


def text_type(vocab_size: int) -> type[np.unsignedinteger]:
    """Return a type whose highest value, the separator, is no token's id."""
    return np.uint16 if vocab_size < 1 << 16 else np.uint32


@dataclass(frozen=True, eq=False)
class SuffixShard:
    """A text and the order of its positions, as `sorting.py` describes them."""

    text: Array
    order: Array
    blocks: Array  # [blocks, 2]: the lowest and the highest of each `BLOCK_SIZE` of `order`

    @classmethod
    def open(cls, folder: Path, store: TokenStore) -> Self:
        """Map what `write_suffixes` wrote for the segments of `store`."""
        manifest = SUFFIX_FORMAT.read(folder)
        with SUFFIX_FORMAT.reading(folder):
            store.require_indexed_by(folder, manifest["segments"])
            return cls(*(map_array(folder / f"{x}.npy") for x in ("text", "order", "blocks")))

    @classmethod
    def in_memory(cls, tokens: Array, offsets: Array, vocab_size: int) -> Self:
        """Index the documents that start at `offsets` in `tokens`."""
        text = _separated(tokens, offsets, vocab_size)
        text.flags.writeable = False  # as a mapped one, or Numba would compile everything twice
        order = sorted_positions(text, vocab_size.bit_length(), 0, HIGHEST_KEY)
        return cls(text, order, _block_bounds(order))

    def narrowed(self, starts: Array, stops: Array, vocab_size: int) -> Self:
        """Return a shard with only the positions of the documents from `starts` to `stops`."""
        sizes = stops - starts
        kept = np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())
        text = np.append(self.text[kept], self.text[:1])
        text.flags.writeable = False
        order = kept[sorted_positions(text, vocab_size.bit_length(), 0, HIGHEST_KEY)]
        order = order.astype(np.uint32)
        return type(self)(self.text, order, _block_bounds(order))


def write_suffixes(folder: Path, store: TokenStore, group: BuildGroup) -> None:
    """Write the `SuffixShard` of `store`'s segments. The ranks share the sorting."""
    vocab_size = store.tokenizer.vocab_size
    bits = vocab_size.bit_length()

    def write_text(path: Path) -> None:
        with appending(path, text_type(vocab_size)) as append:
            for segment in store.segments:
                append(_separated(segment.tokens, segment.offsets[:-1], vocab_size))
                release(segment.tokens)

    def write_blocks(path: Path) -> None:
        order = map_array(folder / "order.npy")
        with appending(path, np.uint32, [2]) as append:
            for entries in batches(len(order), _BLOCKS_PER_PASS * BLOCK_SIZE):
                append(_block_bounds(order[entries]))
                release(order)

    group.once(folder / "text.npy", write_text)
    text = map_array(folder / "text.npy")
    pieces = [partial(sorted_positions, text, bits, *keys) for keys in _key_ranges(text, bits)]
    join = partial(join_arrays, dtype=np.uint32)
    group.from_pieces("Sorting suffixes", folder / "order.npy", pieces, join, group.threads)
    group.once(folder / "blocks.npy", write_blocks)
    if group.is_leader:
        SUFFIX_FORMAT.write(folder, {"segments": store.fingerprints})
    group.barrier()


def _separated(tokens: Array, offsets: Array, vocab_size: int) -> Array:
    """Return `tokens` with a separator before each of `offsets`."""
    kind = text_type(vocab_size)
    return np.insert(tokens.astype(kind, copy=False), offsets, np.iinfo(kind).max)


def _key_ranges(text: Array, bits: int) -> Sequence[tuple[int, int]]:
    """Cut the keys into ranges that each have about `POSITIONS_PER_PIECE` positions."""
    num_samples = len(text) // POSITIONS_PER_PIECE * _SAMPLES_PER_PIECE
    samples = np.linspace(0, len(text) - 1, num_samples, dtype=np.int64).tolist()
    keys = sorted(key_at(text, position, bits) for position in samples)
    edges = {0, *keys[_SAMPLES_PER_PIECE::_SAMPLES_PER_PIECE], HIGHEST_KEY}
    return list(itertools.pairwise(sorted(edges)))


def _block_bounds(order: Array) -> Array:
    starts = np.arange(0, len(order), BLOCK_SIZE)
    return np.stack([np.minimum.reduceat(order, starts), np.maximum.reduceat(order, starts)], 1)

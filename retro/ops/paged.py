"""Reads and writes of a cache [blocks, block size, ...] whose blocks are lent to sequences.

A pass takes a *piece* of each of b sequences: its positions from `starts` [b] up to `lengths` [b].
Their t tokens are packed, one piece after another, with no padding. Places are worked out in NumPy,
which is several times quicker on so few numbers.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from retro.ops.masks import PADDING

Indexes = NDArray[Any]
# Pieces share a call while padding them to one shape adds at most this many scores, or a quarter.
_FREE_SCORES = 512


def on(device: torch.device, x: Indexes) -> Tensor:
    return torch.from_numpy(x).to(device)


def packed_positions(starts: Indexes, lengths: Indexes) -> tuple[Indexes, Indexes]:
    """Each packed token's sequence and its position there, both [t]."""
    counts = lengths - starts
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) + (lengths - counts.cumsum())[rows]


def cache_slots(
    block_tables: Indexes, rows: Indexes, positions: Indexes, block_size: int
) -> Indexes:
    """Where `positions` of the sequences `rows` lie in the flattened cache. The two broadcast."""
    return block_tables[rows, positions // block_size] * block_size + positions % block_size


def write_cache(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    """Store `values` [t, ...] at `slots` [t]."""
    values, size = values.detach().to(cache.dtype), cache.shape[1]
    if cache.is_contiguous():
        cache.flatten(0, 1).index_copy_(0, slots, values)
    else:
        cache[slots // size, slots % size] = values


def read_cache(cache: Tensor, slots: Tensor) -> Tensor:
    """The entries at `slots` [...], as [..., entry]."""
    if not cache.is_contiguous():
        return cache[slots // cache.shape[1], slots % cache.shape[1]]
    return cache.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape)


class PaddedGroup(NamedTuple):
    """g pieces of q tokens each and of similar length, padded to k keys."""

    tokens: Tensor  # [g, q]: where they lie among the packed tokens
    slots: Tensor  # [g, k]: where their keys lie in the cache
    mask: Tensor  # [g, q, k]


class CacheIndexes(NamedTuple):
    """What a kernel needs to read the cache in place."""

    block_tables: Tensor
    documents: Tensor
    rows: Tensor  # [t]
    positions: Tensor  # [t]


class PagedMetadata:
    """Where one pass's tokens lie in the cache. `documents` is [b, longest length]."""

    def __init__(
        self,
        block_tables: Indexes,
        starts: Indexes,
        lengths: Indexes,
        documents: Indexes,
        block_size: int,
        device: torch.device,
    ) -> None:
        rows, positions = packed_positions(starts, lengths)
        self.slot_mapping = on(
            device, cache_slots(block_tables, rows, positions, block_size)
        )  # [t]
        indexes = (block_tables, documents, rows, positions)
        self.indexes = CacheIndexes(
            *(on(device, np.ascontiguousarray(x, np.int64)) for x in indexes)
        )
        self.is_decoding = len(rows) == len(starts)
        self._layout = block_tables, starts, lengths, documents, block_size, device

    def store(self, caches: Tensor | tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> None:
        """Write the pass's `key` and `value` [t, kv heads, size] into their two `caches`.

        This comes before attending, so a piece may read a block that another fills in the pass.
        """
        for cache, new in zip(caches, (key, value), strict=True):
            write_cache(cache, self.slot_mapping, new)

    @cached_property
    def grouped(self) -> tuple[list[PaddedGroup], Tensor]:
        """Return the pieces in groups of like shape, and each token's place [t] among those."""
        block_tables, starts, lengths, documents, block_size, device = self._layout
        positions, counts = packed_positions(starts, lengths)[1], lengths - starts
        firsts = counts.cumsum() - counts
        groups, places = [], []
        for members in _alike(counts.tolist(), lengths.tolist()):
            own = np.array(sorted(members))[:, None]
            tokens = firsts[own] + np.arange(counts[members[0]])
            queries, keys = positions[tokens], np.arange(lengths[members[0]])
            asking = documents[own, queries][..., None]
            mask = (documents[own, keys][:, None] == asking) & (keys <= queries[..., None])
            mask &= asking != PADDING
            # An unwritten slot may hold NaN, which no mask would hide, so the first stands in.
            slots = cache_slots(block_tables, own, keys * (keys < lengths[own]), block_size)
            groups.append(PaddedGroup(*(on(device, x) for x in (tokens, slots, mask))))
            places.append(tokens.flatten())
        return groups, on(device, np.concatenate(places).argsort())


def _alike(counts: list[int], lengths: list[int]) -> list[list[int]]:
    """Group the pieces of equal count and similar length, the longest first in each."""
    groups: list[list[int]] = []
    useful = 0
    for sequence in np.lexsort((lengths, counts))[::-1].tolist():
        count, scores = counts[sequence], counts[sequence] * lengths[sequence]
        if groups and counts[groups[-1][0]] == count:
            padded = (len(groups[-1]) + 1) * count * lengths[groups[-1][0]]
            if padded - useful - scores <= max(_FREE_SCORES, useful // 4):
                groups[-1].append(sequence)
                useful += scores
                continue
        groups.append([sequence])
        useful = scores
    return groups

"""Attention over a cache [blocks, block size, kv heads, size] whose blocks are lent to sequences.

A pass takes a *piece* of each of b sequences: its positions from `starts` [b] up to `lengths` [b].
Their t tokens are packed, one piece after another, with no padding.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.ops.attention import attention
from retro.ops.masks import PADDING

# Pieces share a call while padding them to one shape adds at most this many scores, or a quarter.
_FREE_SCORES = 512


def cache_slots(block_tables: Tensor, rows: Tensor, positions: Tensor, block_size: int) -> Tensor:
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


def packed_positions(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence and its position there, both [t]."""
    counts = lengths - starts
    rows = torch.repeat_interleave(counts)
    return rows, torch.arange(len(rows), device=rows.device) + (lengths - counts.cumsum(0))[rows]


class _Call(NamedTuple):
    """g pieces of q tokens each, over at most k keys."""

    tokens: Tensor  # [g, q], among the packed ones
    slots: Tensor  # [g, k]
    allowed: Tensor  # [g, q, k]


class PagedAttention:
    """One pass's plan, which every layer uses. A token sees those before it in its document.

    `documents` [b, longest length] and the other arguments are on the CPU.
    """

    def __init__(
        self,
        block_tables: Tensor,
        starts: Tensor,
        lengths: Tensor,
        documents: Tensor,
        block_size: int,
        device: torch.device,
    ) -> None:
        rows, positions = packed_positions(starts, lengths)
        self.slots = cache_slots(block_tables, rows, positions, block_size).to(device)  # [t]
        counts = lengths - starts
        firsts = counts.cumsum(0) - counts

        def call(members: list[int]) -> _Call:
            own = torch.tensor(members)[:, None]
            tokens = firsts[own] + torch.arange(int(counts[members[0]]))
            queries, keys = positions[tokens], torch.arange(int(lengths[members[0]]))
            asking = documents[own, queries][..., None]
            allowed = (documents[own, keys][:, None] == asking) & (keys <= queries[..., None])
            # An unwritten slot may hold NaN, which no mask would hide, so the first stands in.
            slots = cache_slots(block_tables, own, keys * (keys < lengths[own]), block_size)
            return _Call(*(x.to(device) for x in (tokens, slots, allowed & (asking != PADDING))))

        self._calls = [call(members) for members in _alike(counts.tolist(), lengths.tolist())]
        self._order = torch.cat([x.tokens.flatten() for x in self._calls]).argsort()

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        caches: Tensor | tuple[Tensor, Tensor],
        dropout: float = 0.0,
    ) -> Tensor:
        """Store `key` and `value` [t, kv heads, size], and attend from `query` [t, heads, size].

        All are stored first, so a piece may read a block that another fills in the same pass.
        """
        keys, values = caches
        write_cache(keys, self.slots, key)
        write_cache(values, self.slots, value)
        attended = [
            attention(
                query[tokens],
                read_cache(keys, slots).to(query.dtype),
                read_cache(values, slots).to(query.dtype),
                allowed,
                dropout=dropout,
            ).flatten(0, 1)
            for tokens, slots, allowed in self._calls
        ]
        return torch.cat(attended).index_select(0, self._order)


def _alike(counts: list[int], lengths: list[int]) -> list[list[int]]:
    """Group the pieces of equal count and similar length, the longest first in each."""
    groups: list[list[int]] = []
    useful = 0
    for piece in np.lexsort((lengths, counts))[::-1].tolist():
        count, scores = counts[piece], counts[piece] * lengths[piece]
        if groups and counts[groups[-1][0]] == count:
            padded = (len(groups[-1]) + 1) * count * lengths[groups[-1][0]]
            if padded - useful - scores <= max(_FREE_SCORES, useful // 4):
                groups[-1].append(piece)
                useful += scores
                continue
        groups.append([piece])
        useful = scores
    return groups

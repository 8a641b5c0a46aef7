"""Causal attention from packed pieces, over a cache [blocks, block size, kv heads, size]."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from retro.ops.attention import attention, heads_match
from retro.ops.kernels import kernels_for, needs_gradient
from retro.ops.masks import PADDING
from retro.ops.paged import Indexes, cache_slots, on, packed_positions, read_cache, write_cache

# Pieces share a call while padding them to one shape adds at most this many scores, or a quarter.
_FREE_SCORES = 512


class PagedAttention:
    """One pass's plan, which every layer uses. A token sees those before it in its document.

    `documents` is [b, longest length].
    """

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
        self.slots = on(device, cache_slots(block_tables, rows, positions, block_size))  # [t]
        self._layout = block_tables, starts, lengths, documents, block_size, device
        self.indexes = [
            on(device, np.ascontiguousarray(x, np.int64))
            for x in (block_tables, documents, rows, positions)
        ]
        self.is_decoding = len(rows) == len(starts)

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
        kernels = kernels_for(query)
        if (
            kernels
            and (query.is_cpu or self.is_decoding)  # a GPU's takes one query at a time
            and not (dropout or needs_gradient(query))
            and heads_match(query, keys, values)
            and keys.stride(-1) == values.stride(-1) == 1
        ):
            return kernels.paged_attention(query, keys, values, *self.indexes)
        return self._gathering(query, keys, values, dropout)

    @cached_property
    def _gathering(self) -> "_Gathering":
        return _Gathering(*self._layout)


class _Gathering:
    """Copies the keys and values out of the cache, for each group of pieces of like shape."""

    def __init__(
        self,
        block_tables: Indexes,
        starts: Indexes,
        lengths: Indexes,
        documents: Indexes,
        block_size: int,
        device: torch.device,
    ) -> None:
        positions, counts = packed_positions(starts, lengths)[1], lengths - starts
        firsts = counts.cumsum() - counts
        self._groups, places = [], []
        for members in _alike(counts.tolist(), lengths.tolist()):
            own = np.array(sorted(members))[:, None]
            tokens = firsts[own] + np.arange(counts[members[0]])  # [g, q]
            queries, keys = positions[tokens], np.arange(lengths[members[0]])
            asking = documents[own, queries][..., None]
            allowed = (documents[own, keys][:, None] == asking) & (keys <= queries[..., None])
            # An unwritten slot may hold NaN, which no mask would hide, so the first stands in.
            slots = cache_slots(block_tables, own, keys * (keys < lengths[own]), block_size)
            self._groups.append(
                [on(device, x) for x in (tokens, slots, allowed & (asking != PADDING))]
            )
            places.append(tokens.flatten())
        self._order = on(device, np.concatenate(places).argsort())

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Tensor:
        attended = []
        for tokens, slots, allowed in self._groups:
            key, value = (read_cache(x, slots).to(query.dtype) for x in (keys, values))
            attended.append(attention(query[tokens], key, value, allowed, None, dropout))
        return torch.cat([x.flatten(0, 1) for x in attended]).index_select(0, self._order)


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

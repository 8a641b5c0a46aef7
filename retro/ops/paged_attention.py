"""Causal attention from packed pieces, over a cache [blocks, block size, kv heads, size]."""

import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from retro.ops.attention import attention
from retro.ops.masks import PADDING
from retro.ops.paged import Indexes, cache_slots, on, packed_positions, read_cache, write_cache

# Pieces share a call while padding them to one shape adds at most this many scores, or a quarter.
_FREE_SCORES = 512

with warnings.catch_warnings(action="ignore"):  # the first of its kind warns that it is in beta
    torch.zeros(1, 1, device="cpu").to_sparse_csr()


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
        counts = lengths - starts
        firsts = counts.cumsum() - counts
        self._calls, places = [], []
        for members in _alike(counts.tolist(), lengths.tolist()):
            own = np.array(sorted(members))[:, None]
            tokens = firsts[own] + np.arange(counts[members[0]])
            queries, keys = positions[tokens], np.arange(lengths[members[0]])
            asking = documents[own, queries][..., None]
            allowed = (documents[own, keys][:, None] == asking) & (keys <= queries[..., None])
            # An unwritten slot may hold NaN, which no mask would hide, so the first stands in.
            slots = cache_slots(block_tables, own, keys * (keys < lengths[own]), block_size)
            self._calls.append(_Call(slots, allowed & (asking != PADDING), device))
            places.append(tokens.flatten())
        self._places = [on(device, x) for x in places]
        self._order = on(device, np.concatenate(places).argsort())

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
        if len(self._calls) == 1:
            return self._calls[0](query, keys, values, dropout)
        attended = [
            call(query.index_select(0, places), keys, values, dropout)
            for call, places in zip(self._calls, self._places, strict=True)
        ]
        return torch.cat(attended).index_select(0, self._order)


class _Call:
    """g pieces of q tokens each, over the keys at `slots` [g, k] that are `allowed` [g, q, k]."""

    def __init__(self, slots: Indexes, allowed: Indexes, device: torch.device) -> None:
        self._slots, self._allowed = on(device, slots), on(device, allowed)
        self._may_stay_in_place = (
            device.type == "cpu" and allowed.shape[1] == 1 and allowed.any(-1).all()
        )
        self._pattern: Tensor | None = None

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Tensor:
        """[g * q, heads, size] -> the same"""
        is_plain = (
            query.dtype == keys.dtype == torch.float32
            and keys.is_contiguous()
            and values.is_contiguous()
        )
        if self._may_stay_in_place and is_plain and not dropout:
            return self._in_place(query, keys, values)
        keys, values = (read_cache(x, self._slots).to(query.dtype) for x in (keys, values))
        pieces = query.unflatten(0, self._allowed.shape[:2])
        return attention(pieces, keys, values, self._allowed, dropout=dropout).flatten(0, 1)

    def _in_place(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """With no copy of the cache: scores are a sampled product, and the rest a weighted bag."""
        heads, size = query.shape[1:]
        if self._pattern is None:
            self._pattern = self._sparse_mask(heads, keys)
        scores = torch.sparse.sampled_addmm(
            self._pattern, query.reshape(-1, size), keys.view(-1, size).T, alpha=size**-0.5
        )
        weights = scores.values().view(-1, self._slots.shape[1]).softmax(-1)
        rows = self._pattern.col_indices().view_as(weights)
        attended = F.embedding_bag(
            rows, values.view(-1, size), mode="sum", per_sample_weights=weights
        )
        return attended.view(query.shape)

    def _sparse_mask(self, heads: int, cache: Tensor) -> Tensor:
        """[g * heads, the cache's vectors], with 0 or -inf at each of a head's k keys."""
        slots, kv_heads = self._slots.numpy(), cache.shape[2]
        columns = slots[:, None] * kv_heads + np.arange(heads)[:, None] // (heads // kv_heads)
        offsets = np.where(self._allowed.numpy(), np.float32(0), np.float32(-np.inf)).repeat(
            heads, 1
        )
        starts = np.arange(0, columns.size + 1, slots.shape[1])
        rows, keys, entries = (torch.from_numpy(x.ravel()) for x in (starts, columns, offsets))
        shape = len(starts) - 1, cache.shape[:3].numel()
        return torch.sparse_csr_tensor(rows, keys, entries, shape, check_invariants=False)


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

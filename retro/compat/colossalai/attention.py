"""ColossalAI's cache operations.

A cache is [blocks, heads, size, block size], and `block_tables` [b, blocks per sequence]. `lengths`
[b] count each sequence's tokens, a new one included.
"""

import numpy as np
import torch
from torch import Tensor

from retro.errors import require
from retro.ops import paged
from retro.ops.attention import AttentionParams
from retro.ops.backends import backend_for
from retro.ops.paged import Indexes, on
from retro.ops.rotary import rotary_angles, rotation_by

_ROTARY_BASE = 10000.0


def copy_to_cache(
    source: Tensor, cache: Tensor, lengths: Tensor, block_tables: Tensor, type: str = "prefill"
) -> Tensor:
    """Write `source` [b, n, heads, size], padded on the right, or when decoding its one token."""
    require(type in ("prefill", "decoding"), f"type is {type!r}; it must be prefill or decoding")
    ends, tables = _checked(cache, lengths, block_tables)
    starts = ends - 1 if type == "decoding" else np.zeros_like(ends)
    places = paged.packed_positions(starts, ends)
    slots = on(cache.device, paged.cache_slots(tables, *places, cache.shape[-1]))
    paged.write_cache(_native(cache), slots, source[_real(source, starts, ends)])
    return cache


def convert_kvcache(source: Tensor, cache: Tensor, lengths: Tensor, block_tables: Tensor) -> Tensor:
    """The cached tokens and then `source` [b, 1, heads, size], as [b, longest, heads, size]."""
    ends, tables = _checked(cache, lengths, block_tables, unstored=1)
    rows, positions = paged.packed_positions(np.zeros_like(ends), ends - 1)
    slots = on(cache.device, paged.cache_slots(tables, rows, positions, cache.shape[-1]))
    whole = source.new_zeros(len(ends), int(ends.max()), *source.shape[2:])
    whole[rows, positions] = paged.read_cache(_native(cache), slots).to(source.dtype)
    whole[np.arange(len(ends)), ends - 1] = source[_real(source, ends - 1, ends)]
    return whole


class PagedAttention:
    """Rotates queries and keys as Llama does, stores keys and values, and attends causally.

    Keys and values may have fewer heads than queries. There are no gradients.
    """

    def __init__(self, num_heads: int, head_size: int) -> None:
        self.num_heads, self.head_size = num_heads, head_size

    def nopad_context_forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        lengths: Tensor,
        block_tables: Tensor,
    ) -> Tensor:
        """Packed prompts [tokens, heads, size] -> [tokens, heads * size]"""
        ends, tables = _checked(k_cache, lengths, block_tables)
        total = int(ends.sum())
        require(len(q) == total, f"q has {len(q)} tokens, and lengths add up to {total}")
        starts = np.zeros_like(ends)
        return self._packed((q, k, v), (k_cache, v_cache), starts, ends, tables)

    def pad_context_forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        lengths: Tensor,
        block_tables: Tensor,
    ) -> Tensor:
        """Prompts [b, n, heads, size] -> [b, n, heads * size], with zeros at the padding."""
        ends, tables = _checked(k_cache, lengths, block_tables)
        starts = np.zeros_like(ends)
        return self._padded((q, k, v), (k_cache, v_cache), starts, ends, tables)

    def pad_decoding_forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        lengths: Tensor,
        block_tables: Tensor,
    ) -> Tensor:
        """Each sequence's last token [b, 1, heads, size] -> [b, 1, heads * size]"""
        ends, tables = _checked(k_cache, lengths, block_tables)
        return self._padded((q, k, v), (k_cache, v_cache), ends - 1, ends, tables)

    def _padded(
        self,
        inputs: tuple[Tensor, ...],
        caches: tuple[Tensor, Tensor],
        starts: Indexes,
        lengths: Indexes,
        tables: Indexes,
    ) -> Tensor:
        real = _real(inputs[0], starts, lengths)
        packed = self._packed(tuple(x[real] for x in inputs), caches, starts, lengths, tables)
        return packed.new_zeros(*real.shape, packed.shape[1]).index_put_((real,), packed)

    @torch.no_grad()
    def _packed(
        self,
        inputs: tuple[Tensor, ...],
        caches: tuple[Tensor, Tensor],
        starts: Indexes,
        lengths: Indexes,
        tables: Indexes,
    ) -> Tensor:
        (query, key, value), (keys, values) = inputs, caches
        heads = [self.num_heads, self.head_size]
        require(list(query.shape[1:]) == heads, f"q ends in {list(query.shape[1:])}; give {heads}")
        positions = on(query.device, paged.packed_positions(starts, lengths)[1])
        angles = rotary_angles(positions[:, None], self.head_size, _ROTARY_BASE)
        rotation = rotation_by(angles.repeat(1, 1, 2))
        documents = np.zeros((len(lengths), lengths.max()), dtype=np.int64)
        metadata = paged.PagedMetadata(
            tables, starts, lengths, documents, keys.shape[-1], query.device
        )
        backend, params = backend_for(query), AttentionParams(scale=self.head_size**-0.5)
        keys, values = _native(keys), _native(values)
        metadata.store((keys, values), backend.rotate(key, rotation), value)
        query = backend.rotate(query, rotation)
        return backend.paged_attention(query, keys, values, metadata, params).flatten(1)


def _native(cache: Tensor) -> Tensor:
    """A view as [blocks, block size, heads, size]."""
    return cache.permute(0, 3, 1, 2)


def _checked(
    cache: Tensor, lengths: Tensor, block_tables: Tensor, unstored: int = 0
) -> tuple[Indexes, Indexes]:
    """A table's entries past its sequence's end may be anything, such as -1."""
    ends, tables = (torch.as_tensor(x).long().cpu().numpy() for x in (lengths, block_tables))
    require(
        tables.ndim == 2 and ends.shape == tables.shape[:1] and len(ends) and ends.min() > 0,
        "give a length of at least 1 for each row of block_tables",
    )
    needed = -((unstored - ends) // cache.shape[-1])
    used = tables[np.arange(tables.shape[1]) < needed[:, None]]
    require(
        needed.max() <= tables.shape[1] and ((used >= 0) & (used < len(cache))).all(),
        f"block_tables must give each token one of the cache's {len(cache)} blocks",
    )
    return ends, tables


def _real(padded: Tensor, starts: Indexes, lengths: Indexes) -> Tensor:
    """Which of `padded` [b, n, ...] are tokens: [b, n]."""
    counts = lengths - starts
    require(
        len(padded) == len(counts) and padded.shape[1] >= counts.max(),
        f"the input has shape {list(padded.shape)}; give {len(counts)} rows of {int(counts.max())}",
    )
    return on(padded.device, np.arange(padded.shape[1]) < counts[:, None])

"""Reads and writes of a cache [blocks, block size, ...] whose blocks are lent to sequences.

A pass takes a *piece* of each of b sequences: its positions from `starts` [b] up to `lengths` [b].
Their t tokens are packed, one piece after another, with no padding. Places are worked out in NumPy,
which is several times quicker on so few numbers.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indexes = NDArray[Any]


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

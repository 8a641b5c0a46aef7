"""Reads and writes of a cache [blocks, block size, ...] whose blocks are lent to sequences."""

import torch
from torch import Tensor


def cache_slots(block_tables: Tensor, positions: Tensor, block_size: int) -> Tensor:
    """Where `positions` [b, n] lie in the flattened cache, given `block_tables` [b, blocks]."""
    return block_tables.gather(1, positions // block_size) * block_size + positions % block_size


def visible_slots(block_tables: Tensor, visible: Tensor, block_size: int) -> Tensor:
    """The slots [b, n] of positions 0 to n - 1, with position 0's wherever `visible` is false.

    An unwritten slot may hold NaN, which no mask would hide, so it is never read.
    """
    positions = torch.arange(visible.shape[1], device=visible.device)
    return cache_slots(block_tables, positions * visible, block_size)


def write_cache(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    """Store `values` [b, n, ...] at `slots` [b, n]."""
    values = values.detach().flatten(0, 1).to(cache.dtype)
    cache.flatten(0, 1).index_copy_(0, slots.flatten(), values)


def read_cache(cache: Tensor, slots: Tensor) -> Tensor:
    """The entries at `slots` [b, n], as [b, n, ...]."""
    return cache.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape)

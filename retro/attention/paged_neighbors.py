"""The neighbours that packed pieces of sequences read.

`PackedWindows` and `NeighborSlots` are worked out in NumPy. What is made of them depends only on their shapes,
so it can be recorded.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.attention.context import Neighbors, Projections
from retro.attention.paged import InputBatch, PagedCache
from retro.config import RetroConfig
from retro.ops.chunks import MAX_MATCH, chunk_owners, recent_tokens
from retro.ops.masks import PADDING
from retro.ops.paged import Indexes, cache_slots, on, packed_positions, read_cache, write_cache

_LEAD = MAX_MATCH - 1


def chunks_read(start: int, length: int, chunk_size: int) -> range:
    """The chunks whose neighbours the positions from `start` read. Chunk -1 has none."""
    return range((start + 1) // chunk_size - 1, length // chunk_size)


def _rows_and_chunks(batch: InputBatch, size: int) -> tuple[Indexes, Indexes]:
    return packed_positions((batch.starts + 1) // size - 1, batch.lengths // size)


class PackedWindows(NamedTuple):
    """One for each of each piece's `chunks_read`, in order."""

    tokens: Tensor  # [w, lead + s]: their own, after those that a match looks back on
    documents: Tensor  # the same
    chunk: Tensor  # [w, m]: the tokens of the retrieving chunk
    two_chunks: Tensor  # [w, 2m]: the documents of that chunk and the next
    slots: Tensor  # [w, s]
    packed: Tensor  # [w, s]: where each lies among the pass's tokens
    used: Tensor | None  # the flattened slots that hold a token, unless all do

    @classmethod
    def of(cls, batch: InputBatch, size: int, device: torch.device) -> "PackedWindows":
        rows, chunks = _rows_and_chunks(batch, size)
        lengths, opening = batch.lengths[rows], (chunks + 1) * size - 1
        first = np.maximum(opening, batch.starts[rows])
        counts = np.minimum(opening + size, lengths) - first
        steps = np.arange(counts.max())

        def around(start: Indexes, count: int, *sources: Indexes) -> list[Indexes]:
            """[b, n] -> [w, count], with `PADDING` outside a sequence."""
            positions = start[:, None] + np.arange(count)
            inside = (positions >= 0) & (positions < lengths[:, None])
            places = positions * inside + rows[:, None] * batch.tokens.shape[1]
            return [np.where(inside, x.take(places), PADDING) for x in sources]

        is_used = steps < counts[:, None]
        tokens, documents, chunk, two_chunks, slots, packed = (
            on(device, x)
            for x in (
                *around(first - _LEAD, _LEAD + len(steps), batch.tokens, batch.documents),
                *around(chunks * size, size, batch.tokens),
                *around(chunks * size, 2 * size, batch.documents),
                (first - opening)[:, None] + steps,
                (counts.cumsum() - counts)[:, None] + steps * is_used,
            )
        )
        used = None if is_used.all() else on(device, np.flatnonzero(is_used))
        return cls(tokens, documents, chunk, two_chunks, slots, packed, used)


class NeighborSlots(NamedTuple):
    """Where windows' projections are kept. A lane is left with its piece's last new window."""

    own: Tensor | range  # [w]; consecutive lanes are read without a copy
    new: Tensor  # [c]: the windows to encode
    chunk_slots: Tensor  # [c, m]: of their chunks' tokens
    kept: Tensor  # those of the c that stay in a lane
    kept_batch_slots: Tensor

    @classmethod
    def of(
        cls, batch: InputBatch, size: int, is_new: Indexes, batch_slots: Indexes, cache: PagedCache
    ) -> "NeighborSlots":
        """From flags `is_new` [w] and the pieces' `batch_slots` [b]."""
        rows, chunks = _rows_and_chunks(batch, size)
        own, new, device = batch_slots[rows], np.flatnonzero(is_new), cache.device
        if not len(new):
            none, run = on(device, new), range(own[0], own[-1] + 1)
            read = run if list(run) == own.tolist() else on(device, own)
            return cls(read, none, none.view(0, size), none, none)
        owners, positions = rows[new], chunks[new, None] * size + np.arange(size)
        slots = cache_slots(batch.block_tables, owners[:, None], positions, cache.block_size)
        kept = np.flatnonzero(np.diff(owners, append=-1))
        return cls(*(on(device, x) for x in (own, new, slots, kept, batch_slots[owners[kept]])))


class PackedNeighbors(Neighbors):
    """The windows' neighbours `ids` [w, r, l] are all new. The pass has its tokens in `rows`."""

    def __init__(
        self, config: RetroConfig, windows: PackedWindows, ids: Tensor, rows: int = 1
    ) -> None:
        size = config.chunk_size
        super().__init__(
            config,
            ids,
            windows.chunk,
            chunk_owners(windows.two_chunks, size)[:, 0],
            windows.documents[:, _LEAD:],
            windows.slots,
            recent_tokens(windows.tokens, windows.documents)[:, _LEAD:],
        )
        self.new_ids, self.chunk_is_token = ids, windows.two_chunks[:, :size] != PADDING
        self._packed, self._used, self._rows = windows.packed, windows.used, rows

    def to_windows(self, x: Tensor) -> Tensor:
        if self._used is None:
            return x.reshape(*self._packed.shape, *x.shape[2:])
        return x.flatten(0, 1)[self._packed]

    def from_windows(self, x: Tensor) -> Tensor:
        used = x if self._used is None else x.flatten(0, 1).index_select(0, self._used)
        return used.reshape(self._rows, -1, *x.shape[2:])


class CachedNeighbors(PackedNeighbors):
    """Only the new windows are encoded. `slots` [t] are those of the pass's tokens."""

    is_cached = True

    def __init__(
        self,
        config: RetroConfig,
        windows: PackedWindows,
        ids: Tensor,
        batch_slots: NeighborSlots,
        cache: PagedCache,
        slots: Tensor,
    ) -> None:
        super().__init__(config, windows, ids)
        self._batch_slots, self._cache, self._slots = batch_slots, cache, slots
        self.new_ids, self.chunk_is_token = (
            ids[batch_slots.new],
            self.chunk_is_token[batch_slots.new],
        )

    def chunk_states(self, states: Tensor) -> Tensor:
        write_cache(self._cache.states, self._slots, states.flatten(0, 1))
        return read_cache(self._cache.states, self._batch_slots.chunk_slots)

    def projections(self, layer: int, project: Callable[[], Projections]) -> Projections:
        stored, (own, new, _, kept, kept_batch_slots) = (
            self._cache.neighbors[layer],
            self._batch_slots,
        )
        if isinstance(own, range):
            windows = stored[:, own.start : own.stop]
        else:
            windows = stored.index_select(1, own)
        if len(new):
            projected = torch.stack(project()).to(stored.dtype)
            windows.index_copy_(1, new, projected)
            stored.index_copy_(1, kept_batch_slots, projected.index_select(1, kept))
        return windows.unbind()

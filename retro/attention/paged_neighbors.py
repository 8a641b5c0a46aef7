"""The neighbours that packed pieces of sequences read."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from retro.attention.context import KeysAndValues, Neighbors
from retro.attention.paged import PagedCache, Pieces
from retro.config import RetroConfig
from retro.ops.chunks import MAX_MATCH, chunk_owners, recent_tokens
from retro.ops.masks import PADDING
from retro.ops.paged import Indexes, cache_slots, on, packed_positions, read_cache, write_cache


def chunks_read(start: int, length: int, chunk_size: int) -> range:
    """The chunks whose neighbours the positions from `start` read. Chunk -1 has none."""
    return range((start + 1) // chunk_size - 1, length // chunk_size)


class PackedNeighbors(Neighbors):
    """A window for each of each piece's `chunks_read`, in order. Their neighbours are all new.

    `ids` [w, r, l] are on the device. The pass has the pieces' tokens in `rows` rows.
    """

    def __init__(self, config: RetroConfig, pieces: Pieces, ids: Tensor, rows: int = 1) -> None:
        size, device = config.chunk_size, ids.device
        starts, lengths = pieces.starts, pieces.lengths
        self._pieces, chunks = packed_positions((starts + 1) // size - 1, lengths // size)
        self._chunk_starts = chunks * size
        opening = self._chunk_starts + size - 1
        first = np.maximum(opening, starts[self._pieces])
        counts = np.minimum(opening + size, lengths[self._pieces]) - first
        steps = np.arange(counts.max())

        def around(x: Indexes, start: Indexes, count: int) -> Tensor:
            """[b, n] -> [w, count], with `PADDING` outside a sequence."""
            positions = start[:, None] + np.arange(count)
            inside = (positions >= 0) & (positions < lengths[self._pieces, None])
            return on(
                device, np.where(inside, x[self._pieces[:, None], positions * inside], PADDING)
            )

        lead = MAX_MATCH - 1
        tokens, documents = (
            around(x, first - lead, lead + len(steps)) for x in (pieces.tokens, pieces.documents)
        )
        two_chunks = around(pieces.documents, self._chunk_starts, 2 * size)
        super().__init__(
            config,
            ids,
            chunk_owners(two_chunks, size)[:, 0],
            documents[:, lead:],
            on(device, (first - opening)[:, None] + steps),
            recent_tokens(tokens, documents)[:, lead:],
        )
        self.new_ids, self.new_real_context = ids, two_chunks[:, :size] != PADDING
        is_used = steps < counts[:, None]
        self._rows = rows
        self._packed = on(device, (counts.cumsum() - counts)[:, None] + steps * is_used)
        self._used = None if is_used.all() else on(device, np.flatnonzero(is_used))

    def to_windows(self, x: Tensor) -> Tensor:
        if self._used is None:
            return x.reshape(*self._packed.shape, *x.shape[2:])
        return x.flatten(0, 1)[self._packed]

    def from_windows(self, x: Tensor) -> Tensor:
        used = x if self._used is None else x.flatten(0, 1).index_select(0, self._used)
        return used.reshape(self._rows, -1, *x.shape[2:])


class CachedNeighbors(PackedNeighbors):
    """Only the windows that are `new` [w] are encoded. The others are in the pieces' `lanes` [b].

    `slots` [t] are those of the pass's tokens. A lane is left with its piece's last new window.
    """

    def __init__(
        self,
        config: RetroConfig,
        pieces: Pieces,
        ids: Tensor,
        new: Indexes,
        lanes: Indexes,
        cache: PagedCache,
        slots: Tensor,
    ) -> None:
        super().__init__(config, pieces, ids)
        self._cache, self._slots, device = cache, slots, cache.device
        owners = self._pieces[new]
        positions = self._chunk_starts[new, None] + np.arange(config.chunk_size)
        chunk_slots = cache_slots(pieces.block_tables, owners[:, None], positions, cache.block_size)
        kept = np.flatnonzero(np.diff(owners, append=-1))
        self._chunk_slots, self._new, self._kept, self._kept_lanes = (
            on(device, x) for x in (chunk_slots, np.flatnonzero(new), kept, lanes[owners[kept]])
        )
        self.new_ids, self.new_real_context = ids[self._new], self.new_real_context[self._new]
        own = lanes[self._pieces]
        # Consecutive lanes are read without a copy.
        is_run = not len(owners) and (np.diff(own) == 1).all()
        self._lanes = slice(own[0], own[-1] + 1) if is_run else on(device, own)

    def chunk_states(self, states: Tensor) -> Tensor:
        write_cache(self._cache.states, self._slots, states.flatten(0, 1))
        return read_cache(self._cache.states, self._chunk_slots)

    def keys_and_values(self, layer: int, project: Callable[[], KeysAndValues]) -> KeysAndValues:
        lanes = self._cache.neighbors[layer]
        windows = lanes[:, self._lanes]
        if len(self._new):
            projected = torch.stack(project()).to(lanes.dtype)
            windows[:, self._new] = projected
            lanes[:, self._kept_lanes] = projected[:, self._kept]
        return windows[0], windows[1]

"""The neighbours that packed pieces of sequences read."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from retro.attention.context import KeysAndValues, Neighbors
from retro.attention.paged import PagedCache, Pieces
from retro.config import RetroConfig
from retro.ops.chunks import MAX_MATCH, chunk_owners, recent_tokens
from retro.ops.masks import PADDING
from retro.ops.paged import cache_slots, packed_positions, read_cache, write_cache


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
        first = torch.maximum(opening, starts[self._pieces])
        counts = torch.minimum(opening + size, lengths[self._pieces]) - first
        steps = torch.arange(int(counts.max()))

        def around(x: Tensor, start: Tensor, count: int) -> Tensor:
            """[b, n] -> [w, count], with `PADDING` outside a sequence."""
            positions = start[:, None] + torch.arange(count)
            inside = (positions >= 0) & (positions < lengths[self._pieces, None])
            return x[self._pieces[:, None], positions * inside].masked_fill(~inside, PADDING)

        is_used = steps < counts[:, None]
        tokens, documents = (
            around(x, first - MAX_MATCH + 1, len(steps) + MAX_MATCH - 1)
            for x in (pieces.tokens, pieces.documents)
        )
        two_chunks = around(pieces.documents, self._chunk_starts, 2 * size)
        described = (
            chunk_owners(two_chunks, size)[:, 0],
            documents[:, MAX_MATCH - 1 :],
            (first - opening)[:, None] + steps,
            recent_tokens(tokens, documents)[:, MAX_MATCH - 1 :],
        )
        super().__init__(config, ids, *(x.to(device) for x in described))
        self.new_ids, self.new_real_context = ids, (two_chunks[:, :size] != PADDING).to(device)
        self._rows = rows
        self._packed = ((counts.cumsum(0) - counts)[:, None] + steps * is_used).to(device)
        self._used = is_used.flatten().nonzero()[:, 0].to(device)

    def to_windows(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)[self._packed]

    def from_windows(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._used).unflatten(0, (self._rows, -1))


class CachedNeighbors(PackedNeighbors):
    """Only the windows that are `new` [w] are encoded. The others are in the pieces' `lanes` [b].

    `slots` [t] are those of the pass's tokens. A lane is left with its piece's last new window.
    """

    def __init__(
        self,
        config: RetroConfig,
        pieces: Pieces,
        ids: Tensor,
        new: Tensor,
        lanes: Tensor,
        cache: PagedCache,
        slots: Tensor,
    ) -> None:
        super().__init__(config, pieces, ids)
        self._cache, self._slots, device = cache, slots, cache.device
        owners = self._pieces[new]
        positions = self._chunk_starts[new, None] + torch.arange(config.chunk_size)
        chunk_slots = cache_slots(pieces.block_tables, owners[:, None], positions, cache.block_size)
        is_last = F.pad(owners[1:] != owners[:-1], (0, min(1, len(owners))), value=True)
        self._chunk_slots, self._new, self._kept, self._kept_lanes = (
            x.to(device)
            for x in (chunk_slots, new.nonzero()[:, 0], is_last, lanes[owners[is_last]])
        )
        self.new_ids, self.new_real_context = ids[self._new], self.new_real_context[self._new]
        self._lanes: Tensor | slice = lanes[self._pieces].to(device)
        first = int(lanes[0])
        if not len(owners) and lanes[self._pieces].tolist() == [*range(first, first + len(ids))]:
            self._lanes = slice(first, first + len(ids))  # which is read without a copy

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

"""Contexts for generation, which keep keys and values in a paged cache that the caller owns."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from retro.attention.context import Context, KeysAndValues, Neighbors, positions_of
from retro.attention.local import LocalContext, LocalNeighbors
from retro.config import RetroConfig
from retro.ops.attention import attention
from retro.ops.chunks import MAX_MATCH, chunk_owners, recent_tokens
from retro.ops.masks import PADDING
from retro.ops.paged import cache_slots, read_cache, visible_slots, write_cache
from retro.parallel.groups import Group
from retro.parallel.sharding import Sharding


class PagedCache:
    """Self-attention's keys and values in blocks, for this tensor rank's heads, and the lanes.

    A running sequence's lane holds what retrieval needs: the decoder's states for the open chunk,
    which will condition the encoder, and the keys and values of the latest neighbours.
    """

    def __init__(
        self,
        config: RetroConfig,
        group: Group,
        blocks: int,
        block_size: int,
        lanes: int,
        like: Tensor,
    ) -> None:
        self.block_size = block_size
        head = (Sharding(group, config.kv_heads).local_size, config.head_width)
        self.keys_and_values = like.new_empty(config.num_layers, 2, blocks, block_size, *head)
        self.open_chunks = like.new_zeros(lanes, config.chunk_size, config.hidden_size)
        neighbor_tokens = config.num_neighbors * 2 * config.chunk_size
        self.neighbors = {
            layer: like.new_zeros(2, lanes, neighbor_tokens, *head)
            for layer in config.cross_attention_layers
        }

    def store(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        for cache, new in zip(self.keys_and_values[layer], (key, value), strict=True):
            write_cache(cache, slots, new)

    def store_neighbors(self, layer: int, lanes: Tensor, key: Tensor, value: Tensor) -> None:
        self.neighbors[layer][:, lanes] = torch.stack([key, value]).to(self.open_chunks.dtype)


@dataclass(frozen=True)
class CachedBatch:
    """Running sequences, padded on the right to the longest, n."""

    tokens: Tensor  # [b, n]
    documents: Tensor  # [b, n]
    lengths: Tensor  # [b]
    block_tables: Tensor  # [b, blocks]
    lanes: Tensor  # [b]


class PrefillContext(LocalContext):
    """An ordinary pass over whole prompts of one length, which also fills the cache.

    `neighbor_ids` [1, chunks, r, l] are for a lone prompt. One that is shorter than a chunk comes
    padded to a chunk.
    """

    def __init__(
        self,
        config: RetroConfig,
        cache: PagedCache,
        batch: CachedBatch,
        neighbor_ids: Tensor | None,
    ) -> None:
        neighbors = None
        if neighbor_ids is not None:
            neighbors = _PrefillNeighbors(config, cache, batch, neighbor_ids)
        super().__init__(config, batch.documents, neighbors)
        places = torch.arange(int(batch.lengths[0]), device=batch.lengths.device)
        self._cache = cache
        self._slots = cache_slots(
            batch.block_tables, places.expand(len(batch.lengths), -1), cache.block_size
        )

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: float
    ) -> Tensor:
        length = self._slots.shape[1]
        self._cache.store(layer, self._slots, key[:, :length], value[:, :length])
        return super().attend(layer, query, key, value, dropout)


class _PrefillNeighbors(LocalNeighbors):
    def __init__(
        self, config: RetroConfig, cache: PagedCache, batch: CachedBatch, ids: Tensor
    ) -> None:
        super().__init__(config, batch.tokens, batch.documents, ids)
        self._cache, self._lanes, self._prompt_length = cache, batch.lanes, int(batch.lengths[0])

    def chunk_states(self, states: Tensor) -> Tensor:
        length = self._prompt_length
        start = length - length % self._chunk_size
        open_chunks = self._cache.open_chunks
        open_chunks[self._lanes, : length - start] = states[:, start:length].to(open_chunks.dtype)
        return super().chunk_states(states)

    def keys_and_values(self, layer: int, project: Callable[[], KeysAndValues]) -> KeysAndValues:
        key, value = project()
        self._cache.store_neighbors(layer, self._lanes, key[-1:], value[-1:])
        return key, value


class DecodeContext(Context):
    """The last token of each sequence, over the cache.

    `neighbor_ids` [b, r, l] are those of each sequence's latest complete chunk, or padding.
    """

    def __init__(
        self,
        config: RetroConfig,
        cache: PagedCache,
        batch: CachedBatch,
        neighbor_ids: Tensor | None,
    ) -> None:
        places = batch.lengths[:, None] - 1
        own = batch.documents.gather(1, places)
        positions = positions_of(config, batch.documents).expand_as(batch.documents)
        super().__init__(config, positions.gather(1, places))
        if neighbor_ids is not None:
            self.neighbors = _DecodeNeighbors(config, cache, batch, neighbor_ids)
        self._cache = cache
        self._visible = (batch.documents == own) & (own != PADDING)
        self._new_slots = cache_slots(batch.block_tables, places, cache.block_size)
        self._visible_slots = visible_slots(batch.block_tables, self._visible, cache.block_size)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: float
    ) -> Tensor:
        self._cache.store(layer, self._new_slots, key, value)
        keys, values = (
            read_cache(x, self._visible_slots) for x in self._cache.keys_and_values[layer]
        )
        return attention(query, keys, values, self._visible, dropout=dropout)


def _before(end: Tensor, count: int, x: Tensor) -> Tensor:
    """The `count` entries of each row of `x` [b, n] before `end` [b], or else `PADDING`."""
    positions = end[:, None] + torch.arange(-count, 0, device=end.device)
    return x.gather(1, positions.clamp(min=0)).masked_fill(positions < 0, PADDING)


class LatestNeighbors(Neighbors):
    """One window of one position for each sequence. Its neighbours `ids` [b, r, l] are all new."""

    def __init__(self, config: RetroConfig, batch: CachedBatch, ids: Tensor) -> None:
        size = config.chunk_size
        self._slots = batch.lengths % size
        chunk_end = batch.lengths - self._slots
        # The latest complete chunk, and the open one after it as far as it goes.
        around = _before(
            chunk_end + size, 2 * size, F.pad(batch.documents, (0, size), value=PADDING)
        )
        owners = chunk_owners(around, size)[:, 0]
        tokens, documents = (
            _before(batch.lengths, MAX_MATCH, x) for x in (batch.tokens, batch.documents)
        )
        recent = recent_tokens(tokens, documents)[:, -1:]
        super().__init__(config, ids, owners, documents[:, -1:], self._slots[:, None], recent)
        self.new_ids, self.new_real_context = ids, around[:, :size] != PADDING

    def to_windows(self, x: Tensor) -> Tensor:
        return x

    def from_windows(self, x: Tensor) -> Tensor:
        return x


class _DecodeNeighbors(LatestNeighbors):
    """Only the neighbours of a chunk that this token completes are new. The rest are cached."""

    def __init__(
        self, config: RetroConfig, cache: PagedCache, batch: CachedBatch, ids: Tensor
    ) -> None:
        super().__init__(config, batch, ids)
        completes_chunk = self._slots == 0
        self.new_ids = ids[completes_chunk]
        self.new_real_context = self.new_real_context[completes_chunk]
        self._cache, self._lanes, self._new_lanes = cache, batch.lanes, batch.lanes[completes_chunk]
        self._chunk_positions = (batch.lengths - 1) % config.chunk_size

    def chunk_states(self, states: Tensor) -> Tensor:
        open_chunks = self._cache.open_chunks
        open_chunks[self._lanes, self._chunk_positions] = states[:, 0].to(open_chunks.dtype)
        return open_chunks[self._new_lanes]

    def keys_and_values(self, layer: int, project: Callable[[], KeysAndValues]) -> KeysAndValues:
        if len(self._new_lanes):
            self._cache.store_neighbors(layer, self._new_lanes, *project())
        key, value = self._cache.neighbors[layer][:, self._lanes]
        return key, value

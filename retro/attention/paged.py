"""Contexts for generation, which keep what later tokens need in a cache that the caller owns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from retro.attention.context import Context, positions_of
from retro.attention.local import LocalContext
from retro.config import RetroConfig
from retro.ops.attention import AttentionMetadata, AttentionParams
from retro.ops.backends import backend_for
from retro.ops.paged import Indexes, PagedMetadata, packed_positions
from retro.parallel.groups import Group
from retro.parallel.sharding import Sharding


class PagedCache:
    """Blocks of tokens, and a lane for each running sequence, for this tensor rank's heads.

    A block holds self-attention's keys and values, and any states that condition the encoder. So
    blocks are all that a sequence needs to go on. A lane spares it from encoding its latest
    neighbours again, by holding their `projections`: so many for each cross-attention layer.
    """

    def __init__(
        self,
        config: RetroConfig,
        group: Group,
        blocks: int,
        block_size: int,
        batch_slots: int,
        like: Tensor,
        projections: Mapping[int, int],
    ) -> None:
        self.block_size, self.device = block_size, like.device
        head = (Sharding(group, config.kv_heads).local_size, config.head_width)
        self.keys_and_values = like.new_empty(config.num_layers, 2, blocks, block_size, *head)
        has_states = batch_slots and config.retrieves
        self.states = like.new_empty(blocks if has_states else 0, block_size, config.hidden_size)
        neighbor_tokens = config.num_neighbors * 2 * config.chunk_size
        self.neighbors = {
            layer: like.new_zeros(count, batch_slots, neighbor_tokens, *head)
            for layer, count in projections.items()
        }


@dataclass(frozen=True)
class InputBatch:
    """A pass computes each of b sequences from `starts` to its end."""

    tokens: Indexes  # [b, n], padded on the right to the longest
    documents: Indexes  # [b, n]
    starts: Indexes  # [b]
    lengths: Indexes  # [b]
    block_tables: Indexes  # [b, blocks]

    def pack(self, x: Indexes) -> Indexes:
        """[b or 1, n] -> [t]: the entries at the positions that are computed."""
        rows, positions = self._places
        return x[rows % len(x), positions]

    @cached_property
    def _places(self) -> tuple[Indexes, Indexes]:
        return packed_positions(self.starts, self.lengths)

    def positions(self, config: RetroConfig) -> Indexes:
        """[t], as the model counts them."""
        return self.pack(positions_of(config, torch.from_numpy(self.documents)).numpy())

    def metadata(self, cache: PagedCache) -> PagedMetadata:
        places = self.block_tables, self.starts, self.lengths, self.documents
        return PagedMetadata(*places, cache.block_size, cache.device)


class PagedContext(Context):
    """Pieces' t tokens, in order, as a batch with the shape of their `positions`."""

    def __init__(
        self, config: RetroConfig, cache: PagedCache, metadata: PagedMetadata, positions: Tensor
    ) -> None:
        super().__init__(config, positions)
        self._cache, self._metadata = cache, metadata

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        caches = self._cache.keys_and_values[layer]
        self._metadata.store(caches, key.flatten(0, 1), value.flatten(0, 1))
        keys, values = caches
        attended = backend_for(query).paged_attention(
            query.flatten(0, 1), keys, values, self._metadata, params
        )
        return attended.reshape(query.shape)


class FillingContext(LocalContext):
    """An ordinary pass, gradients included, that also stores row i in block i of the cache."""

    def __init__(self, config: RetroConfig, metadata: AttentionMetadata, cache: PagedCache) -> None:
        super().__init__(config, metadata)
        self._cache = cache

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        for cache, new in zip(self._cache.keys_and_values[layer], (key, value), strict=True):
            cache[:, : new.shape[1]] = new.detach()
        return super().attend(layer, query, key, value, params)

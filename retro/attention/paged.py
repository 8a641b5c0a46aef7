"""Self-attention in generation, over a paged cache that the caller owns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from retro.attention.context import AttentionContext, positions_of
from retro.config import RetroConfig
from retro.ops.attention import AttentionParams
from retro.ops.backends import backend_for
from retro.ops.paged import (
    Indexes,
    PagedMetadata,
    packed_positions,
    previous_slots,
    read_cache,
    write_cache,
)
from retro.parallel.groups import Group
from retro.parallel.sharding import Sharding


class PagedCache:
    """All that generation keeps between steps, for this tensor rank's heads.

    A block holds its tokens' self-attention keys and values, and the decoder states that the
    encoder will read once their chunk is complete. Under `key_offset`, it also holds the half of
    each key that the next token takes. So a sequence can go on from its blocks alone.

    Each running sequence also has a batch slot. It holds the projections of the sequence's latest
    neighbours, so that they are encoded only once. `neighbor_shapes` gives the `cache_shape` of
    each cross-attention layer. All tensors have the device and dtype of `like`.
    """

    def __init__(
        self,
        config: RetroConfig,
        group: Group,
        like: Tensor,
        *,
        blocks: int,
        block_size: int,
        batch_slots: int,
        neighbor_shapes: Mapping[int, tuple[int, ...]],
    ) -> None:
        self.num_blocks, self.block_size, self.device = blocks, block_size, like.device
        kv_heads = Sharding(group, config.kv_heads).local_size
        self.keys_and_values = like.new_empty(
            config.num_layers, 2, blocks, block_size, kv_heads, config.head_width
        )
        offset_blocks = blocks if config.key_offset else 0
        self.key_halves = like.new_empty(
            config.num_layers, offset_blocks, block_size, kv_heads, config.head_width // 2
        )
        state_blocks = blocks if neighbor_shapes else 0
        self.states = like.new_empty(state_blocks, block_size, config.hidden_size)
        neighbor_tokens = config.num_neighbors * 2 * config.chunk_size
        self.neighbors = {
            layer: like.new_zeros(projections, batch_slots, neighbor_tokens, *shape)
            for layer, (projections, *shape) in neighbor_shapes.items()
        }

    @property
    def nbytes(self) -> int:
        tensors = self.keys_and_values, self.key_halves, self.states, *self.neighbors.values()
        return sum(x.nbytes for x in tensors)


@dataclass(frozen=True)
class InputBatch:
    """The b sequences of one step, on the host.

    The step computes each from `num_computed_tokens` up to `seq_lens`: t tokens in all.
    """

    tokens: Indexes  # [b, n]: whole sequences, padded on the right
    documents: Indexes  # [b, n]
    num_computed_tokens: Indexes  # [b]
    seq_lens: Indexes  # [b]
    block_tables: Indexes  # [b, blocks]

    def pack(self, x: Indexes) -> Indexes:
        """Return the entries [t] of `x` [b or 1, n] at the tokens that the step computes."""
        rows, columns = self._rows_and_columns
        if len(x) == 1:
            return x[0, columns]
        return x[rows, columns]

    def positions(self, config: RetroConfig) -> Indexes:
        """Return the positions [t] of those tokens, as the model numbers them."""
        return self.pack(positions_of(config, torch.from_numpy(self.documents)).numpy())

    def metadata(self, cache: PagedCache) -> PagedMetadata:
        """Work out where the step writes and reads the `cache`."""
        return PagedMetadata(
            self.block_tables,
            self.num_computed_tokens,
            self.seq_lens,
            self.documents,
            cache.block_size,
            cache.device,
        )

    @cached_property
    def _rows_and_columns(self) -> tuple[Indexes, Indexes]:
        return packed_positions(self.num_computed_tokens, self.seq_lens)


class PagedContext(AttentionContext):
    """A step's t packed tokens, which have the shape of their `positions`, such as [1, t].

    Each layer stores their keys and values in the cache, and then attends to the cache.
    """

    def __init__(
        self,
        config: RetroConfig,
        cache: PagedCache,
        metadata: PagedMetadata,
        positions: Tensor,
        is_long: Tensor | None = None,
    ) -> None:
        super().__init__(config, positions, is_long)
        self._cache, self._metadata = cache, metadata
        if config.key_offset:
            slots = previous_slots(metadata.indexes, cache.block_size)
            self._has_previous = (slots >= 0)[:, None, None]
            # An unwritten slot may hold NaN, so a token with none before it reads its own.
            self._previous_slots = slots.where(slots >= 0, metadata.slot_mapping)

    def previous(self, layer: int, x: Tensor) -> Tensor:
        halves = self._cache.key_halves[layer]
        write_cache(halves, self._metadata.slot_mapping, x.flatten(0, 1))
        found = read_cache(halves, self._previous_slots) * self._has_previous
        return found.to(x.dtype).view(x.shape)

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

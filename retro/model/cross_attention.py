"""Cross-attention: from the decoder to the neighbours, and from the neighbours to their chunk."""

import dataclasses

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from retro.attention.context import Context, Neighbors, Projections
from retro.attention.local import EncoderContext
from retro.config import RetroConfig
from retro.model.match_attention import MatchAttention
from retro.model.weights import chunked_weights, cross_attention_weights
from retro.ops.attention import attention
from retro.ops.blocks import wide_dtype
from retro.ops.chunks import MAX_MATCH
from retro.ops.rotary import Rotation, rotate
from retro.parallel.collectives import own_shard
from retro.parallel.dropout import AttentionDropout
from retro.parallel.groups import Group, Groups
from retro.parallel.layers import ColumnLinear, RowLinear
from retro.parallel.sharding import Sharding


class CrossAttention(nn.Module):
    """The projections that both directions share."""

    def __init__(
        self,
        config: RetroConfig,
        groups: Groups,
        weights: tuple[Tensor, Tensor, Tensor],
        source_groups: Groups | None = None,
    ) -> None:
        super().__init__()
        self.head_size = size = config.head_width
        query_unit = config.num_heads // config.kv_heads * size
        query, key_value, output = weights
        self.query = ColumnLinear(query, config.bias, groups, query_unit)
        self.key_value = ColumnLinear(key_value, config.bias, source_groups or groups, 2 * size)
        self.output = RowLinear(output, config.bias, groups, query_unit)
        self.dropout = AttentionDropout(config.attention_dropout, groups.tensor)

    def queries(self, x: Tensor) -> Tensor:
        return self.query(x).unflatten(-1, (-1, self.head_size))

    def _keys_and_values(self, source: Tensor) -> Projections:
        key, value = self.key_value(source).unflatten(-1, (-1, 2, self.head_size)).unbind(-2)
        return key, value


class EncoderCrossAttention(CrossAttention):
    """Neighbours read the decoder's states for the chunk that retrieved them."""

    def __init__(self, config: RetroConfig, groups: Groups, decoder_size: int) -> None:
        whole_chunks = dataclasses.replace(groups, sequence=Group())
        weights = cross_attention_weights(config, decoder_size)
        super().__init__(config, groups, weights, source_groups=whole_chunks)

    def forward(self, x: Tensor, context: EncoderContext, states: Tensor) -> Tensor:
        """`x` [c * r, l, hidden] and `states` [c, m, decoder's hidden] -> [c * r, l, hidden]"""
        query = rotate(self.queries(x), context.rotation)
        key, value = self._keys_and_values(states)
        attended = self.dropout(
            attention,
            rearrange(query, "(c r) l h e -> c (r l) h e", c=states.shape[0]),
            rotate(key, context.context_rotation),
            value,
            context.real_context,
        )
        return self.output(rearrange(attended, "c (r l) h e -> (c r) l (h e)", l=query.shape[1]))


class ChunkedCrossAttention(CrossAttention):
    """Each position reads the encoded neighbours of the latest complete chunk."""

    def __init__(self, config: RetroConfig, groups: Groups, layer: int) -> None:
        super().__init__(config, groups, chunked_weights(config))
        self.layer, self.sequence_group = layer, groups.sequence
        self.bias_everywhere = config.cross_attention_bias_everywhere
        self.shardings: dict[str, Sharding] = {}
        self.match_bias = self.key_gate = None
        if config.match_bias:
            heads = Sharding(groups.tensor, config.num_heads, config.num_heads // config.kv_heads)
            start = 3 * torch.arange(MAX_MATCH + 1).sqrt()
            self.match_bias = nn.Parameter(heads.shard(start.repeat(heads.size, 1)))
            self.shardings["match_bias"] = heads
        if config.shifted_keys:
            heads = Sharding(groups.tensor, config.kv_heads)
            self.key_gate = nn.Parameter(heads.shard(torch.full((heads.size, 1), 2.0)))
            self.shardings["key_gate"] = heads

    def forward(self, x: Tensor, context: Context, encoded: Tensor | None) -> Tensor:
        """`x` [b, n, hidden] and `encoded` [c, r, l, encoder's hidden] -> [b, n, hidden]

        Where a token's encoding is the same in any place, `encoded` may be a table [vocabulary,
        encoder's hidden]. The result is zero where a position has nothing to read.
        """
        neighbors = context.neighbors
        if neighbors is None:
            return self._unread(x).expand_as(x)

        def project() -> Projections:
            if encoded is not None and encoded.ndim == 2:
                return self._look_up(encoded, neighbors)
            return self.project(encoded, neighbors.new_real, neighbors.key_rotation)

        attended = self.attend(
            neighbors.to_windows(self.queries(x)),  # which has gathered any split positions
            neighbors.query_rotation,
            neighbors.projections(self.layer, project),
            neighbors.real,
            self._score_bias(neighbors),
        )
        output = self.output(neighbors.from_windows(attended))
        reads = own_shard(
            neighbors.from_windows(neighbors.reads[..., None]), self.sequence_group, 1
        )
        return torch.where(reads, output, self._unread(output))

    def project(self, encoded: Tensor | None, real: Tensor, rotation: Rotation) -> Projections:
        """`encoded` [c, r, l, ...] with `real` tokens [c, r, l] -> [c, r * l, kv heads, size]"""
        assert encoded is not None, "a context with new neighbours has had them encoded"
        key, value = self._keys_and_values(encoded)
        if self.key_gate is not None:
            # A key that describes the token before lets a query find "what follows my token".
            previous = F.pad((key * real[..., None, None])[:, :, :-1], (0, 0, 0, 0, 1, 0))
            key = torch.lerp(key, previous, self.key_gate.sigmoid().to(key.dtype))
        return rotate(key, rotation).flatten(1, 2), value.flatten(1, 2)

    def _look_up(self, table: Tensor, neighbors: Neighbors) -> Projections:
        """What `project` gives for each token's row of `table`, with each row projected once."""
        keys, values = self._keys_and_values(table)
        dtype, ids = keys.dtype, neighbors.new_ids * neighbors.new_real

        def rows(source: Tensor, numbers: Tensor) -> Tensor:
            wide = source.flatten(1).to(wide_dtype(source))  # as a row's gradient is a long sum
            return F.embedding(numbers, wide).unflatten(-1, source.shape[1:])

        if self.key_gate is None:
            key = rows(keys, ids)
        else:
            gate, nothing = self.key_gate.sigmoid(), len(table)
            previous = F.pad(ids.where(neighbors.new_real, nothing), (1, -1), value=nothing)
            key = rows(keys * (1 - gate), ids)
            key = key + rows(F.pad(keys * gate, (0, 0, 0, 0, 0, 1)), previous)
        key, value = rotate(key.to(dtype), neighbors.key_rotation), rows(values, ids).to(dtype)
        return key.flatten(1, 2), value.flatten(1, 2)

    def attend(
        self,
        queries: Tensor,
        rotation: Rotation,
        keys_and_values: Projections,
        allowed: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        """[w, s, heads, size] -> [w, s, heads * size], over keys `allowed` [w, k] or [w, s, k]."""
        query = rotate(queries, rotation)
        return self.dropout(attention, query, *keys_and_values, allowed, bias).flatten(2)

    def _unread(self, like: Tensor) -> Tensor:
        if self.bias_everywhere and self.output.bias is not None:
            return self.output.bias.to(like.dtype)
        return like.new_zeros(())

    def _score_bias(self, neighbors: Neighbors) -> Tensor | None:
        if self.match_bias is None or neighbors.match is None:
            return None
        windows, slots, _ = neighbors.match.shape
        # Unlike indexing, a gather has a backward pass that runs in parallel.
        table = self.match_bias[None, :, None].expand(windows, -1, slots, -1)
        return table.gather(-1, neighbors.match[:, None].expand(-1, table.shape[1], -1, -1))


def decoder_cross_attention(config: RetroConfig, groups: Groups, layer: int) -> nn.Module:
    kind = MatchAttention if config.match_attention else ChunkedCrossAttention
    return kind(config, groups, layer)

"""Cross-attention: from the decoder to the neighbours, and from the neighbours to their chunk."""

import dataclasses

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from retro.attention.context import Context, CrossStates, Neighbors, Projections
from retro.config import LayerSpec, RetroConfig
from retro.model.weights import chunked_weights, cross_attention_weights
from retro.ops.attention import AttentionParams, MatchBias
from retro.ops.backends import backend_for
from retro.ops.backends.base import look_up
from retro.ops.chunks import MAX_MATCH
from retro.ops.rotary import Rotation
from retro.ops.tensors import wide_dtype
from retro.parallel.collectives import local_shard
from retro.parallel.groups import Group, Groups
from retro.parallel.layers import AttentionDropout, ColumnLinear, RowLinear
from retro.parallel.sharding import Sharding


class CrossAttention(nn.Module):
    """The projections that both directions share."""

    projections = ("key", "value")  # of each token that is read, which a cache keeps

    def __init__(
        self,
        config: RetroConfig,
        spec: LayerSpec,
        groups: Groups,
        weights: tuple[Tensor, Tensor, Tensor],
        key_groups: Groups | None = None,
    ) -> None:
        super().__init__()
        self.head_size = size = spec.head_size
        query_unit = spec.queries_per_key * size
        query, key_value, output = weights
        self.query = ColumnLinear(query, config.bias, groups, query_unit)
        self.key_value = ColumnLinear(key_value, config.bias, key_groups or groups, 2 * size)
        self.output = RowLinear(output, config.bias, groups, query_unit)
        params = AttentionParams(spec.attention_scale, dropout=config.attention_dropout)
        self.dropout = AttentionDropout(params, groups.tensor)

    def queries(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Split projected queries `x` [..., n, heads * size] into heads, and turn them."""
        return _rotated(x.unflatten(-1, (-1, self.head_size)), rotation)

    def _keys_and_values(self, states: Tensor) -> Projections:
        key, value = self.key_value(states).unflatten(-1, (-1, 2, self.head_size)).unbind(-2)
        return key, value

    def attend(
        self,
        query: Tensor,
        keys_and_values: Projections,
        mask: Tensor,
        match_bias: MatchBias | None = None,
    ) -> Tensor:
        """Turn `query` [w, s, heads, size] into [w, s, heads * size], by `masked_attention`."""
        attention = backend_for(query).masked_attention
        return self.dropout(attention, query, *keys_and_values, mask, match_bias).flatten(2)


def _rotated(x: Tensor, rotation: Rotation) -> Tensor:
    return backend_for(x).rotate(x, rotation)


class EncoderCrossAttention(CrossAttention):
    """Neighbours read the decoder's states for the chunk that retrieved them."""

    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        whole_chunks = dataclasses.replace(groups, sequence=Group())
        weights = cross_attention_weights(config, spec, config.hidden_size)
        super().__init__(config, spec, groups, weights, key_groups=whole_chunks)

    def forward(self, x: Tensor, context: Context, chunks: CrossStates) -> Tensor:
        """Return what each token of `x` [c * r, l, hidden] reads from its chunk, in that shape."""
        query = self.queries(self.query(x), context.rotation)
        key, value = self._keys_and_values(chunks.states)
        attended = self.attend(
            rearrange(query, "(c r) l h e -> c (r l) h e", c=len(key)),
            (_rotated(key, chunks.rotation), value),
            chunks.mask,
        )
        return self.output(rearrange(attended, "c (r l) d -> (c r) l d", l=query.shape[1]))


class ChunkedCrossAttention(CrossAttention):
    """Each position reads the encoded neighbours of the latest complete chunk."""

    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__(config, spec, groups, chunked_weights(config, spec))
        self.layer, self.sequence_group = spec.index, groups.sequence
        self.bias_everywhere = config.cross_attention_bias_everywhere
        self.shardings: dict[str, Sharding] = {}
        self.match_bias = self.key_gate = None
        if config.match_bias:
            heads = Sharding(groups.tensor, spec.num_heads, spec.queries_per_key)
            start = 3 * torch.arange(MAX_MATCH + 1).sqrt()
            self.match_bias = nn.Parameter(heads.shard(start.repeat(heads.size, 1)))
            self.shardings["match_bias"] = heads
        if config.shifted_keys:
            heads = Sharding(groups.tensor, spec.kv_heads)
            self.key_gate = nn.Parameter(heads.shard(torch.full((heads.size, 1), 2.0)))
            self.shardings["key_gate"] = heads

    def forward(self, x: Tensor, context: Context, encoded: CrossStates | None) -> Tensor:
        """Return what each position of `x` [b, n, hidden] reads, or zeros if it has nothing to.

        `encoded` is None if there are no neighbours, or if a cache holds them all.
        """
        neighbors = context.neighbors
        if neighbors is None:
            return self._unread(x).expand_as(x)
        match_bias = None
        if self.match_bias is not None and neighbors.match is not None:
            match_bias = MatchBias(self.match_bias, neighbors.match)
        # The projection comes first, as it gathers any split positions.
        query = self.queries(neighbors.to_windows(self.query(x)), neighbors.query_rotation)
        keys_and_values = neighbors.projections(self.layer, lambda: self.project(encoded))
        attended = self.attend(query, keys_and_values, neighbors.is_token, match_bias)
        output = self.output(neighbors.from_windows(attended))
        reads = neighbors.from_windows(neighbors.reads[..., None])
        return torch.where(local_shard(reads, self.sequence_group, 1), output, self._unread(output))

    def attention_weights(self, x: Tensor, neighbors: Neighbors, encoded: CrossStates) -> Tensor:
        """Return the weights [w, s, heads, k] with which `forward` averages the values."""
        query = self.queries(neighbors.to_windows(self.query(x)), neighbors.query_rotation)
        key, _ = neighbors.projections(self.layer, lambda: self.project(encoded))
        key = key.repeat_interleave(query.shape[2] // key.shape[2], dim=2)
        wide = wide_dtype(query)
        with torch.autocast(x.device.type, enabled=False):
            scores = torch.einsum("wshe,wkhe->wshk", query.to(wide), key.to(wide))
        scores = scores * self.dropout.params.scale
        if self.match_bias is not None and neighbors.match is not None:
            scores = scores + MatchBias(self.match_bias, neighbors.match).expanded().transpose(1, 2)
        return scores.where(neighbors.is_token[:, None, None], torch.finfo(wide).min).softmax(-1)

    def project(self, encoded: CrossStates | None) -> Projections:
        """Return the keys and values [c, r * l, kv heads, size] of the new neighbours."""
        assert encoded is not None, "a context with new neighbours has had them encoded"
        key, value = self._keys_and_values(encoded.states)
        if encoded.rows is not None:
            key, value = self._look_up(key, value, encoded.rows, encoded.mask)
        elif self.key_gate is not None:
            # A key that describes the token before lets a query find "what follows my token".
            previous = F.pad((key * encoded.mask[..., None, None])[:, :, :-1], (0, 0, 0, 0, 1, 0))
            key = torch.lerp(key, previous, self.key_gate.sigmoid().to(key.dtype))
        return _rotated(key, encoded.rotation).flatten(1, 2), value.flatten(1, 2)

    def _look_up(self, keys: Tensor, values: Tensor, rows: Tensor, is_token: Tensor) -> Projections:
        """Take the `rows` [c, r, l] of tables of keys and values, and shift the keys if need be."""
        if self.key_gate is None:
            key = look_up(keys, rows)
        else:
            gate, nothing = self.key_gate.sigmoid(), len(keys)
            previous = F.pad(rows.where(is_token, nothing), (1, -1), value=nothing)
            key = look_up(keys * (1 - gate), rows)
            key = key + look_up(F.pad(keys * gate, (0, 0, 0, 0, 0, 1)), previous)
        return key.to(keys.dtype), look_up(values, rows).to(values.dtype)

    def _unread(self, like: Tensor) -> Tensor:
        if self.bias_everywhere and self.output.bias is not None:
            return self.output.bias.to(like.dtype)
        return like.new_zeros(())


class MatchAttention(nn.Module):
    """Each position reads what follows its own token in the latest complete chunk's neighbours.

    It learns how far to trust a match from its state, the match's length, and how much of the
    chunk that neighbour shares.
    """

    projections = ("value",)  # of each neighbour token, which a cache keeps

    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__()
        self.layer, self.sequence_group = spec.index, groups.sequence
        self.head_size = size = spec.head_size
        group = spec.queries_per_key
        _, key_value, output = chunked_weights(config, spec)
        _, value = rearrange(key_value, "(kv part e) d -> part (kv e) d", part=2, e=size)
        # A head's query is its score for each match length.
        query = torch.zeros(spec.num_heads * MAX_MATCH, spec.hidden_size)
        self.query = ColumnLinear(query, False, groups, group * MAX_MATCH)
        self.value = ColumnLinear(value, config.bias, groups, size)
        self.output = RowLinear(output, config.bias, groups, group * size)
        params = AttentionParams(scale=1.0, dropout=config.attention_dropout)
        self.dropout = AttentionDropout(params, groups.tensor)

        # At first, one matching token in an unrelated neighbour scores less than reading nothing.
        heads = Sharding(groups.tensor, spec.num_heads, group)
        by_length = 3 * torch.arange(1, MAX_MATCH + 1).sqrt()
        by_overlap = torch.arange(config.chunk_size).sqrt() / 2 - 4
        self.length_bias = nn.Parameter(heads.shard(by_length.repeat(heads.size, 1)))
        self.overlap_bias = nn.Parameter(heads.shard(by_overlap.repeat(heads.size, 1)))
        self.shardings = {"length_bias": heads, "overlap_bias": heads}

    def forward(self, x: Tensor, context: Context, encoded: CrossStates | None) -> Tensor:
        """As `ChunkedCrossAttention.forward`."""
        neighbors = context.neighbors
        if neighbors is None:
            return torch.zeros_like(x)
        output = self.output(neighbors.from_windows(self._attend(x, neighbors, encoded).flatten(2)))
        reads = neighbors.from_windows(neighbors.reads[..., None])
        return output.where(local_shard(reads, self.sequence_group, 1), 0)

    def attention_weights(self, x: Tensor, neighbors: Neighbors, encoded: CrossStates) -> Tensor:
        """Return the weights [w, s, heads, k] with which `forward` sums the values."""
        by_length, by_neighbor, match = self._scoring(x, neighbors)
        lengths = match.long()[:, :, None].expand(-1, -1, by_length.shape[2], -1)
        scores = F.pad(by_length, (1, 0), value=-torch.inf).gather(-1, lengths)
        scores = scores + rearrange(by_neighbor[:, neighbors.ranks], "w k h -> w 1 h k")
        return F.pad(scores, (0, 1)).softmax(-1)[..., :-1]  # the last entry reads nothing

    def _scoring(self, x: Tensor, neighbors: Neighbors) -> tuple[Tensor, Tensor, Tensor]:
        assert neighbors.match is not None, "match lengths are computed for this layer"
        assert neighbors.overlap is not None, "and so are overlaps"
        query, wide = neighbors.to_windows(self.query(x)), wide_dtype(x)
        return (
            query.unflatten(-1, (-1, MAX_MATCH)).to(wide) + self.length_bias,
            F.embedding(neighbors.overlap, self.overlap_bias.T.to(wide)),
            neighbors.match,
        )

    def _attend(self, x: Tensor, neighbors: Neighbors, encoded: CrossStates | None) -> Tensor:
        """Return what each window reads, [w, s, heads, size]."""
        scoring, backend = self._scoring(x, neighbors), backend_for(x)
        if encoded and encoded.rows is not None and not neighbors.is_cached:
            table = self._values(encoded.states)
            return self.dropout(backend.table_match_attention, *scoring, neighbors.tokens, table)
        (values,) = neighbors.projections(self.layer, lambda: self._project(encoded))
        return self.dropout(backend.match_attention, *scoring, values)

    def _values(self, states: Tensor) -> Tensor:
        return self.value(states).unflatten(-1, (-1, self.head_size))

    def _project(self, encoded: CrossStates | None) -> Projections:
        """Return the new neighbours' values [c, r * l, kv heads, size]."""
        assert encoded is not None, "a context with new neighbours has had them encoded"
        values = self._values(encoded.states)
        if encoded.rows is not None:
            values = look_up(values, encoded.rows).to(values.dtype)
        return (values.flatten(1, 2),)

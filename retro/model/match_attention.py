"""Chunked cross-attention that has match lengths in place of keys."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from retro.attention.context import Context, CrossStates, Neighbors, Projections
from retro.config import LayerSpec, RetroConfig
from retro.model.weights import chunked_weights
from retro.ops.attention import AttentionParams
from retro.ops.backends import backend_for
from retro.ops.backends.base import look_up
from retro.ops.chunks import MAX_MATCH
from retro.ops.tensors import wide_dtype
from retro.parallel.collectives import own_shard
from retro.parallel.dropout import AttentionDropout
from retro.parallel.groups import Groups
from retro.parallel.layers import ColumnLinear, RowLinear
from retro.parallel.sharding import Sharding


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
        return output.where(own_shard(reads, self.sequence_group, 1), 0)

    def _attend(self, x: Tensor, neighbors: Neighbors, encoded: CrossStates | None) -> Tensor:
        """Return what each window reads, [w, s, heads, size]."""
        assert neighbors.match is not None, "match lengths are computed for this layer"
        assert neighbors.overlap is not None, "and so are overlaps"
        query, wide = neighbors.to_windows(self.query(x)), wide_dtype(x)
        scoring = (
            query.unflatten(-1, (-1, MAX_MATCH)).to(wide) + self.length_bias,
            F.embedding(neighbors.overlap, self.overlap_bias.T.to(wide)),
            neighbors.match,
        )
        backend = backend_for(x)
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

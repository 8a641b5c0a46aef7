"""Chunked cross-attention that has match lengths in place of keys."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from retro.attention.context import Context, Neighbors, Projections
from retro.config import RetroConfig
from retro.model.weights import chunked_weights
from retro.ops.blocks import wide_dtype
from retro.ops.chunks import MAX_MATCH
from retro.ops.matches import match_attention, sparse_match_attention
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

    def __init__(self, config: RetroConfig, groups: Groups, layer: int) -> None:
        super().__init__()
        self.layer, self.sequence_group = layer, groups.sequence
        self.head_size = size = config.head_width
        group = config.num_heads // config.kv_heads
        _, key_value, output = chunked_weights(config)
        _, value = rearrange(key_value, "(kv part e) d -> part (kv e) d", part=2, e=size)
        # A head's query is its score for each match length.
        query = torch.zeros(config.num_heads * MAX_MATCH, config.hidden_size)
        self.query = ColumnLinear(query, False, groups, group * MAX_MATCH)
        self.value = ColumnLinear(value, config.bias, groups, size)
        self.output = RowLinear(output, config.bias, groups, group * size)
        self.dropout = AttentionDropout(config.attention_dropout, groups.tensor)

        # At first, one matching token in an unrelated neighbour scores less than reading nothing.
        heads = Sharding(groups.tensor, config.num_heads, group)
        by_length = 3 * torch.arange(1, MAX_MATCH + 1).sqrt()
        by_overlap = torch.arange(config.chunk_size).sqrt() / 2 - 4
        self.length_bias = nn.Parameter(heads.shard(by_length.repeat(heads.size, 1)))
        self.overlap_bias = nn.Parameter(heads.shard(by_overlap.repeat(heads.size, 1)))
        self.shardings = {"length_bias": heads, "overlap_bias": heads}

    def forward(self, x: Tensor, context: Context, encoded: Tensor | None) -> Tensor:
        """As `ChunkedCrossAttention.forward`."""
        neighbors = context.neighbors
        if neighbors is None:
            return torch.zeros_like(x)
        output = self.output(neighbors.from_windows(self._attend(x, neighbors, encoded)))
        reads = neighbors.from_windows(neighbors.reads[..., None])
        return output.where(own_shard(reads, self.sequence_group, 1), 0)

    def _attend(self, x: Tensor, neighbors: Neighbors, encoded: Tensor | None) -> Tensor:
        """[w, s, heads * size]"""
        assert neighbors.match is not None, "match lengths are computed for this layer"
        assert neighbors.overlap is not None, "and so are overlaps"
        query, wide = neighbors.to_windows(self.query(x)), wide_dtype(x)
        scoring = (
            query.unflatten(-1, (-1, MAX_MATCH)).to(wide) + self.length_bias,
            F.embedding(neighbors.overlap, self.overlap_bias.T.to(wide)),
            neighbors.match,
        )
        # A cache needs every value, and a compiled graph fixed shapes. A GPU would stall to count.
        may_be_sparse = x.is_cpu and not (neighbors.is_cached or torch.compiler.is_compiling())
        is_table = encoded is not None and encoded.ndim == 2
        if may_be_sparse and is_table:
            table = self.value(encoded).unflatten(-1, (-1, self.head_size))
            return self.dropout(sparse_match_attention, *scoring, neighbors.tokens, table)
        (values,) = neighbors.projections(self.layer, lambda: self._project(encoded, neighbors))
        return self.dropout(match_attention, *scoring, values)

    def _project(self, encoded: Tensor | None, neighbors: Neighbors) -> Projections:
        """The new neighbours' values [c, r * l, kv heads, size]."""
        values = self.value(encoded)
        if values.ndim == 2:
            wide = values.to(wide_dtype(values))  # as a row's gradient is a long sum
            values = F.embedding(neighbors.new_ids * neighbors.new_real, wide).to(values.dtype)
        return (values.flatten(1, 2).unflatten(-1, (-1, self.head_size)),)

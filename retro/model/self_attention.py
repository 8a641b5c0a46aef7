"""Self-attention with rotary positions and grouped-query heads."""

from functools import partial

from torch import Tensor, nn

from retro.attention.context import Context
from retro.config import LayerSpec, RetroConfig
from retro.model.weights import input_weight, output_weight
from retro.ops.attention import AttentionParams
from retro.ops.backends import backend_for
from retro.parallel.dropout import AttentionDropout
from retro.parallel.groups import Groups
from retro.parallel.layers import ColumnLinear, RowLinear


class SelfAttention(nn.Module):
    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__()
        self.layer = spec.index
        self.head_size = size = spec.head_size
        self.queries_per_key = queries = spec.queries_per_key
        input_bias, output_bias = (
            config.bias if own is None else own
            for own in (config.query_key_value_bias, config.attention_output_bias)
        )
        # A key-value head's rows are its queries, its key and its value, and they shard together.
        unit = (queries + 2) * size
        weight = input_weight(config, spec.kv_heads * unit, spec.hidden_size)
        self.query_key_value = ColumnLinear(weight, input_bias, groups, unit)
        weight = output_weight(config, spec, spec.num_heads * size)
        self.output = RowLinear(weight, output_bias, groups, queries * size)
        params = AttentionParams(spec.attention_scale, spec.window, config.attention_dropout)
        self.dropout = AttentionDropout(params, groups.tensor)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[b, n, hidden] -> [b, n, hidden]"""
        queries, size = self.queries_per_key, self.head_size
        parts = self.query_key_value(x)
        parts = parts.view(*parts.shape[:2], -1, (queries + 2) * size)
        query, key, value = parts.split_with_sizes([queries * size, size, size], 3)
        query = query.reshape(*parts.shape[:2], -1, size)
        if value.requires_grad:  # as a view, it would keep the other two for the backward pass
            value = value.contiguous()
        query, key = (backend_for(y).rotate(y, context.rotation) for y in (query, key))
        attended = self.dropout(partial(context.attend, self.layer), query, key, value)
        return self.output(attended.flatten(2))

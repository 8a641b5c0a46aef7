"""Self-attention with rotary positions and grouped-query heads."""

from functools import partial

from torch import Tensor, nn

from retro.attention.context import Context
from retro.config import RetroConfig
from retro.model.weights import input_weight, output_weight
from retro.ops.rotary import Rotation, rotate
from retro.parallel.dropout import AttentionDropout
from retro.parallel.groups import Groups
from retro.parallel.layers import ColumnLinear, RowLinear


class SelfAttention(nn.Module):
    def __init__(self, config: RetroConfig, groups: Groups, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_size = size = config.head_width
        self.queries_per_key = queries = config.num_heads // config.kv_heads
        input_bias, output_bias = (
            config.bias if own is None else own
            for own in (config.query_key_value_bias, config.attention_output_bias)
        )
        # A key-value head's rows are its queries, its key and its value, and they shard together.
        unit = (queries + 2) * size
        weight = input_weight(config, config.kv_heads * unit, config.hidden_size)
        self.query_key_value = ColumnLinear(weight, input_bias, groups, unit)
        weight = output_weight(config, config.num_heads * size)
        self.output = RowLinear(weight, output_bias, groups, queries * size)
        self.dropout = AttentionDropout(config.attention_dropout, groups.tensor)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[b, n, hidden] -> [b, n, hidden]"""
        parts = self.query_key_value(x).unflatten(
            -1, (-1, self.queries_per_key + 2, self.head_size)
        )
        query, key, value = self._rotated(parts, context.rotation)
        attend = partial(context.attend, self.layer)
        attended = self.dropout(attend, query.flatten(2, 3), key.squeeze(3), value.squeeze(3))
        return self.output(attended.flatten(2))

    def _rotated(self, parts: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Queries and keys turn in one go. `parts` is [b, n, kv heads, queries + 2, size]."""
        turning, value = parts.split_with_sizes([self.queries_per_key + 1, 1], 3)
        turned = rotate(
            turning, Rotation(rotation.cos[..., None, :], rotation.signed_sin[..., None, :])
        )
        query, key = turned.split_with_sizes([self.queries_per_key, 1], 3)
        return query, key, value

"""The parts of a plain transformer: norms, learned positions, self-attention and feed-forward."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from retro.attention.context import Context
from retro.config import LayerSpec, RetroConfig
from retro.model.weights import input_weight, output_weight
from retro.ops.attention import AttentionParams
from retro.ops.backends import backend_for
from retro.parallel.groups import Groups
from retro.parallel.layers import AttentionDropout, ColumnLinear, RowLinear, ShardedNorm

_UNGATED = {"geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu", "swiglu": "silu"}


class LayerNorm(nn.LayerNorm):
    feeds_matmuls = False

    def forward(self, x: Tensor) -> Tensor:
        backend = backend_for(x, self.training)
        return backend.norm(x, self.weight, self.bias, True, self.eps, self.feeds_matmuls)


class RMSNorm(nn.RMSNorm):
    eps: float
    feeds_matmuls = False

    def forward(self, x: Tensor) -> Tensor:
        backend = backend_for(x, self.training)
        return backend.norm(x, self.weight, None, False, self.eps, self.feeds_matmuls)


def make_norm(
    config: RetroConfig, size: int, enabled: bool = True, feeds_matmuls: bool = False
) -> nn.Module:
    if not enabled:
        return nn.Identity()
    module = (RMSNorm if config.norm == "rmsnorm" else LayerNorm)(size, config.norm_epsilon)
    module.feeds_matmuls = feeds_matmuls
    return module


def final_norm(config: RetroConfig, size: int, enabled: bool = True) -> nn.Module:
    """The norm after a stack. Post-norm blocks already end with one."""
    return make_norm(config, size, enabled and config.norm_placement != "post")


class Positions(nn.Module):
    """Adds a vector for each position, if the model has `learned_positions`."""

    def __init__(self, config: RetroConfig) -> None:
        super().__init__()
        count = config.learned_positions
        self.weight = (
            nn.Parameter(input_weight(config, count, config.hidden_size)) if count else None
        )

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """`x` [..., n, hidden] stands at `positions` [n] or [..., n]; by default 0 to n - 1."""
        if self.weight is None:
            return x
        if positions is None:
            return x + self.weight[: x.shape[-2]]
        return x + F.embedding(positions, self.weight)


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


class FeedForward(nn.Module):
    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__()
        self.activation = _UNGATED.get(config.activation, config.activation)

        def widening() -> ColumnLinear:
            weight = input_weight(config, spec.ffn_size, spec.hidden_size)
            return ColumnLinear(weight, config.bias, groups)

        self.gate = widening() if config.is_gated else None
        self.up = widening()
        self.norm: nn.Module = nn.Identity()
        if config.norm_placement == "normformer":
            channels, centred = self.up.shardings["weight"], config.norm == "layernorm"
            self.norm = ShardedNorm(channels, config.ffn_norm_groups, config.norm_epsilon, centred)
        self.output = RowLinear(output_weight(config, spec, spec.ffn_size), config.bias, groups)

    def forward(self, x: Tensor) -> Tensor:
        """[..., hidden] -> [..., hidden]"""
        gate, up = self.gate_and_up(x)
        inputs = (up,) if gate is None else (gate, up)
        inner = backend_for(up, self.training).activate(self.activation, *inputs)
        return self.output(self.norm(inner))

    def gate_and_up(self, x: Tensor) -> tuple[Tensor | None, Tensor]:
        return self.gate(x) if self.gate else None, self.up(x)

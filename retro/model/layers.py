"""The parts of a plain transformer: learned positions, self-attention and feed-forward."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retro.attention.context import AttentionContext
from retro.config import LayerSpec, RetroConfig
from retro.model.norms import query_key_norms, sharded_norm
from retro.model.weights import embedding_weight, input_weight, output_weight
from retro.ops.attention import AttentionParams
from retro.ops.backends import backend_for
from retro.parallel.groups import Groups
from retro.parallel.layers import AttentionWithDropout, ColumnLinear, RowLinear

_UNGATED = {"geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu", "swiglu": "silu"}


class Positions(nn.Module):
    """Learned position embeddings. Without `learned_positions` this is the identity."""

    def __init__(self, config: RetroConfig) -> None:
        super().__init__()
        self.weight = None
        if config.learned_positions:
            self.weight = nn.Parameter(embedding_weight(config, config.learned_positions))

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """Add the vectors of `positions` [n] or [..., n], by default 0 to n - 1, to `x`."""
        if self.weight is None:
            return x
        if positions is None:
            return x + self.weight[: x.shape[-2]]
        return x + F.embedding(positions, self.weight)


class SelfAttention(nn.Module):
    """The projections of grouped-query self-attention. The pass's context does the attending."""

    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__()
        self.spec = spec
        size, queries = spec.head_size, spec.queries_per_key
        input_bias, output_bias = config.query_key_value_bias, config.attention_output_bias
        if input_bias is None:
            input_bias = config.bias
        if output_bias is None:
            output_bias = config.bias
        # A key-value head's rows are its queries, its key and its value, and they shard together.
        unit = (queries + 2) * size
        weight = input_weight(config, spec, spec.kv_heads * unit)
        self.query_key_value = ColumnLinear(weight, input_bias, groups, unit, spec.lora_rank)
        weight = output_weight(config, spec, spec.num_heads * size)
        self.output = RowLinear(weight, output_bias, groups, queries * size, spec.lora_rank)
        self.query_key_norm = config.query_key_norm
        if self.query_key_norm != "none":
            self.query_norm, self.key_norm = query_key_norms(config, spec, groups.tensor)
        params = AttentionParams(
            spec.attention_scale, spec.window, config.attention_dropout, spec.attention_softcap
        )
        self.run_attention = AttentionWithDropout(params, groups.tensor)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        """Return what each position of `x` [b, n, hidden] reads, in that shape."""
        spec = self.spec
        size, queries = spec.head_size, spec.queries_per_key
        qkv = self.query_key_value(x)
        qkv = qkv.view(*qkv.shape[:2], -1, (queries + 2) * size)
        query, key, value = qkv.split_with_sizes([queries * size, size, size], 3)
        query = query.reshape(*qkv.shape[:2], -1, size)
        if value.requires_grad:  # as a view, it would keep the other two for the backward pass
            value = value.contiguous()
        if self.query_key_norm != "none":
            query = self._normalized(self.query_norm, query)
            key = self._normalized(self.key_norm, key)
        if spec.rotary_size:
            rotation = context.local_rotation if spec.has_local_rotary else context.rotation
            query, key = (backend_for(y).rotate(y, rotation) for y in (query, key))
        if spec.key_offset:  # so that one layer can find what followed the query's own token
            own, passed_on = key.chunk(2, dim=-1)
            key = torch.cat([own, context.previous(spec.index, passed_on)], dim=-1)
        attended = self.run_attention(partial(context.attend, spec.index), query, key, value)
        return self.output(attended.flatten(2))

    def _normalized(self, norm: nn.Module, heads: Tensor) -> Tensor:
        """Apply a query or key `norm` to `heads` [b, n, heads, size], and keep their dtype."""
        x = heads if self.query_key_norm == "head" else heads.flatten(2)
        return norm(x).view(heads.shape).to(heads.dtype)


class FeedForward(nn.Module):
    """The MLP, which may be gated. NormFormer's has a norm after the activation."""

    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__()
        self.activation = _UNGATED.get(config.activation, config.activation)

        options: dict[str, Any] = {
            "bias": config.bias,
            "groups": groups,
            "lora_rank": spec.lora_rank,
        }
        self.gate = None
        if config.is_gated:
            self.gate = ColumnLinear(input_weight(config, spec, spec.ffn_size), **options)
        self.up = ColumnLinear(input_weight(config, spec, spec.ffn_size), **options)
        self.norm: nn.Module = nn.Identity()
        if config.norm_placement == "normformer":
            self.norm = sharded_norm(config, self.up.shardings["weight"], config.ffn_norm_groups)
        weight = output_weight(config, spec, spec.ffn_size, spec.growth.ffn)
        self.output = RowLinear(weight, **options)

    def forward(self, x: Tensor) -> Tensor:
        """Transform each vector of `x` [..., hidden]."""
        inputs = self.activation_inputs(x)
        inner = backend_for(inputs[0], self.training).activate(self.activation, *inputs)
        return self.output(self.norm(inner))

    def activation_inputs(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return the input of the activation and, if it is gated, what its result multiplies."""
        if self.gate is None:
            return (self.up(x),)
        return self.gate(x), self.up(x)

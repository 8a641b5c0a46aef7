"""The transformer block, and the stack of them that both the encoder and the decoder are."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from retro.attention.context import Context
from retro.config import RetroConfig
from retro.model.cross_attention import CrossAttention
from retro.model.self_attention import SelfAttention
from retro.model.weights import input_weight, output_weight
from retro.parallel.groups import Groups
from retro.parallel.layers import ColumnLinear, RowLinear

# What cross-attention reads, or a function that makes it from the first such layer's input.
Source = Tensor | Callable[[Tensor], Tensor | None] | None

_tanh_gelu = partial(F.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], bool]] = {  # function, is gated
    "gelu": (F.gelu, False),
    "gelu_tanh": (_tanh_gelu, False),
    "geglu": (F.gelu, True),
    "geglu_tanh": (_tanh_gelu, True),
    "swiglu": (F.silu, True),
}


def make_norm(config: RetroConfig, size: int) -> nn.Module:
    return (nn.RMSNorm if config.norm == "rmsnorm" else nn.LayerNorm)(size, config.norm_epsilon)


class FeedForward(nn.Module):
    def __init__(self, config: RetroConfig, groups: Groups) -> None:
        super().__init__()
        self.activation, is_gated = _ACTIVATIONS[config.activation]

        def widening() -> ColumnLinear:
            weight = input_weight(config, config.ffn_width, config.hidden_size)
            return ColumnLinear(weight, config.bias, groups.tensor)

        self.gate = widening() if is_gated else None
        self.up = widening()
        self.output = RowLinear(output_weight(config, config.ffn_width), config.bias, groups.tensor)

    def forward(self, x: Tensor) -> Tensor:
        """[..., hidden] -> [..., hidden]"""
        if self.gate is None:
            return self.output(self.activation(self.up(x)))
        return self.output(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Self-attention, cross-attention if it has any, and feed-forward, each after a norm."""

    def __init__(
        self, config: RetroConfig, groups: Groups, layer: int, cross: CrossAttention | None
    ) -> None:
        super().__init__()
        self.attention_norm = make_norm(config, config.hidden_size)
        self.attention = SelfAttention(config, groups, layer)
        self.cross_norm = make_norm(config, config.hidden_size) if cross else None
        self.cross_attention = cross
        self.feed_forward_norm = make_norm(config, config.hidden_size)
        self.feed_forward = FeedForward(config, groups)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, context: Context, source: Source) -> tuple[Tensor, Source]:
        """[b, n, hidden] -> the same, and the source for later blocks."""
        x = x + self.dropout(self.attention(self.attention_norm(x), context))
        if self.cross_norm and self.cross_attention:
            normed = self.cross_norm(x)
            if callable(source):
                source = source(normed)
            x = x + self.dropout(self.cross_attention(normed, context, source))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x))), source


class Stack(nn.ModuleList):
    """Blocks in order. `make_cross` builds the cross-attention of the layer with a given number."""

    def __init__(
        self, config: RetroConfig, groups: Groups, make_cross: Callable[[int], CrossAttention]
    ) -> None:
        crossing = config.cross_attention_layers
        super().__init__(
            Block(config, groups, layer, make_cross(layer) if layer in crossing else None)
            for layer in range(config.num_layers)
        )
        self.recomputes = config.activation_checkpointing

    def forward(self, x: Tensor, context: Context, source: Source) -> Tensor:
        """[b, n, hidden] -> [b, n, hidden]"""
        for block in self:
            if self.recomputes and self.training:
                x, source = checkpoint(block, x, context, source, use_reentrant=False)
            else:
                x, source = block(x, context, source)
        return x

"""The transformer block, and the stack of them that both the encoder and the decoder are."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from retro.attention.context import Context
from retro.config import RetroConfig
from retro.model.feed_forward import FeedForward
from retro.model.norm import make_norm
from retro.model.self_attention import SelfAttention
from retro.ops.blocks import wide_dtype
from retro.parallel.groups import Groups

T = TypeVar("T")
# What cross-attention reads, or a function that makes it from the first such layer's input.
Source = Tensor | Callable[[Tensor], Tensor | None] | None
_GATE_GAIN = 32  # so that a gate opens in tens of steps, at the rate that suits the matrices


def _gated(update: Tensor, gate: Tensor, stream: Tensor) -> Tensor:
    """In units of the residual `stream`, whose size in a pretrained model may be anything."""
    length = torch.linalg.vector_norm(
        stream.detach(), dim=-1, keepdim=True, dtype=wide_dtype(stream)
    )
    return (update * gate * (length * _GATE_GAIN / len(gate) ** 0.5)).to(stream.dtype)


class Block(nn.Module):
    """Self-attention, cross-attention if it has any, and feed-forward, each with a norm.

    That norm comes before its sublayer, or under post-norm after the residual sum. NormFormer also
    normalises what each attention puts out. Under a parallel residual, the feed-forward reads the
    block's input, as self-attention does, and cross-attention comes last.
    """

    def __init__(
        self, config: RetroConfig, groups: Groups, layer: int, cross: nn.Module | None
    ) -> None:
        super().__init__()
        size, is_normformer = config.hidden_size, config.norm_placement == "normformer"
        self.is_post_norm = config.norm_placement == "post"
        self.is_parallel = config.parallel_residual
        sublayer_norm = partial(make_norm, config, size, feeds_products=not self.is_post_norm)
        self.attention_norm = sublayer_norm()
        self.attention = SelfAttention(config, groups, layer)
        self.attention_output_norm = make_norm(config, size, is_normformer)
        self.cross_norm = sublayer_norm(cross)
        self.cross_attention = cross
        self.cross_output_norm = make_norm(config, size, is_normformer and cross)
        is_gated = cross and config.cross_attention_gate
        self.cross_gate = nn.Parameter(torch.zeros(size)) if is_gated else None
        self.feed_forward_norm = sublayer_norm()
        self.feed_forward = FeedForward(config, groups)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, context: Context, source: Source) -> tuple[Tensor, Source]:
        """[b, n, hidden] -> the same, and the source for later blocks."""
        x, y = self.begin(x, context)
        if self.cross_attention and callable(source):
            source = source(y)
        return self.finish(x, y, context, source), source

    def begin(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Self-attention. Returns the residual stream, and the next sublayer's input."""
        attended = self.attention(self._input(self.attention_norm, x), context)
        if self.is_parallel:
            fed = self.feed_forward(self.feed_forward_norm(x))
            x = self.dropout(fed) + self.dropout(attended) + x
            return x, self.cross_norm(x)
        x = self._join(self.attention_norm, x, self.attention_output_norm(attended))
        return x, self._input(
            self.cross_norm if self.cross_attention else self.feed_forward_norm, x
        )

    def finish(self, x: Tensor, y: Tensor, context: Context, source: Source) -> Tensor:
        """Cross-attention and feed-forward, from what `begin` returns."""
        if self.cross_attention:
            read = self.cross_output_norm(self.cross_attention(y, context, source))
            if self.cross_gate is not None:
                read = _gated(read, self.cross_gate, x)
            x = self._join(self.cross_norm, x, read)
        if self.is_parallel:
            return x
        if self.cross_attention:
            y = self._input(self.feed_forward_norm, x)
        return self._join(self.feed_forward_norm, x, self.feed_forward(y))

    def _input(self, norm: nn.Module, x: Tensor) -> Tensor:
        return x if self.is_post_norm else norm(x)

    def _join(self, norm: nn.Module, x: Tensor, update: Tensor) -> Tensor:
        x = x + (self.dropout(update) if self.training else update)
        return norm(x) if self.is_post_norm else x


class Stack(nn.ModuleList):
    """Blocks in order. `make_cross` builds the cross-attention of the layer with a given number.

    A pipeline stage keeps only the layers `held`, under their numbers in the whole stack.
    """

    def __init__(
        self,
        config: RetroConfig,
        groups: Groups,
        make_cross: Callable[[int], nn.Module],
        held: range | None = None,
    ) -> None:
        super().__init__()
        for layer in range(config.num_layers):
            # Other stages' blocks are drawn and dropped, so that a seed gives one model.
            cross = make_cross(layer) if layer in config.cross_attention_layers else None
            block = Block(config, groups, layer, cross)
            if held is None or layer in held:
                self.add_module(str(layer), block)
        self.recomputes = config.activation_checkpointing

    def forward(self, x: Tensor, context: Context, source: Source) -> Tensor:
        """[b, n, hidden] -> [b, n, hidden]"""
        return self.carry(x, context, source)[0]

    def carry(
        self, x: Tensor, context: Context, source: Source, part: slice = slice(None)
    ) -> tuple[Tensor, Source]:
        """As `forward`, through a `part` of the blocks. Also returns the source for later ones."""
        for block in list(self)[part]:
            x, source = self.run(block, x, context, source)
        return x, source

    def run(self, part: Callable[..., T], *inputs: Any) -> T:
        """Call a block or a part of one, under activation checkpointing if that is on."""
        if self.recomputes and self.training:
            return checkpoint(part, *inputs, use_reentrant=False)
        return part(*inputs)

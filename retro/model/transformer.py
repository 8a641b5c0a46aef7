"""The transformer layer, and the stack of them that makes the encoder and the decoder."""

from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from retro.attention.context import Context, CrossStates
from retro.config import LayerSpec, RetroConfig
from retro.model.compiler import Compiler
from retro.model.cross_attention import ChunkedCrossAttention, EncoderCrossAttention, MatchAttention
from retro.model.layers import FeedForward, SelfAttention, make_norm
from retro.ops.tensors import wide_dtype
from retro.parallel.groups import Groups

_CROSS_ATTENTIONS = {
    "chunked": ChunkedCrossAttention,
    "match": MatchAttention,
    "encoder": EncoderCrossAttention,
}
_GATE_GAIN = 32  # so that a gate opens in tens of steps, at the rate that suits the matrices

T = TypeVar("T")


def _gated(update: Tensor, gate: Tensor, stream: Tensor) -> Tensor:
    """In units of the residual `stream`, whose size in a pretrained model may be anything."""
    length = torch.linalg.vector_norm(
        stream.detach(), dim=-1, keepdim=True, dtype=wide_dtype(stream)
    )
    return (update * gate * (length * _GATE_GAIN / len(gate) ** 0.5)).to(stream.dtype)


class TransformerLayer(nn.Module):
    """Self-attention, cross-attention if it has any, and feed-forward, each with a norm.

    That norm comes before its sublayer, or under post-norm after the residual sum. NormFormer also
    normalises what each attention puts out. Under a parallel residual, the feed-forward reads the
    block's input, as self-attention does, and cross-attention comes last.
    """

    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__()
        self.spec = spec
        cross: Any = None
        if spec.cross_attention:
            cross = _CROSS_ATTENTIONS[spec.cross_attention](config, spec, groups)
        size, is_normformer = spec.hidden_size, config.norm_placement == "normformer"
        self.is_post_norm = config.norm_placement == "post"
        self.is_parallel = spec.parallel_residual
        sublayer_norm = partial(make_norm, config, size, feeds_matmuls=not self.is_post_norm)
        self.attention_norm = sublayer_norm()
        self.attention = SelfAttention(config, spec, groups)
        self.attention_output_norm = make_norm(config, size, is_normformer)
        self.cross_norm = sublayer_norm(cross)
        self.cross_attention = cross
        self.cross_output_norm = make_norm(config, size, is_normformer and cross)
        self.cross_gate = nn.Parameter(torch.zeros(size)) if spec.cross_attention_gate else None
        self.feed_forward_norm = sublayer_norm()
        self.feed_forward = FeedForward(config, spec, groups)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, context: Context, cross_states: CrossStates | None) -> Tensor:
        """Run `x` [b, n, hidden] through the block, whose cross-attention reads `cross_states`."""
        return self.run_after_self_attention(
            *self.run_self_attention(x, context), context, cross_states
        )

    def run_self_attention(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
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

    def run_after_self_attention(
        self, x: Tensor, y: Tensor, context: Context, cross_states: CrossStates | None
    ) -> Tensor:
        """Cross-attention and feed-forward, from what `run_self_attention` returns."""
        if self.cross_attention:
            read = self.cross_output_norm(self.cross_attention(y, context, cross_states))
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


class TransformerStack(nn.ModuleList):
    """Blocks in order. A pipeline stage keeps only those `held`, under their own numbers."""

    def __init__(
        self,
        config: RetroConfig,
        specs: Iterable[LayerSpec],
        groups: Groups,
        held: Container[int] | None = None,
    ) -> None:
        super().__init__()
        for spec in specs:
            # Other stages' blocks are drawn and dropped, so that a seed gives one model.
            layer = TransformerLayer(config, spec, groups)
            if held is None or spec.index in held:
                self.add_module(str(spec.index), layer)
        self.recomputes = config.activation_checkpointing
        self.compiler: Compiler | None = None

    def __iter__(self) -> Iterator[TransformerLayer]:
        return cast(Iterator[TransformerLayer], super().__iter__())

    def forward(self, x: Tensor, context: Context, cross_states: CrossStates | None) -> Tensor:
        """Run `x` [b, n, hidden] through every block."""
        for layer in self:
            x = self.run(_call, layer, x, context, cross_states)
        return x

    def run_to_encoder(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Run as far as the first cross-attention. Returns the residual stream and its input."""
        *below, crossing = list(self)[: self._first_crossing() + 1]
        for layer in below:
            x = self.run(_call, layer, x, context, None)
        return self.run(TransformerLayer.run_self_attention, crossing, x, context)

    def run_from_encoder(
        self,
        x: Tensor,
        y: Tensor,
        context: Context,
        encoded: CrossStates | None,
        cross_inputs: dict[int, Tensor] | None = None,
    ) -> Tensor:
        """Go on from what `run_to_encoder` has returned, to the end.

        `cross_inputs`, if given, is filled with the input of each layer's cross-attention.
        """
        crossing, *above = list(self)[self._first_crossing() :]
        if cross_inputs is not None:
            cross_inputs[crossing.spec.index] = y
        x = self.run(TransformerLayer.run_after_self_attention, crossing, x, y, context, encoded)
        for layer in above:
            if cross_inputs is None or layer.cross_attention is None:
                x = self.run(_call, layer, x, context, encoded)
            else:
                x, y = self.run(TransformerLayer.run_self_attention, layer, x, context)
                cross_inputs[layer.spec.index] = y
                x = self.run(
                    TransformerLayer.run_after_self_attention, layer, x, y, context, encoded
                )
        return x

    def _first_crossing(self) -> int:
        return [layer.cross_attention is not None for layer in self].index(True)

    def run(self, part: Callable[..., T], layer: nn.Module, *inputs: Any) -> T:
        """Call `part` of a `layer`. In training, it may be compiled, or recomputed later."""
        if not self.training:
            return part(layer, *inputs)
        if self.compiler is None or torch.compiler.is_compiling():
            return _run(part, self.recomputes, layer, *inputs)
        return self.compiler.run(_run, part, self.recomputes, layer, *inputs)


def _call(layer: nn.Module, *inputs: Any) -> Tensor:
    return layer(*inputs)


def _run(part: Callable[..., T], recomputes: bool, *inputs: Any) -> T:
    return checkpoint(part, *inputs, use_reentrant=False) if recomputes else part(*inputs)

"""The transformer layer, and the stack of them that makes the encoder and the decoder."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from retro.attention.context import AttentionContext, CrossStates
from retro.config import LayerSpec, RetroConfig
from retro.model.compiler import Compiler
from retro.model.cross_attention import CrossAttention, EncoderCrossAttention, cross_attention_class
from retro.model.layers import FeedForward, SelfAttention
from retro.model.norms import make_norm
from retro.ops.tensors import wide_dtype
from retro.parallel.groups import Groups

_GATE_GAIN = 32  # so that a gate opens in tens of steps, at the rate that suits the matrices

T = TypeVar("T")


class TransformerLayer(nn.Module):
    """Self-attention, cross-attention if it has any, and feed-forward, each with a norm.

    That norm comes before its sublayer, or under post-norm after the residual sum. NormFormer also
    normalises what each attention puts out. The placement "sandwich" does that for self-attention
    and the feed-forward, and under "output" those two have no other norm. Under a parallel
    residual, the feed-forward reads the layer's input, as self-attention does, and cross-attention
    comes last.

    The layer has two halves, so that the encoder can run between them.
    """

    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__()
        self.spec = spec
        self.is_post_norm = config.norm_placement == "post"
        self.is_parallel = spec.parallel_residual
        # Drawn first and registered later: seeds fix the one order, and optimizer states the other.
        cross_attention = _make_cross_attention(config, spec, groups)
        crosses = cross_attention is not None
        size, is_normformer = spec.hidden_size, config.norm_placement == "normformer"
        sublayer_norm = partial(make_norm, config, size, feeds_matmuls=not self.is_post_norm)
        has_input_norms = config.norm_placement != "output"
        has_output_norms = config.norm_placement in ("sandwich", "output")

        self.attention_norm = sublayer_norm(enabled=has_input_norms)
        self.attention = SelfAttention(config, spec, groups)
        self.attention_output_norm = make_norm(config, size, is_normformer or has_output_norms)
        self.cross_norm = sublayer_norm(enabled=crosses)
        self.cross_attention = cross_attention
        self.cross_output_norm = make_norm(config, size, enabled=is_normformer and crosses)
        self.cross_gate = nn.Parameter(torch.zeros(size)) if spec.cross_attention_gate else None
        self.feed_forward_norm = sublayer_norm(enabled=has_input_norms)
        self.feed_forward = FeedForward(config, spec, groups)
        self.feed_forward_output_norm = make_norm(config, size, enabled=has_output_norms)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, context: AttentionContext, cross_states: CrossStates | None
    ) -> Tensor:
        """Run `x` [b, n, hidden] through the layer, whose cross-attention reads `cross_states`."""
        x, y = self.run_self_attention(x, context)
        return self.run_after_self_attention(x, y, context, cross_states)

    def run_self_attention(self, x: Tensor, context: AttentionContext) -> tuple[Tensor, Tensor]:
        """Run the first half. Returns the residual stream x, and the next sublayer's input y."""
        attended = self.attention(self._pre_norm(self.attention_norm, x), context)
        if self.is_parallel:
            fed = self.feed_forward(self.feed_forward_norm(x))
            x = self.dropout(fed) + self.dropout(attended) + x
            return x, self.cross_norm(x)
        x = self._add_residual(self.attention_norm, x, self.attention_output_norm(attended))
        if self.cross_attention is None:
            return x, self._pre_norm(self.feed_forward_norm, x)
        return x, self._pre_norm(self.cross_norm, x)

    def run_after_self_attention(
        self, x: Tensor, y: Tensor, context: AttentionContext, cross_states: CrossStates | None
    ) -> Tensor:
        """Run the second half, cross-attention and feed-forward, on what the first returned."""
        if self.cross_attention is not None:
            read = self.cross_output_norm(self.cross_attention(y, context, cross_states))
            if self.cross_gate is not None:
                read = _gated(read, self.cross_gate, x)
            x = self._add_residual(self.cross_norm, x, read)
        if self.is_parallel:
            return x
        if self.cross_attention is not None:
            y = self._pre_norm(self.feed_forward_norm, x)
        fed = self.feed_forward_output_norm(self.feed_forward(y))
        return self._add_residual(self.feed_forward_norm, x, fed)

    def with_weights(self, function: Callable[..., T], *inputs: Any) -> T:
        """Return `function(*inputs)`. FSDP gathers this layer's weights around the call."""
        return function(*inputs)

    def _pre_norm(self, norm: nn.Module, x: Tensor) -> Tensor:
        return x if self.is_post_norm else norm(x)

    def _add_residual(self, norm: nn.Module, x: Tensor, update: Tensor) -> Tensor:
        if self.training:
            update = self.dropout(update)
        if self.is_post_norm:
            return norm(x + update)
        return x + update


def _make_cross_attention(
    config: RetroConfig, spec: LayerSpec, groups: Groups
) -> CrossAttention | EncoderCrossAttention | None:
    if spec.cross_attention is None:
        return None
    if spec.cross_attention == "encoder":
        return EncoderCrossAttention(config, spec, groups)
    return cross_attention_class(config)(config, spec, groups)


def _gated(update: Tensor, gate: Tensor, stream: Tensor) -> Tensor:
    """Scale `update` by `gate`, and by the size of the residual `stream`.

    In a pretrained model that size may be anything, and the gate should not have to learn it.
    """
    length = torch.linalg.vector_norm(
        stream.detach(), dim=-1, keepdim=True, dtype=wide_dtype(stream)
    )
    return (update * gate * (length * _GATE_GAIN / len(gate) ** 0.5)).to(stream.dtype)


class TransformerStack(nn.ModuleList):
    """Layers in order, under their own numbers. A pipeline rank has only some of them.

    If it has several stages, a pass is told the `numbers` of the layers to run.
    """

    def __init__(self, config: RetroConfig, specs: Iterable[LayerSpec], groups: Groups) -> None:
        super().__init__()
        for spec in specs:
            self.add_module(str(spec.index), TransformerLayer(config, spec, groups))
        self.recomputes = config.activation_checkpointing
        self.compiler: Compiler | None = None
        self.is_sharded = False  # by FSDP

    def __iter__(self) -> Iterator[TransformerLayer]:
        return cast(Iterator[TransformerLayer], super().__iter__())

    def forward(
        self,
        x: Tensor,
        context: AttentionContext,
        cross_states: CrossStates | None,
        numbers: range | None = None,
    ) -> Tensor:
        """Run `x` [b, n, hidden] through every layer."""
        for layer in self._selected(numbers):
            x = self.run(_call, layer, x, context, cross_states)
        return x

    def run_to_encoder(
        self, x: Tensor, context: AttentionContext, numbers: range | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run up to the first cross-attention. Returns the residual stream, and its input."""
        layers = self._selected(numbers)
        *below, first = layers[: _first_cross_layer(layers) + 1]
        for layer in below:
            x = self.run(_call, layer, x, context, None)
        return self.run(TransformerLayer.run_self_attention, first, x, context)

    def run_from_encoder(
        self,
        x: Tensor,
        cross_input: Tensor,
        context: AttentionContext,
        encoded: CrossStates | None,
        cross_inputs: dict[int, Tensor] | None = None,
        numbers: range | None = None,
    ) -> Tensor:
        """Run the remaining layers on what `run_to_encoder` returned.

        `cross_inputs`, if given, is filled with each cross-attention's input, by its layer.
        """
        layers = self._selected(numbers)
        first, *above = layers[_first_cross_layer(layers) :]
        if cross_inputs is not None:
            cross_inputs[first.spec.index] = cross_input
        x = self.run(
            TransformerLayer.run_after_self_attention, first, x, cross_input, context, encoded
        )
        for layer in above:
            if cross_inputs is None or layer.cross_attention is None:
                x = self.run(_call, layer, x, context, encoded)
            else:
                x, cross_input = self.run(TransformerLayer.run_self_attention, layer, x, context)
                cross_inputs[layer.spec.index] = cross_input
                x = self.run(
                    TransformerLayer.run_after_self_attention,
                    layer,
                    x,
                    cross_input,
                    context,
                    encoded,
                )
        return x

    def run(self, method: Callable[..., T], layer: Any, *inputs: Any) -> T:
        """Return `method(layer, *inputs)`. In training, it may be compiled or checkpointed."""
        if not self.is_sharded:
            return self._run_whole(method, layer, *inputs)
        if method is _call:  # whose hooks are FSDP's too, and cannot be compiled
            method = type(layer).forward
        return cast(T, layer.with_weights(self._run_whole, method, layer, *inputs))

    def _run_whole(self, method: Callable[..., T], layer: nn.Module, *inputs: Any) -> T:
        if not self.training:
            return method(layer, *inputs)
        if self.compiler is None or torch.compiler.is_compiling():
            return _run(method, self.recomputes, layer, *inputs)
        return self.compiler.run(_run, method, self.recomputes, layer, *inputs)

    def _selected(self, numbers: range | None) -> list[TransformerLayer]:
        return [layer for layer in self if numbers is None or layer.spec.index in numbers]


def _first_cross_layer(layers: list[TransformerLayer]) -> int:
    return [layer.cross_attention is not None for layer in layers].index(True)


def _call(layer: nn.Module, *inputs: Any) -> Tensor:
    """Run a whole layer, with its hooks."""
    return layer(*inputs)


def _run(method: Callable[..., T], recomputes: bool, *inputs: Any) -> T:
    if recomputes:
        return checkpoint(method, *inputs, use_reentrant=False)
    return method(*inputs)

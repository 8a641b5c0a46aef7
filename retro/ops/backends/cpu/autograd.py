"""Autograd functions for the C++ kernels that have no Triton counterpart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.library import custom_op
from torch.utils.weak import WeakTensorKeyDictionary

from retro.ops.attention import AttentionParams, empty_attention
from retro.ops.backends.cpu import kernels

_RECOMPUTES = WeakTensorKeyDictionary()  # an attribute would be pickled by `torch.save`


class Recompute(NamedTuple):
    """A way to rebuild a tensor in the backward pass, as `make(*inputs)`, instead of saving it."""

    make: Callable[..., Tensor]
    inputs: tuple[Tensor | None, ...]


def recomputable(x: Tensor, make: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Record that `x` equals `make(*inputs)`, so that our linears need not save it. Return `x`."""
    _RECOMPUTES[x] = x._version, Recompute(make, inputs)
    return x


def _recompute_of(x: Tensor) -> Recompute:
    """Return how to rebuild `x`. If none is recorded, or `x` has changed since, save `x` itself."""
    version, recompute = _RECOMPUTES.get(x, (None, None))
    if recompute and version == x._version:
        return recompute
    return Recompute(lambda saved: saved, (x,))


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def bf16_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Compute `F.linear` in bf16, and return it in `dtype`."""
    result = kernels.matmul(_rows(x), weight.T, bias, torch.bfloat16, dtype)
    return result.view(*x.shape[:-1], -1).detach()  # a view could not be changed in place


class Bf16Linear(torch.autograd.Function):
    """A bf16 linear layer that saves no cast copy of its weight, nor a `recomputable` input."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        inputs: tuple[Tensor | None, ...] = ()
        if ctx.needs_input_grad[1]:  # only the weight's gradient needs `x`
            ctx.remake, inputs = _recompute_of(x)
        ctx.save_for_backward(weight, *inputs)
        ctx.dtype = x.dtype
        return bf16_linear(x, weight, bias, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs = ctx.saved_tensors
        rows = _rows(grad)
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        x_grad = weight_grad = bias_grad = None
        if wants_weight:
            if wants_bias:  # the matmul fills it in passing
                bias_grad = weight.new_empty(len(weight))
            x = _rows(ctx.remake(*inputs))
            weight_grad = kernels.matmul(rows.T, x, None, torch.bfloat16, weight.dtype, bias_grad)
        elif wants_bias:
            bias_grad = rows.sum(0, dtype=torch.float32)
        if wants_x:
            x_grad = kernels.matmul(rows, weight, None, torch.bfloat16, ctx.dtype)
            x_grad = x_grad.view(*grad.shape[:-1], -1)
        return x_grad, weight_grad, bias_grad, None


class RecomputingLinear(torch.autograd.Function):
    """An fp32 linear layer without a bias, which does not save a `recomputable` input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.remake, inputs = _recompute_of(x)
        ctx.save_for_backward(weight, *inputs)
        return torch.nn.functional.linear(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        weight, *inputs = ctx.saved_tensors
        x_grad = grad @ weight if ctx.needs_input_grad[0] else None
        return x_grad, _rows(grad).T @ _rows(ctx.remake(*inputs))


class Norm(torch.autograd.Function):
    """LayerNorm or RMSNorm. It saves the `normalized` rows, in the result's dtype, and not `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        centred: bool,
        epsilon: float,
        normalized: Tensor,
    ) -> Tensor:
        kept = normalized, x.new_empty(x.shape[:-1].numel(), dtype=torch.float32)
        ctx.options, ctx.has_bias = (centred, x.dtype), bias is not None
        ctx.save_for_backward(*kept, weight)
        return kernels.norm(x, weight, bias, centred, epsilon, normalized.dtype, kept)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, weight_grad, bias_grad = kernels.norm_backward(
            grad, *ctx.saved_tensors, *ctx.options
        )
        if not ctx.has_bias:
            return x_grad, weight_grad, None, None, None, None
        return x_grad, weight_grad, bias_grad, None, None, None


class Activate(torch.autograd.Function):
    """An activation, gated if there is an `up`."""

    @staticmethod
    def forward(ctx: Any, kind: str, x: Tensor, up: Tensor | None) -> Tensor:
        ctx.kind = kind
        ctx.save_for_backward(x, up)
        return kernels.activate(kind, x, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *kernels.activate_backward(ctx.kind, grad, *ctx.saved_tensors)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segment_ids: Tensor,
    bias: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    params = AttentionParams(scale, window, softcap=softcap)
    lse = query.new_empty(query.shape[:3], dtype=torch.float32)
    return kernels.attention(query, key, value, segment_ids, params, bias, lse), lse


def _attend_backward(
    grad: Tensor,
    saved: list[Tensor],
    bias: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> list[Tensor]:
    params = AttentionParams(scale, window, softcap=softcap)
    query, key, value, segment_ids, attended, lse = saved
    return kernels.attention_backward(
        grad, query, key, value, segment_ids, params, bias, attended, lse
    )


# A compiled graph needs custom operators. They are slower to call, so eager code bypasses them.
_attend_in_graph = custom_op("retro::cpu_attention", _attend, mutates_args=())
_attend_backward_in_graph = custom_op(
    "retro::cpu_attention_grads", _attend_backward, mutates_args=()
)
_attend_in_graph.register_fake(empty_attention)


@_attend_backward_in_graph.register_fake
def _(grad: Tensor, saved: list[Tensor], bias: Tensor | None, *options: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (*saved[:3], bias) if x is not None]


class Attention(torch.autograd.Function):
    """Causal or masked attention, as in `kernels.attention`."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        segment_ids: Tensor,
        bias: Tensor | None,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        attend = _attend_in_graph if torch.compiler.is_compiling() else _attend
        attended, lse = attend(query, key, value, segment_ids, bias, scale, window, softcap)
        ctx.options = scale, window, softcap
        ctx.save_for_backward(bias, query, key, value, segment_ids, attended, lse)
        return attended

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        bias, *saved = ctx.saved_tensors
        backward = _attend_backward_in_graph if torch.compiler.is_compiling() else _attend_backward
        grads = backward(grad, saved, bias, *ctx.options)
        bias_grad = None if bias is None else grads[3]
        return *grads[:3], None, bias_grad, None, None, None

"""The gradients of the kernels that only a CPU has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.library import custom_op
from torch.utils.weak import WeakTensorKeyDictionary

from retro.ops.attention import empty_attention
from retro.ops.backends.cpu import kernels

_RECOMPUTES = WeakTensorKeyDictionary()  # not an attribute, which `torch.save` would keep


class Recompute(NamedTuple):
    make: Callable[..., Tensor]
    inputs: tuple[Tensor | None, ...]


def recomputable(x: Tensor, make: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Note on `x` that it equals `make(*inputs)`."""
    _RECOMPUTES[x] = x._version, Recompute(make, inputs)
    return x


def recompute_of(x: Tensor) -> Recompute:
    """Return how to make `x` again. Without a note, or once it is changed, it must be kept."""
    version, recompute = _RECOMPUTES.get(x, (None, None))
    return recompute if recompute and version == x._version else Recompute(lambda kept: kept, (x,))


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def bf16_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Compute `F.linear` in bf16, and return it in `dtype`."""
    result = kernels.matmul(_rows(x), weight.T, bias, torch.bfloat16, dtype)
    return result.view(*x.shape[:-1], -1).detach()  # a view could not be changed in place


class Bf16Linear(torch.autograd.Function):
    """Keeps no cast copy of the weight, and none of an input that is quick to make again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.remake, inputs = recompute_of(x) if ctx.needs_input_grad[1] else (None, ())
        ctx.save_for_backward(weight, *inputs)
        ctx.dtype = x.dtype
        return bf16_linear(x, weight, bias, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *inputs), rows = ctx.saved_tensors, _rows(grad)
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        x_grad = weight_grad = bias_grad = None
        if wants_weight:
            bias_grad = weight.new_empty(len(weight)) if wants_bias else None
            x = _rows(ctx.remake(*inputs))
            weight_grad = kernels.matmul(rows.T, x, None, torch.bfloat16, weight.dtype, bias_grad)
        elif wants_bias:
            bias_grad = rows.sum(0, dtype=torch.float32)
        if wants_x:
            x_grad = kernels.matmul(rows, weight, None, torch.bfloat16, ctx.dtype)
            x_grad = x_grad.view(*grad.shape[:-1], -1)
        return x_grad, weight_grad, bias_grad, None


class Norm(torch.autograd.Function):
    """Keeps the `normalized` rows, in the result's precision, which may be half of the input's."""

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
        *grads, bias_grad = kernels.norm_backward(grad, *ctx.saved_tensors, *ctx.options)
        return *grads, bias_grad if ctx.has_bias else None, None, None, None


class Activate(torch.autograd.Function):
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
) -> tuple[Tensor, Tensor]:
    lse = query.new_empty(query.shape[:3], dtype=torch.float32)
    return kernels.attention(query, key, value, segment_ids, scale, bias, lse), lse


def _attend_backward(
    grad: Tensor, saved: list[Tensor], bias: Tensor | None, scale: float
) -> list[Tensor]:
    query, key, value, segment_ids, attended, lse = saved
    return kernels.attention_backward(
        grad, query, key, value, segment_ids, scale, bias, attended, lse
    )


# A compiled graph can hold only operators. They take longer to call, so nothing else uses them.
_attend_in_graph = custom_op("retro::cpu_attention", _attend, mutates_args=())
_attend_backward_in_graph = custom_op(
    "retro::cpu_attention_grads", _attend_backward, mutates_args=()
)
_attend_in_graph.register_fake(empty_attention)


@_attend_backward_in_graph.register_fake
def _(grad: Tensor, saved: list[Tensor], bias: Tensor | None, scale: float) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (*saved[:3], bias) if x is not None]


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        segment_ids: Tensor,
        bias: Tensor | None,
        scale: float,
    ) -> Tensor:
        attend = _attend_in_graph if torch.compiler.is_compiling() else _attend
        attended, lse = attend(query, key, value, segment_ids, bias, scale)
        ctx.scale = scale
        ctx.save_for_backward(bias, query, key, value, segment_ids, attended, lse)
        return attended

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        bias, *saved = ctx.saved_tensors
        backward = _attend_backward_in_graph if torch.compiler.is_compiling() else _attend_backward
        grads = backward(grad, saved, bias, ctx.scale)
        return *grads[:3], None, None if bias is None else grads[3], None

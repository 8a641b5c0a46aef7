"""The Triton window attention as custom operators, which a compiled graph can hold.

`kernels/window_attention.py` has the kernels, and describes the arguments.
"""

from typing import Any

import torch
from torch import Tensor

from retro.ops.attention import AttentionParams

_LARGEST_HEAD = 128  # its tiles fit in the shared memory of every card from Ampere on
_DIFFERENTIABLE = slice(5)  # of the inputs: query, key, value, length_bias and key_bias


def supports(value: Tensor, params: AttentionParams) -> bool:
    """Return whether the kernels take this head size and these options."""
    return value.shape[-1] <= _LARGEST_HEAD and not (params.dropout or params.softcap)


@torch.library.custom_op("retro::window_attention", mutates_args=())
def attention(
    query: Tensor | None,
    key: Tensor | None,
    value: Tensor,
    length_bias: Tensor | None,
    key_bias: Tensor | None,
    mask: Tensor | None,
    match: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return the output [w, s, heads, size], and its log-sum-exp [w, s, heads]."""
    from retro.ops.backends.cuda import kernels

    inputs = query, key, value, length_bias, key_bias, mask, match
    results = _empty_results(*inputs)
    kernels.window_attention(*inputs, scale, *results)
    return results


@torch.library.custom_op("retro::window_attention_backward", mutates_args=())
def _backward(
    grad: Tensor, inputs: list[Tensor | None], results: list[Tensor], scale: float
) -> list[Tensor]:
    from retro.ops.backends.cuda import kernels

    grads = _empty_gradients(grad, inputs)
    kernels.window_attention_backward(grad, inputs, scale, results, _spread(grads, inputs))
    return grads


def _empty_results(*inputs: Any) -> tuple[Tensor, Tensor]:
    query, _, value, length_bias, *_ = inputs
    per_query = length_bias if query is None else query
    rows = per_query.shape[:3]
    return value.new_empty(*rows, value.shape[3]), value.new_empty(rows, dtype=torch.float32)


def _empty_gradients(grad: Tensor, inputs: list[Tensor | None], *others: Any) -> list[Tensor]:
    """Allocate a gradient for each differentiable input that is not None."""
    return [x.new_empty(x.shape) for x in inputs[_DIFFERENTIABLE] if x is not None]


def _spread(grads: list[Tensor], inputs: list[Tensor | None]) -> list[Tensor | None]:
    """Return `grads` with a None for each differentiable input that is None."""
    given = iter(grads)
    return [None if x is None else next(given) for x in inputs[_DIFFERENTIABLE]]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)


def _autograd_backward(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, attended, lse = ctx.saved_tensors
    return *_spread(_backward(grad, inputs, [attended, lse], ctx.scale), inputs), None, None, None


attention.register_fake(_empty_results)
attention.register_autograd(_autograd_backward, setup_context=_setup_context)
_backward.register_fake(_empty_gradients)

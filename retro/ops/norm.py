"""LayerNorm and RMSNorm over the last dimension."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from retro.ops import reference
from retro.ops.backends.cpu import kernels
from retro.ops.backends.cpu.memory import empty_like
from retro.ops.backends.cpu.recompute import with_recipe
from retro.ops.kernels import is_plain, needs_gradient, product_dtype, suits_cpu_kernels


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    centred: bool,
    epsilon: float,
    feeds_products: bool = False,
) -> Tensor:
    """LayerNorm is `centred`. What only `feeds_products` may come in their precision at once."""
    if not (suits_cpu_kernels(x) and is_plain(weight) and x.shape[-1:] == weight.shape):
        return reference.norm(x, weight, bias, centred, epsilon)
    dtype = product_dtype(x) if feeds_products and x.dtype == torch.float32 else x.dtype
    if not needs_gradient(x, weight, bias):
        return kernels.norm(x, weight, bias, centred, epsilon, dtype)
    standard = empty_like(x, dtype)
    result = _Norm.apply(x, weight, bias, centred, epsilon, standard)
    return with_recipe(result, kernels.norm_again, standard, weight, bias)


class _Norm(torch.autograd.Function):
    """Keeps the `standard` rows, in the result's precision, which may be half of the input's."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        centred: bool,
        epsilon: float,
        standard: Tensor,
    ) -> Tensor:
        kept = standard, x.new_empty(x.shape[:-1].numel(), dtype=torch.float32)
        ctx.options, ctx.has_bias = (centred, x.dtype), bias is not None
        ctx.save_for_backward(*kept, weight)
        return kernels.norm(x, weight, bias, centred, epsilon, standard.dtype, kept)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *grads, bias_grad = kernels.norm_backward(grad, *ctx.saved_tensors, *ctx.options)
        return *grads, bias_grad if ctx.has_bias else None, None, None, None

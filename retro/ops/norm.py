"""LayerNorm and RMSNorm over the last dimension."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from retro.ops import reference
from retro.ops.cpu import kernels
from retro.ops.kernels import needs_gradient, product_dtype, suits_cpu_kernels
from retro.ops.recipes import with_recipe


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    centred: bool,
    epsilon: float,
    feeds_products: bool = False,
) -> Tensor:
    """LayerNorm is `centred`. What only `feeds_products` may come in their precision at once."""
    if not suits_cpu_kernels(x) or x.shape[-1:] != weight.shape:
        return reference.norm(x, weight, bias, centred, epsilon)
    dtype = product_dtype(x) if feeds_products and x.dtype == torch.float32 else x.dtype
    tensors, options = (x, weight, bias), (centred, epsilon, dtype)
    if not needs_gradient(*tensors):
        return kernels.norm(*tensors, *options)
    result = _Norm.apply(*tensors, *options)
    return with_recipe(result, lambda *kept: kernels.norm(*kept, *options), *tensors)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        ctx.options, ctx.has_bias = options[:2], bias is not None
        ctx.save_for_backward(x, weight)
        return kernels.norm(x, weight, bias, *options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *grads, bias_grad = kernels.norm_backward(grad, *ctx.saved_tensors, *ctx.options)
        return *grads, bias_grad if ctx.has_bias else None, None, None, None

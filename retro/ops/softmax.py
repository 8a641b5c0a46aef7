"""Scale, mask and softmax in one pass."""

from typing import Any

import torch
from torch import Tensor

from retro.ops import reference
from retro.ops.kernels import Kernels, kernels_for


def softmax(
    scores: Tensor, scale: float = 1.0, forbidden: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Attention's weights from `scores` [b, heads, q, k], summed in fp32 and in their own dtype.

    `forbidden` broadcasts to that shape, and is true at hidden keys. If `causal`, the queries are
    the last of the keys, and none sees a later one. A row that sees no key has zeros.
    """
    kernels = kernels_for(scores)
    if kernels is None or scores.ndim != 4:
        return reference.softmax(scores, scale, forbidden, causal)
    forbidden = None if forbidden is None else forbidden.bool().expand(scores.shape)
    return _Softmax.apply(scores, scale, forbidden, causal, kernels)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        scores: Tensor,
        scale: float,
        forbidden: Tensor | None,
        causal: bool,
        kernels: Kernels,
    ) -> Tensor:
        weights = kernels.softmax(scores, scale, forbidden, causal)
        ctx.scale, ctx.kernels = scale, kernels
        ctx.save_for_backward(weights)
        return weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weights,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative may follow
            shares = weights.float() * grad
            result = (shares - weights * shares.sum(-1, keepdim=True)) * ctx.scale
        else:
            result = ctx.kernels.softmax_backward(grad, weights, ctx.scale)
        return result, None, None, None, None

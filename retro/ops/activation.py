"""The feed-forward's activation."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from retro.ops import reference
from retro.ops.cpu import kernels
from retro.ops.kernels import needs_gradient, suits_cpu_kernels


def activate(kind: str, x: Tensor, up: Tensor | None = None) -> Tensor:
    """One of `reference.ACTIVATIONS` of `x`, times any `up` of the same shape."""
    if not suits_cpu_kernels(x) or (up is not None and up.shape != x.shape):
        return reference.activate(kind, x, up)
    run = _Activate.apply if needs_gradient(x, up) else kernels.activate
    return run(kind, x.contiguous(), None if up is None else up.contiguous())


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: str, x: Tensor, up: Tensor | None) -> Tensor:
        ctx.kind = kind
        ctx.save_for_backward(x, up)
        return kernels.activate(kind, x, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *kernels.activate_backward(ctx.kind, grad, *ctx.saved_tensors)

"""The feed-forward's activation."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from retro.ops import reference
from retro.ops.backends.cpu import kernels
from retro.ops.backends.cpu.recompute import with_recipe
from retro.ops.kernels import needs_gradient, suits_cpu_kernels


def activate(kind: str, x: Tensor, up: Tensor | None = None) -> Tensor:
    """One of `reference.ACTIVATIONS` of `x`, times any `up` of the same shape."""
    if not suits_cpu_kernels(x) or (up is not None and up.shape != x.shape):
        return reference.activate(kind, x, up)
    x, up = x.contiguous(), None if up is None else up.contiguous()
    if not needs_gradient(x, up):
        return kernels.activate(kind, x, up)
    return with_recipe(_Activate.apply(kind, x, up), partial(kernels.activate, kind), x, up)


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

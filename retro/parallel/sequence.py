"""Sequence parallelism: between sharded layers, each tensor rank keeps a part of the positions.

Positions are the last dimension but one, in the decoder and in the encoder.
"""

from typing import Any

import torch
from torch import Tensor

from retro.ops.backends import backend_for
from retro.ops.tensors import matmul_dtype
from retro.parallel.collectives import all_gather, sum_and_split
from retro.parallel.groups import Group

POSITIONS = -2


class _GatheredLinear(torch.autograd.Function):
    """Keeps only this rank's positions for the backward pass, and gathers the rest again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group) -> Tensor:
        ctx.group, ctx.has_bias = group, bias is not None
        ctx.save_for_backward(x, weight)
        return backend_for(x).linear(all_gather(x, group, POSITIONS), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, weight_grad = grad.flatten(0, -2), None
        if ctx.needs_input_grad[1]:
            weight_grad = rows.T @ all_gather(x, ctx.group, POSITIONS).flatten(0, -2)
        x_grad = sum_and_split(grad @ weight, ctx.group, POSITIONS)
        return x_grad, weight_grad, rows.sum(0) if ctx.has_bias else None, None


class _SumPositions(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return sum_and_split(x, group, POSITIONS)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_gather(grad, ctx.group, POSITIONS), None


def gathered_linear(x: Tensor, weight: Tensor, bias: Tensor | None, group: Group) -> Tensor:
    """This rank's positions [..., n / ranks, in] -> all of them, [..., n, out]."""
    x, weight = (y.to(matmul_dtype(y)) for y in (x, weight))  # first, so fewer bytes travel
    return _GatheredLinear.apply(x, weight, bias, group)


def sum_positions(x: Tensor, group: Group) -> Tensor:
    """Add the shards' partial results [..., n, d], and keep this rank's [..., n / ranks, d]."""
    return _SumPositions.apply(x, group)

"""Differentiable communication between the shards of a layer.

megatron-core's own forms skip non-contiguous tensors, or need CUDA, or break compiled graphs.
"""

from typing import Any

import torch
import torch.distributed._functional_collectives as functional
from torch import Tensor

from retro.parallel.groups import Group

# PyTorch 2.13 renamed these two, and warns of the old names.
_SUFFIX = "single" if hasattr(functional, "all_gather_single") else "tensor"
_all_gather = getattr(functional, f"all_gather_{_SUFFIX}")
_reduce_scatter = getattr(functional, f"reduce_scatter_{_SUFFIX}")


def all_sum(x: Tensor, group: Group) -> Tensor:
    """The sum of `x` over the group. Not differentiable."""
    if group.handle is None:
        return x
    total: Tensor = functional.wait_tensor(
        functional.all_reduce(x.contiguous(), "sum", group.handle)
    )
    return total


def all_gather(x: Tensor, group: Group, dim: int) -> Tensor:
    """Every rank's `x`, concatenated along `dim`. Not differentiable."""
    assert group.handle is not None
    stacked = _all_gather(x[None].contiguous(), 0, group.handle)
    dim %= x.ndim
    return functional.wait_tensor(stacked).movedim(0, dim).flatten(dim, dim + 1)


def sum_and_split(x: Tensor, group: Group, dim: int) -> Tensor:
    """This rank's part along `dim` of the sum of `x`. Not differentiable."""
    assert group.handle is not None
    dim %= x.ndim
    parts = x.unflatten(dim, (group.size, -1)).movedim(dim, 0).contiguous()
    total = _reduce_scatter(parts, "sum", 0, group.handle)
    return functional.wait_tensor(total).squeeze(0)


def _shifted(x: Tensor, group: Group, by: int) -> Tensor:
    assert group.handle is not None
    received, sent = (
        [len(x) * (rank == (group.rank + step) % group.size) for rank in range(group.size)]
        for step in (-by, by)
    )
    return functional.wait_tensor(
        functional.all_to_all_single(x.contiguous(), received, sent, group.handle)
    )


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_sum(grad, ctx.group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return all_sum(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        return all_gather(x, group, dim).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return own_shard(grad, ctx.group, ctx.dim), None, None


class _Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, by: int) -> Tensor:
        ctx.group, ctx.by = group, by
        return _shifted(x, group, by)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _shifted(grad, ctx.group, -ctx.by), None, None


def enter_shards(x: Tensor, group: Group) -> Tensor:
    """Hand a replicated tensor to sharded work. Its gradient is the sum of the shards'."""
    return x if group.size == 1 else _Enter.apply(x, group)


def sum_shards(x: Tensor, group: Group) -> Tensor:
    """Add the shards' partial results into a replicated tensor."""
    return x if group.size == 1 else _Sum.apply(x, group)


def join_shards(x: Tensor, group: Group, dim: int = -1) -> Tensor:
    """Concatenate equal shards into a replicated tensor."""
    return x if group.size == 1 else _Join.apply(x, group, dim)


def own_shard(x: Tensor, group: Group, dim: int = -1) -> Tensor:
    """This rank's equal share of `x`."""
    return x if group.size == 1 else x.chunk(group.size, dim)[group.rank]


def shift(x: Tensor, group: Group, by: int) -> Tensor:
    """The `x` of the rank that lies `by` places before this one, round the group."""
    return _Shift.apply(x, group, by)

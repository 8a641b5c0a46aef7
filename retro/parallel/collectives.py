"""Communication between ranks: differentiable collectives for sharded layers, and plain transfers.

megatron-core's own collectives skip non-contiguous tensors, or need CUDA, or break compiled graphs.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor

from retro.parallel.groups import Group

# PyTorch 2.13 renamed these two, and warns of the old names.
_SUFFIX = "single" if hasattr(functional, "all_gather_single") else "tensor"
_all_gather = getattr(functional, f"all_gather_{_SUFFIX}")
_reduce_scatter = getattr(functional, f"reduce_scatter_{_SUFFIX}")

T = TypeVar("T")


def raw_all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum of `x` over the group. Not differentiable."""
    if group.handle is None:
        return x
    total: Tensor = functional.wait_tensor(
        functional.all_reduce(x.contiguous(), "sum", group.handle)
    )
    return total


def raw_all_gather(x: Tensor, group: Group, dim: int) -> Tensor:
    """Every rank's `x`, concatenated along `dim`. Not differentiable."""
    assert group.handle is not None
    stacked = _all_gather(x[None].contiguous(), 0, group.handle)
    dim %= x.ndim
    return functional.wait_tensor(stacked).movedim(0, dim).flatten(dim, dim + 1)


def raw_reduce_scatter(x: Tensor, group: Group, dim: int) -> Tensor:
    """This rank's part along `dim` of the sum of `x`. Not differentiable."""
    assert group.handle is not None
    dim %= x.ndim
    parts = x.unflatten(dim, (group.size, -1)).movedim(dim, 0).contiguous()
    total = _reduce_scatter(parts, "sum", 0, group.handle)
    return functional.wait_tensor(total).squeeze(0)


def _raw_shift(x: Tensor, group: Group, by: int) -> Tensor:
    assert group.handle is not None
    received, sent = (
        [len(x) * (rank == (group.rank + step) % group.size) for rank in range(group.size)]
        for step in (-by, by)
    )
    return functional.wait_tensor(
        functional.all_to_all_single(x.contiguous(), received, sent, group.handle)
    )


class _CopyToTPRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return raw_all_reduce(grad, ctx.group), None


class _ReduceFromTPRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return raw_all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _GatherFromTPRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        return raw_all_gather(x, group, dim).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return local_shard(grad, ctx.group, ctx.dim), None, None


class _RingShift(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, by: int) -> Tensor:
        ctx.group, ctx.by = group, by
        return _raw_shift(x, group, by)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _raw_shift(grad, ctx.group, -ctx.by), None, None


def copy_to_tp_region(x: Tensor, group: Group) -> Tensor:
    """Hand a replicated tensor to sharded work. Its gradient is the sum of the shards'."""
    return x if group.size == 1 else _CopyToTPRegion.apply(x, group)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """Add the shards' partial results into a replicated tensor."""
    return x if group.size == 1 else _ReduceFromTPRegion.apply(x, group)


def all_gather(x: Tensor, group: Group, dim: int = -1) -> Tensor:
    """Concatenate equal shards into a replicated tensor."""
    return x if group.size == 1 else _GatherFromTPRegion.apply(x, group, dim)


def local_shard(x: Tensor, group: Group, dim: int = -1) -> Tensor:
    """This rank's equal share of `x`."""
    return x if group.size == 1 else x.chunk(group.size, dim)[group.rank]


def shift(x: Tensor, group: Group, by: int) -> Tensor:
    """The `x` of the rank that lies `by` places before this one, round the group."""
    return _RingShift.apply(x, group, by)


def _start_send_recv(
    x: Tensor, group: Group, to: Sequence[int], sources: Sequence[int], tag: int = 0
) -> Callable[[], list[Tensor]]:
    x = x.contiguous()
    received = [torch.empty_like(x) for _ in sources]
    sends = [(dist.isend, x, rank) for rank in to]
    receipts = [(dist.irecv, *pair) for pair in zip(received, sources, strict=True)]
    transfers = dist.batch_isend_irecv(
        [
            dist.P2POp(kind, tensor, group=group.handle, tag=tag, group_peer=rank)
            for kind, tensor, rank in sends + receipts
        ]
    )

    def wait() -> list[Tensor]:
        while transfers:
            transfers.pop().wait()
        return received

    return wait


def pass_on(x: Tensor, group: Group, tag: int = 0) -> Callable[[], Tensor]:
    """Start sending `x` to the next rank. The result waits for that of the rank before."""
    if group.size == 1:
        return lambda: x
    following, previous = ((group.rank + step) % group.size for step in (1, -1))
    wait = _start_send_recv(x, group, [following], [previous], tag)
    return lambda: wait()[0]


def all_reduce_among(x: Tensor, group: Group, ranks: Sequence[int]) -> None:
    """Replace `x` by its sum over some `ranks`, added in one order so that all agree to the bit."""
    others = [rank for rank in ranks if rank != group.rank]
    terms = _start_send_recv(x, group, others, others)()
    terms.insert(ranks.index(group.rank), x)
    x.copy_(sum(terms[1:], terms[0]))


def gather_objects(items: Iterable[T], group: Group) -> Iterator[T]:
    """Yield every rank's items on the group's first rank, one at a time, and none on the others."""
    if group.rank:
        for item in itertools.chain(items, [None]):
            dist.send_object_list([item], group=group.handle, group_dst=0)
        return
    yield from items
    for source in range(1, group.size):
        while True:
            box: list[Any] = [None]
            dist.recv_object_list(box, group=group.handle, group_src=source)
            if box[0] is None:
                break
            yield box[0]


def all_gather_object(item: T, group: Group) -> list[T]:
    """Each rank's `item`, on all of them. None returns before all have called it."""
    items = [item] * group.size
    if group.size > 1:
        dist.all_gather_object(items, item, group.handle)
    return items


def broadcast_object(item: T, group: Group) -> T:
    box = [item]
    if group.size > 1:
        dist.broadcast_object_list(box, group=group.handle, group_src=0)
    return box[0]


def barrier(group: Group) -> None:
    all_gather_object(None, group)

"""Communication between ranks: collectives on tensors, point-to-point transfers, and objects.

The differentiable collectives correspond to those in `megatron.core.tensor_parallel.mappings`,
which we cannot use: they skip non-contiguous tensors, need CUDA, or break compiled graphs. The
`raw_` functions are their building blocks, and have no gradient.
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
    """Return the sum of `x` over the group, like Megatron's `_reduce`, but not in place."""
    if group.handle is None:
        return x
    return functional.wait_tensor(functional.all_reduce(x.contiguous(), "sum", group.handle))


def raw_all_gather(x: Tensor, group: Group, dim: int) -> Tensor:
    """Concatenate every rank's `x` along `dim`, like Megatron's `_gather_along_first_dim`."""
    assert group.handle is not None
    if x.is_cpu:
        # PyTorch's functional all-gather corrupts the heap if two end at once: gloo's threads note
        # its name in one string, without a lock. Shorter names than that one need no heap.
        copies = x.expand(group.size, *x.shape).contiguous()
        stacked = functional.all_to_all_single(copies, None, None, group.handle)
    else:
        stacked = _all_gather(x[None].contiguous(), 0, group.handle)
    dim %= x.ndim
    return functional.wait_tensor(stacked).movedim(0, dim).flatten(dim, dim + 1)


def raw_reduce_scatter(x: Tensor, group: Group, dim: int) -> Tensor:
    """Sum `x` over the group, and return this rank's shard along `dim`.

    Megatron's counterpart is `_reduce_scatter_along_first_dim`.
    """
    assert group.handle is not None
    dim %= x.ndim
    shards = x.unflatten(dim, (group.size, -1)).movedim(dim, 0).contiguous()
    reduced = _reduce_scatter(shards, "sum", 0, group.handle)
    return functional.wait_tensor(reduced).squeeze(0)


def _raw_shift(x: Tensor, group: Group, by: int) -> Tensor:
    assert group.handle is not None
    sent, received = [0] * group.size, [0] * group.size  # rows, for each rank
    sent[(group.rank + by) % group.size] = len(x)
    received[(group.rank - by) % group.size] = len(x)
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
    """Pass a replicated `x` unchanged into sharded work, and all-reduce its gradient.

    Megatron's counterpart is `copy_to_tensor_model_parallel_region`.
    """
    if group.size == 1:
        return x
    return _CopyToTPRegion.apply(x, group)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """Sum the ranks' partial results into a replicated tensor. The gradient passes unchanged.

    Megatron's counterpart is `reduce_from_tensor_model_parallel_region`.
    """
    if group.size == 1:
        return x
    return _ReduceFromTPRegion.apply(x, group)


def all_gather(x: Tensor, group: Group, dim: int = -1) -> Tensor:
    """Concatenate equal shards along `dim`. Each rank gets its own shard of the gradient.

    Megatron's counterpart is `gather_from_tensor_model_parallel_region`. Along the sequence, it is
    `gather_from_sequence_parallel_region` with `tensor_parallel_output_grad=False`.
    """
    if group.size == 1:
        return x
    return _GatherFromTPRegion.apply(x, group, dim)


def local_shard(x: Tensor, group: Group, dim: int = -1) -> Tensor:
    """Return this rank's equal shard of `x` along `dim`, without communicating.

    Megatron's counterpart is `_split_along_last_dim`. Unlike
    `scatter_to_tensor_model_parallel_region`, it does not gather the gradient.
    """
    if group.size == 1:
        return x
    return x.chunk(group.size, dim)[group.rank]


def shift(x: Tensor, group: Group, by: int) -> Tensor:
    """Send `x` to the rank `by` places further round the ring, and return what arrives.

    The gradient travels the other way. This is a special case of Megatron's `all_to_all`.
    """
    return _RingShift.apply(x, group, by)


def _start_send_recv(
    x: Tensor, group: Group, to: Sequence[int], sources: Sequence[int], tag: int = 0
) -> Callable[[], list[Tensor]]:
    """Start sending `x` to the ranks `to`. Return a function that waits for those of `sources`."""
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


def send_recv_next(x: Tensor, group: Group, tag: int = 0) -> Callable[[], Tensor]:
    """Start sending `x` to the next rank of the ring.

    Returns a function that waits for the previous rank's tensor, and returns it.
    """
    if group.size == 1:
        return lambda: x
    following = (group.rank + 1) % group.size
    previous = (group.rank - 1) % group.size
    wait = _start_send_recv(x, group, [following], [previous], tag)
    return lambda: wait()[0]


def all_reduce_among(x: Tensor, group: Group, ranks: Sequence[int]) -> None:
    """Sum `x` in place over some `ranks` of the group, which need no process group of their own.

    Every rank adds the terms in the same order, so their results are bit-identical.
    """
    others = [rank for rank in ranks if rank != group.rank]
    terms = _start_send_recv(x, group, others, others)()
    terms.insert(ranks.index(group.rank), x)
    x.copy_(sum(terms[1:], terms[0]))


def gather_objects(items: Iterable[T], group: Group) -> Iterator[T]:
    """Yield every rank's items on the group's first rank, one at a time, and none on the others."""
    if group.rank != 0:
        for item in itertools.chain(items, [None]):  # None marks the end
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
    """Return every rank's `item`, on all ranks. No rank returns before all have called this."""
    items = [item] * group.size
    if group.size > 1:
        dist.all_gather_object(items, item, group.handle)
    return items


def broadcast_object(item: T, group: Group) -> T:
    """Return the first rank's `item`, on all ranks."""
    box = [item]
    if group.size > 1:
        dist.broadcast_object_list(box, group=group.handle, group_src=0)
    return box[0]


def barrier(group: Group) -> None:
    """Wait until every rank of the group has called this."""
    all_gather_object(None, group)

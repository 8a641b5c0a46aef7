"""Transfers between chosen ranks of a group. None is differentiable."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from retro.parallel.groups import Group

T = TypeVar("T")


def _exchange(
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
    wait = _exchange(x, group, [following], [previous], tag)
    return lambda: wait()[0]


def sum_among(x: Tensor, group: Group, ranks: Sequence[int]) -> None:
    """Replace `x` by its sum over some `ranks`, added in one order so that all agree to the bit."""
    others = [rank for rank in ranks if rank != group.rank]
    terms = _exchange(x, group, others, others)()
    terms.insert(ranks.index(group.rank), x)
    x.copy_(sum(terms[1:], terms[0]))


def collect(items: Iterable[T], group: Group) -> Iterator[T]:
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


def from_every_rank(item: T, group: Group) -> list[T]:
    """Each rank's `item`, on all of them. None returns before all have called it."""
    items = [item] * group.size
    if group.size > 1:
        dist.all_gather_object(items, item, group.handle)
    return items


def from_first_rank(item: T, group: Group) -> T:
    box = [item]
    if group.size > 1:
        dist.broadcast_object_list(box, group=group.handle, group_src=0)
    return box[0]


def wait_for_all(group: Group) -> None:
    from_every_rank(None, group)

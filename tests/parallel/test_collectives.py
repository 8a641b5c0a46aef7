"""Collectives on their own, between real processes."""

import threading
from unittest import mock

import torch
import torch.distributed as dist

from retro.parallel import collectives
from retro.parallel.groups import Group
from tests.ranks import on_ranks
from tests.training.runs import wait_until


def compare_gathers():
    dist.init_process_group("gloo")
    group = Group.world()
    torch.manual_seed(0)
    for shape in [(5,), (1, 1), (2, 3, 4), (2, 0, 4)]:
        for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool):
            shards = [torch.randint(-9, 9, shape).to(dtype).movedim(0, -1) for _ in range(3)]
            for dim in range(-1, len(shape)):
                gathered = collectives.raw_all_gather(shards[group.rank], group, dim)
                torch.testing.assert_close(gathered, torch.cat(shards, dim), atol=0, rtol=0)
    return True


def test_a_gather_equals_the_shards_joined():
    assert on_ranks(3, compare_gathers) == [True] * 3


def hold_a_gloo_thread(until):
    """Keep one of gloo's worker threads in a callback until the event `until` is set."""
    is_held, caller = threading.Event(), threading.get_ident()

    def hold(_):
        if threading.get_ident() != caller:  # which runs it if the work has ended already
            is_held.set()
            until.wait()

    while not is_held.is_set():
        done = dist.all_gather([torch.empty(1 << 20)], torch.zeros(1 << 20), async_op=True)
        called_back = done.get_future().then(hold)
        wait_until(lambda future=called_back: future.done() or is_held.is_set())


def gather_in_a_rush():
    """Queue thousands of gathers, and then let both of gloo's threads loose on them."""
    dist.init_process_group("gloo")
    x, pending, start = torch.arange(4.0), [], threading.Event()
    hold_a_gloo_thread(start)
    hold_a_gloo_thread(start)

    def wait_later(result):
        pending.append(result)
        return x[None]

    with mock.patch.object(collectives.functional, "wait_tensor", wait_later):
        for _ in range(10_000):
            collectives.raw_all_gather(x, Group(dist.group.WORLD), 0)
    start.set()
    return sum(torch.equal(result.wait(), x[None]) for result in reversed(pending))


def test_gathers_that_end_together_do_not_crash_the_process():
    assert on_ranks(1, gather_in_a_rush) == [10_000]

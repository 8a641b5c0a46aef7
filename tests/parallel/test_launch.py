"""Workers: their results, errors, logs and signals."""

import logging
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from retro import RetroError
from retro.parallel import launch


def test_workers_join_and_run_a_callers_own_function(logged):
    def sum_of_ranks():
        launch.join_ranks(torch.device("cpu"))
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        logging.getLogger("retro").info("rank %d", dist.get_rank())
        logging.getLogger("retro").info("said by all")
        return int(total), launch.is_first_rank(), launch.world_size()

    def stop_when_asked(parent):
        received = []
        signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
        dist.barrier()
        if dist.get_rank() == 0:
            os.kill(parent, signal.SIGTERM)
        while not received:
            time.sleep(0.01)
        return received[0]

    def fail_on_one():
        if dist.get_rank():
            raise KeyError("the cause")
        dist.barrier()

    with launch.Workers(2) as workers:
        assert workers.call(sum_of_ranks) == (3, True, 2)
        assert sorted(logged) == ["rank 0", "rank 1", "said by all"]
        with workers.passing_signals():
            assert workers.call(stop_when_asked, os.getpid()) == signal.SIGTERM
        with pytest.raises(KeyError, match="the cause") as failure:
            workers.call(fail_on_one)
    assert "fail_on_one" in failure.value.__notes__[0]
    assert all(process.poll() is not None for process in workers.processes)


def test_a_result_that_cannot_be_sent_is_an_error():
    class Unsendable:
        def __reduce__(self):
            raise BrokenPipeError

    with launch.Workers(1) as workers, pytest.raises(RuntimeError, match="Broken pipe"):
        workers.call(Unsendable)


def test_what_cannot_be_sent_is_named():
    with launch.Workers(1) as workers, pytest.raises(RetroError, match="use one device"):
        workers.call(print, threading.Lock())

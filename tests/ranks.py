"""Real processes that start at once, as they are forked from one that has PyTorch loaded."""

import faulthandler
import multiprocessing
import os
import socket
import time
from multiprocessing.connection import wait

import torch.distributed as dist

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.warm"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _be_rank(environment, function, arguments, pipe):
    faulthandler.enable()  # or a crash would leave no trace
    os.environ.update(environment)
    pipe.send(function(*arguments))
    if dist.is_initialized():
        dist.destroy_process_group()


class Ranks:
    """`count` processes that call `function`, in the environment that torchrun would give them."""

    def __init__(self, count, function, *arguments):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GROUP_RANK": 0}
        shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "TORCHELASTIC_RUN_ID": "test"}
        self.processes, self._pipes = [], []
        for rank in range(count):
            values = shared | {"RANK": rank, "LOCAL_RANK": rank}
            environment = {name: str(value) for name, value in values.items()}
            ours, theirs = _FORKS.Pipe(duplex=False)
            words = (environment, function, arguments, theirs)
            self.processes.append(_FORKS.Process(target=_be_rank, args=words, daemon=True))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def results(self, seconds=600):
        """What each returned, which must hold no tensors. A rank that dies ends the wait."""
        found, deadline = {}, time.monotonic() + seconds
        try:
            while pending := [pipe for pipe in self._pipes if pipe not in found]:
                ready = wait(pending, max(0, deadline - time.monotonic()))
                assert ready, "the ranks hang"
                found |= {pipe: pipe.recv() for pipe in ready}
        finally:
            self.kill()
        return [found[pipe] for pipe in self._pipes]

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def on_ranks(count, function, *arguments):
    return Ranks(count, function, *arguments).results()

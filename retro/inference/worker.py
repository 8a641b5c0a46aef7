"""One tensor-parallel worker. It runs the steps that it is sent, until its pipe closes."""

import os
import select
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from retro.config.serving import EngineConfig
from retro.errors import RetroError, one_line
from retro.inference.runner import ModelRunner
from retro.model.retro import RetroModel
from retro.parallel.groups import Group, Groups


@dataclass(frozen=True)
class Setup:
    model: str
    dtype: torch.dtype
    device_type: str
    capacity: EngineConfig
    meeting: str  # the file by which the ranks find each other
    rank: int
    ranks: int


def _runner(setup: Setup) -> ModelRunner:
    device = torch.device(setup.device_type)
    if device.type == "cuda":
        torch.cuda.set_device(setup.rank)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, setup.meeting, world_size=setup.ranks, rank=setup.rank)
    model = RetroModel.from_pretrained(setup.model, Groups(tensor=Group.world()), dtype=setup.dtype)
    return ModelRunner(model.to(device), setup.capacity)


def _end_with(pipe: Connection) -> None:
    """Even from within a collective that a lost rank would never complete."""
    closing = select.poll()
    closing.register(pipe, select.POLLHUP)
    closing.poll()
    os._exit(0)


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    threading.Thread(target=_end_with, args=(pipe,), daemon=True).start()
    try:
        setup = pipe.recv()
        runner = _runner(setup)
        pipe.send(None)
        while True:
            outcomes = runner.run(pipe.recv())
            pipe.send(None if setup.rank else outcomes)
    except Exception as error:
        failure = f"a tensor-parallel worker failed ({one_line(error)}); start again"
        with suppress(OSError):
            pipe.send(error if isinstance(error, RetroError) else RetroError(failure))
    os._exit(0)  # a process group that has lost a rank may not shut down


if __name__ == "__main__":
    main()

"""Starting the ranks of a command that has no trainer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from retro.cli.process import launching, quieten_lightning
from retro.config import ParallelConfig
from retro.errors import require
from retro.ops.hardware import best_device
from retro.parallel.groups import Groups, initialize_groups


@contextmanager
def started_ranks(devices: int | None, tensor: int) -> Iterator[tuple[Groups, torch.device]]:
    """Join torchrun's ranks, or else run this command again for each further device."""
    launched = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1))
    devices = (launched or tensor) if devices is None else devices
    require(devices >= 1, f"--devices is {devices}; it must be at least 1")
    require(
        launched in (0, devices),
        f"--devices is {devices}, and torchrun started {launched}; leave it out",
    )
    require(
        devices * nodes % tensor == 0,
        f"--tensor-parallel is {tensor}; it must be a divisor of the devices ({devices * nodes})",
    )
    if devices * nodes == 1:
        yield Groups(), best_device()
        return
    gpus = torch.cuda.device_count()
    require(not 0 < gpus < devices, f"--devices is {devices}; it must be at most the {gpus} GPUs")

    from lightning_fabric import Fabric  # which is slow to import

    quieten_lightning()
    fabric = Fabric(
        accelerator=best_device().type, strategy="ddp", devices=devices, num_nodes=nodes
    )
    with launching():
        fabric.launch()
    yield initialize_groups(ParallelConfig(tensor=tensor)), fabric.device
    dist.barrier()

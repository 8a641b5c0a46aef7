"""Starting the ranks of a command that has no trainer."""

import os
from typing import TypeVar

import torch

from retro.cli.process import launching, quieten_lightning
from retro.config import ParallelConfig
from retro.errors import require
from retro.launcher import is_torchrun_rank
from retro.ops.hardware import best_device
from retro.parallel.collectives import all_gather_object
from retro.parallel.groups import Group, Groups, initialize_groups

T = TypeVar("T")


class Ranks:
    """torchrun's ranks, or else this command run again for each further device of this node."""

    def __init__(self, devices: int | None, tensor: int) -> None:
        asks_for_more = max(devices or 1, tensor) > 1 and "TORCHELASTIC_RUN_ID" in os.environ
        self._joins = devices != 1 and (is_torchrun_rank() or asks_for_more)
        launched = int(os.environ["LOCAL_WORLD_SIZE"]) if self._joins else None
        self._nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1)) if self._joins else 1
        self._devices = devices = (launched or tensor) if devices is None else devices
        self._tensor, self._count = tensor, devices * self._nodes
        self._local_rank = int(os.environ.get("LOCAL_RANK", 0)) if self._count > 1 else 0

        gpus = torch.cuda.device_count()
        require(devices >= 1, f"--devices is {devices}; it must be at least 1")
        require(
            not 0 < gpus < devices, f"--devices is {devices}; it must be at most the {gpus} GPUs"
        )
        require(
            launched in (None, devices),
            f"--devices is {devices}, and torchrun started {launched}; leave it out",
        )
        require(
            self._count % tensor == 0,
            f"--tensor-parallel is {tensor}; it must be a divisor of the devices ({self._count})",
        )

    @property
    def leads_node(self) -> bool:
        return self._local_rank == 0

    @property
    def world(self) -> Group:
        return Group.world() if self._count > 1 else Group()

    def start(self) -> tuple[Groups, torch.device]:
        if self._count == 1:
            return Groups(), best_device()

        # Lightning is slow to import.
        from lightning_fabric import Fabric
        from lightning_fabric.plugins.environments.lightning import LightningEnvironment

        quieten_lightning()
        fabric = Fabric(
            accelerator=best_device().type,
            strategy="ddp",
            devices=self._devices,
            num_nodes=self._nodes,
            # Inside a SLURM job, it would otherwise take the job's tasks for the ranks.
            plugins=None if self._joins else LightningEnvironment(),
        )
        with launching():
            fabric.launch()
        return initialize_groups(ParallelConfig(tensor=self._tensor)), fabric.device

    def from_node_leader(self, value: T) -> T:
        """The `value` of this node's first rank, once every rank has called this."""
        return all_gather_object(value, self.world)[self.world.rank - self._local_rank]

"""Ranks that a launcher, such as torchrun, has started."""

import os

import torch
import torch.distributed as dist

from retro.errors import require
from retro.launcher import is_torchrun_rank
from retro.parallel.groups import Group, Groups


def has_peers() -> bool:
    if dist.is_initialized():
        return dist.get_world_size() > 1
    return is_torchrun_rank() and int(os.environ["WORLD_SIZE"]) > 1


def join_peers(size: int, device: torch.device) -> tuple[Groups, torch.device]:
    """Divide all ranks into tensor groups of `size`. Returns this rank's groups and device."""
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    require(
        world % size == 0,
        f"the tensor-parallel size is {size}; it must be a divisor of the {world} ranks",
    )
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device))
    own, _ = dist.new_subgroups(size, backend=dist.get_default_backend_for_device(device))
    return Groups(tensor=Group.of(own)), device

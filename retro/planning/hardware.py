"""The devices that a run would have, and whether it fits in their memory."""

import dataclasses
import math
import re
import resource
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from retro.config import ParallelConfig, RunConfig
from retro.errors import require
from retro.training.trainer import automatic_precision, make_trainer, trainer_arguments

_ACCELERATORS = ("auto", "cpu", "gpu", "cuda")

_OVERESTIMATE = 1.2  # a margin for the plan's error, so that a run which fits is never refused
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Hardware(NamedTuple):
    """The devices of a run, on all of its nodes."""

    devices: int
    node_size: int
    on_cpu: bool
    precision: str  # in Lightning's spelling


def hardware_of(config: RunConfig) -> Hardware:
    """Check the `trainer.*` settings, and return the hardware that they ask for."""
    arguments = trainer_arguments(config)
    accelerator, precision = arguments.get("accelerator", "auto"), arguments["precision"]
    require(
        accelerator in _ACCELERATORS,
        f"trainer.accelerator is {accelerator!r}; it must be one of {', '.join(_ACCELERATORS)}",
    )
    # Lightning checks the other arguments, for one device that does exist.
    one_cpu = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "precision": 32}
    on_one_cpu = dataclasses.replace(
        config, parallel=ParallelConfig(), trainer={**config.trainer, **one_cpu}
    )
    make_trainer(on_one_cpu, Path(), loggers=[])

    has_gpu = torch.cuda.is_available()
    on_cpu = accelerator == "cpu" or (accelerator == "auto" and not has_gpu)
    is_gpu_absent = not on_cpu and not has_gpu
    if is_gpu_absent and config.trainer.get("precision", "auto") == "auto":
        precision = automatic_precision(config, torch.device("cuda"))
    elif on_cpu and precision == "16-mixed":  # as Lightning would
        precision = "bf16-mixed"
    node_size = _count_devices(arguments.get("devices", "auto"), on_cpu)
    return Hardware(node_size * arguments.get("num_nodes", 1), node_size, on_cpu, precision)


def _count_devices(devices: Any, on_cpu: bool) -> int:
    count = devices
    if devices == "auto" and on_cpu:
        count = 1
    elif devices in ("auto", -1) and not on_cpu:
        count = torch.cuda.device_count()
    elif isinstance(devices, list) and not on_cpu:
        count = len(devices)
    require(
        type(count) is int and count >= 1,
        f"trainer.devices is {devices!r}; give the number of devices in each node",
    )
    return count


def shortage(figures: dict[str, Any], nodes: int, counts_activations: bool = True) -> str | None:
    """Return why the run with the plan `figures` cannot fit here, if that is certain."""
    memory, available = figures["memory"], available_memory(figures, nodes)
    without_activations = memory["total"] - memory["activations"]
    needed = memory["total"] if counts_activations else without_activations
    if needed <= _OVERESTIMATE * available:
        return None
    if without_activations < available:
        remedy = "lower data.micro_batch_size, or set model.activation_checkpointing=true"
    else:
        remedy = "use a smaller model, or more devices with parallel.shard_weights=true"
    holder = "this machine" if figures["accelerator"] == "cpu" else "a GPU"
    return (
        f"a rank needs about {needed / 2**30:,.1f} GiB of memory, and {holder} has "
        f"{available / 2**30:,.1f} GiB for it; {remedy}"
    )


def has_room_for_copies(figures: dict[str, Any], nodes: int) -> bool:
    """Return whether every rank of this node can safely keep a copy of its checkpoint."""
    needed = figures["checkpoint_copy"] + figures["memory"].get("resident", 0)
    room = min(_host_memory() / (figures["devices"] // nodes), _process_limit())
    return bool(_OVERESTIMATE * needed <= room)


def available_memory(figures: dict[str, Any], nodes: int) -> float:
    """Return the bytes that the plan's fullest rank could have here. Absent GPUs set no limit."""
    if figures["accelerator"] == "cpu":
        # Only the ranks of the fullest pipeline stage count, as the others may take much less.
        ranks = max(1, figures["devices"] // nodes // len(figures["stages"]))
        return min(_host_memory() / ranks, _process_limit())
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    return math.inf


def _host_memory() -> int:
    """Return the bytes of memory and swap, within a container's limit."""
    info = Path("/proc/meminfo").read_text()
    sizes = {name: 1024 * int(size) for name, size in re.findall(r"(\w+Total):\s*(\d+)", info)}
    memory = sizes["MemTotal"]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # it is absent, or says "max"
            memory = min(memory, int(Path(path).read_text()))
    return memory + sizes.get("SwapTotal", 0)


def _process_limit() -> float:
    """Return the bytes that `ulimit` allows this process."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((x for x in limits if x != resource.RLIM_INFINITY), default=math.inf)

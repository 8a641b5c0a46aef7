"""The devices that a run would have, and whether it fits in their memory."""

import dataclasses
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

_OVERESTIMATE = 1.2  # the most by which a plan has been measured to be too high
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Hardware(NamedTuple):
    devices: int
    on_cpu: bool
    precision: str  # in Lightning's spelling


def hardware_of(config: RunConfig) -> Hardware:
    arguments = trainer_arguments(config)
    accelerator, precision = arguments.get("accelerator", "auto"), arguments["precision"]
    require(
        accelerator in _ACCELERATORS,
        f"trainer.accelerator is {accelerator!r}; it must be one of {', '.join(_ACCELERATORS)}",
    )
    # Lightning checks the other arguments, for one device that does exist.
    here = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "precision": 32}
    alone = dataclasses.replace(
        config, parallel=ParallelConfig(), trainer={**config.trainer, **here}
    )
    make_trainer(alone, Path(), loggers=[])

    has_gpu = torch.cuda.is_available()
    on_cpu = accelerator == "cpu" or (accelerator == "auto" and not has_gpu)
    is_unseen = not (on_cpu or has_gpu) and config.trainer.get("precision", "auto") == "auto"
    if is_unseen:
        precision = automatic_precision(config, torch.device("cuda"))
    elif on_cpu and precision == "16-mixed":  # Lightning's choice
        precision = "bf16-mixed"
    count = _count(arguments.get("devices", "auto"), on_cpu) * arguments.get("num_nodes", 1)
    return Hardware(count, on_cpu, precision)


def _count(devices: Any, on_cpu: bool) -> int:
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
    memory = figures["memory"]
    needed = memory["total"] - (0 if counts_activations else memory["activations"])
    if figures["accelerator"] == "cpu":
        stages = figures["stages"]
        # Other stages of a pipeline take less than the fullest.
        ranks = max(1, figures["devices"] // nodes // len(stages))
        room, holder = min(_host_memory() / ranks, _process_limit()), "this machine"
    elif torch.cuda.is_available():
        room, holder = torch.cuda.get_device_properties(0).total_memory, "a GPU"
    else:
        return None
    if needed <= _OVERESTIMATE * room:
        return None
    remedy = "use a smaller model, or more devices with parallel.tensor or parallel.pipeline"
    if memory["total"] - memory["activations"] < room:
        remedy = "lower data.micro_batch_size, or set model.activation_checkpointing=true"
    return (
        f"a rank needs about {needed / 2**30:,.1f} GiB of memory, and {holder} has "
        f"{room / 2**30:,.1f} GiB for it; {remedy}"
    )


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
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((x for x in limits if x != resource.RLIM_INFINITY), default=float("inf"))

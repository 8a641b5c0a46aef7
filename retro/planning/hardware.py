"""The devices and precision that a run's trainer would have, where they may not be at hand."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import torch

from retro.config import ParallelConfig, RunConfig
from retro.errors import require
from retro.training.trainer import automatic_precision, make_trainer, trainer_arguments

_ACCELERATORS = ("auto", "cpu", "gpu", "cuda")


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

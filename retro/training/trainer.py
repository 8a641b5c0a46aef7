"""A Lightning `Trainer` from a run's settings."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.loggers import Logger

from retro.config import RunConfig
from retro.errors import RetroError, one_line, require, require_known
from retro.ops.hardware import best_device, best_precision
from retro.training.checkpoints import RunCheckpoints
from retro.training.progress import StepProgressBar
from retro.training.strategy import MegatronStrategy

_REPLACED_ARGUMENTS = {
    "accumulate_grad_batches": "data.global_batch_size and data.micro_batch_size",
    "callbacks": "a plain Trainer, as in examples/train_with_lightning.py",
    "default_root_dir": "--out",
    "logger": "logger",
    "plugins": "a plain Trainer, as in examples/train_with_lightning.py",
    "strategy": "parallel.tensor",
}
_LIGHTNING_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}


def make_trainer(config: RunConfig, out: Path, loggers: Sequence[Logger]) -> pl.Trainer:
    """Check the layout and build the trainer. Nothing is written, and no process starts."""
    arguments = _arguments(config)
    callbacks: list[pl.Callback] = []
    if arguments.get("enable_checkpointing") is not False:
        callbacks.append(RunCheckpoints(out / "checkpoints", config.checkpoint))
    if arguments.get("enable_progress_bar") is not False:
        callbacks.append(StepProgressBar())
    is_alone = arguments.get("devices") == arguments.get("num_nodes") == config.parallel.tensor == 1
    with reporting_trainer_errors(TypeError, ValueError):
        trainer = pl.Trainer(
            **arguments,
            strategy="auto" if is_alone else MegatronStrategy(config.parallel.tensor),
            callbacks=callbacks,
            logger=list(loggers),
            default_root_dir=out,
        )
    config.data.micro_batches(config.parallel.data_ranks(trainer.world_size))
    return trainer


@contextmanager
def reporting_trainer_errors(*also: type[Exception]) -> Iterator[None]:
    kinds: tuple[type[Exception], ...] = (MisconfigurationException, *also)
    try:
        yield
    except RetroError:
        raise
    except kinds as error:
        raise RetroError(f"a trainer.* option is wrong: {one_line(error)}") from error


def _arguments(config: RunConfig) -> dict[str, Any]:
    arguments = dict(config.trainer)
    require_known(arguments, inspect.signature(pl.Trainer).parameters, "trainer.")
    for name, replacement in _REPLACED_ARGUMENTS.items():
        require(name not in arguments, f"trainer.{name} is set by retro; use {replacement}")
    # Lightning takes these unchecked, and fails only once training is under way.
    for name in ("max_steps", "log_every_n_steps", "num_nodes"):
        value = arguments.get(name, 1)
        ends_by_epochs = name == "max_steps" and value == -1 and arguments.get("max_epochs")
        require(
            ends_by_epochs or (type(value) is int and value >= 1),
            f"trainer.{name} is {value!r}; it must be a whole number, at least 1",
        )
    interval = arguments.get("val_check_interval")
    require(
        not isinstance(interval, int | float) or interval > 0,
        f"trainer.val_check_interval is {interval}; for no validation use limit_val_batches=0",
    )
    precision = str(arguments.get("precision", "auto"))
    if precision == "auto":
        on_cpu = arguments.get("accelerator") == "cpu"
        precision = best_precision(torch.device("cpu") if on_cpu else best_device())
    return arguments | {"precision": _LIGHTNING_PRECISIONS.get(precision, precision)}

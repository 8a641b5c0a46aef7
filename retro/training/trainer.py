"""A Lightning `Trainer` from a run's settings."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.loggers import Logger

from retro.config import RunConfig
from retro.errors import RetroError, one_line, require, require_known
from retro.ops.hardware import best_device, default_precision
from retro.progress import progress
from retro.training.checkpoints import RunCheckpoints
from retro.training.strategy import MegatronStrategy

_SHOWN = {
    "train_loss": "loss {:.3f}",
    "val_loss": "validation {:.3f}",
    "tokens_per_second": "{:,.0f} tokens/s",
}

_REPLACED_ARGUMENTS = {
    "accumulate_grad_batches": "data.global_batch_size and data.micro_batch_size",
    "callbacks": "a plain Trainer, as in examples/train_with_lightning.py",
    "default_root_dir": "`out`",
    "limit_train_batches": "trainer.max_steps",
    "logger": "logger",
    "overfit_batches": "`data` with a small corpus",
    "plugins": "a plain Trainer, as in examples/train_with_lightning.py",
    "strategy": "parallel.tensor, .pipeline, .context and .sequence",
}
_LIGHTNING_PRECISIONS = {"64": "64-true", "32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}


class StepProgressBar(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        self._bar = progress(
            "Training",
            total=total if 0 < total < float("inf") else None,
            initial=trainer.global_step,
            unit="step",
            disable=not self._enabled,
            delay=0,
        )

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        self._show(trainer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._show(trainer)
        self._bar.close()

    def on_exception(self, *args: Any) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()

    def _show(self, trainer: pl.Trainer) -> None:
        metrics = trainer.progress_bar_metrics
        shown = [form.format(metrics[name]) for name, form in _SHOWN.items() if name in metrics]
        self._bar.set_postfix_str(", ".join(shown), refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)


def make_trainer(config: RunConfig, out: Path, loggers: Sequence[Logger]) -> pl.Trainer:
    """Check the layout and build the trainer. Nothing is written, and no process starts."""
    arguments = trainer_arguments(config)
    saves = arguments.pop("enable_checkpointing", True) is not False
    callbacks: list[pl.Callback] = [RunCheckpoints(out / "checkpoints", config.checkpoint, saves)]
    if arguments.get("enable_progress_bar") is not False:
        callbacks.append(StepProgressBar())
    layout = config.parallel
    is_alone = arguments.get("devices") == arguments.get("num_nodes") == layout.size == 1
    cluster = None if is_alone else _cluster()
    with reporting_trainer_errors(TypeError, ValueError):
        trainer = pl.Trainer(
            **arguments,
            strategy="auto" if is_alone else MegatronStrategy(**layout.to_dict()),
            plugins=cluster,
            callbacks=callbacks,
            enable_checkpointing=False,  # Lightning's own would be pickles
            logger=list(loggers),
            default_root_dir=out,
        )
        if cluster:
            cluster.validate_settings(trainer.num_devices, trainer.num_nodes)
    _, accumulated = config.data.micro_batches(
        layout.data_ranks(trainer.world_size), layout.pipeline
    )
    if isinstance(trainer.val_check_interval, int) and layout.pipeline == 1:
        trainer.val_check_interval *= accumulated  # Lightning counts micro-batches, and we steps
    return trainer


def needs_workers(trainer: pl.Trainer) -> bool:
    """Return whether the trainer has several ranks that no launcher has started."""
    if not isinstance(trainer.strategy, MegatronStrategy):
        return False
    # NVIDIA's containers give the only task of a SLURM job a rank, which misleads Lightning.
    is_alone = all(os.environ.get(name, "1") == "1" for name in ("WORLD_SIZE", "SLURM_NTASKS"))
    cluster = trainer.strategy.cluster_environment
    if cluster and cluster.creates_processes_externally and not is_alone:
        return False
    require(
        trainer.num_nodes == 1,
        f"trainer.num_nodes is {trainer.num_nodes}; start each node's ranks with torchrun or srun",
    )
    return trainer.num_devices > 1


def _cluster() -> SLURMEnvironment | LightningEnvironment | None:
    """Lightning's own choice, except in a SLURM job without torchrun."""
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return None
    if os.environ["SLURM_NTASKS"] == "1":  # which it would take for the only rank
        return LightningEnvironment()
    return SLURMEnvironment(auto_requeue=False)  # which would write a pickle, and resume from it


@contextmanager
def reporting_trainer_errors(*also: type[Exception]) -> Iterator[None]:
    kinds: tuple[type[Exception], ...] = (MisconfigurationException, *also)
    try:
        yield
    except RetroError:
        raise
    except kinds as error:
        raise RetroError(f"a trainer.* option is wrong: {one_line(error)}") from error


def trainer_arguments(config: RunConfig) -> dict[str, Any]:
    """`trainer.*`, checked and in Lightning's spelling."""
    arguments = dict(config.trainer)
    require_known(arguments, inspect.signature(pl.Trainer).parameters, "trainer.")
    for name, replacement in _REPLACED_ARGUMENTS.items():
        require(name not in arguments, f"trainer.{name} is set by retro; use {replacement}")
    _check_values(arguments)
    if config.minutes:
        arguments |= {"max_steps": -1, "max_epochs": arguments.get("max_epochs", -1)}
    precision = str(arguments.get("precision", "auto"))
    if precision == "auto":
        on_cpu = arguments.get("accelerator") == "cpu"
        precision = automatic_precision(config, torch.device("cpu") if on_cpu else best_device())
    return arguments | {"precision": _LIGHTNING_PRECISIONS.get(precision, precision)}


def automatic_precision(config: RunConfig, device: torch.device) -> str:
    """Return what `trainer.precision=auto` stands for on `device`, in Lightning's spelling."""
    precision = default_precision(device, config.model.original_dtype)
    if precision == "16" and config.parallel.tensor * config.parallel.pipeline > 1:
        precision = "32"  # the ranks of one model cannot share a loss scaler
    return _LIGHTNING_PRECISIONS[precision]


def _check_values(arguments: dict[str, Any]) -> None:
    """Lightning takes these unchecked, and goes wrong only once training is under way."""

    def check(name: str, holds: Callable[[Any], object], expected: str) -> None:
        if name in arguments and not holds(value := arguments[name]):
            raise RetroError(f"trainer.{name} is {value!r}; it must be {expected}")

    def is_count(value: Any) -> bool:
        return type(value) is int and value >= 1

    def is_number(value: Any) -> bool:
        return isinstance(value, int | float)

    count, has_epochs = "a whole number, at least 1", arguments.get("max_epochs")
    check("max_steps", lambda value: is_count(value) or (value == -1 and has_epochs), count)
    check("log_every_n_steps", is_count, count)
    check("num_nodes", is_count, count)
    check("max_time", lambda value: not is_number(value), "'DD:HH:MM:SS', in quotes")
    check("gradient_clip_val", lambda value: not is_number(value) or value >= 0, "at least 0")
    check(
        "val_check_interval",
        lambda value: not is_number(value) or value > 0,
        "above 0; for no validation, set trainer.limit_val_batches=0",
    )
    check(
        "check_val_every_n_epoch",
        lambda value: value is None or not is_count(arguments.get("val_check_interval")),
        "null, unless you also set trainer.val_check_interval=null",
    )

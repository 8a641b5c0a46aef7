"""Building a Lightning `Trainer` from a run's settings."""

import inspect
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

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
from retro.parallel import launch
from retro.progress import progress
from retro.training.checkpoints import RunCheckpoints
from retro.training.strategy import MegatronStrategy

_PROGRESS_FORMATS = {
    "train_loss": "loss {:.3f}",
    "val_loss": "validation {:.3f}",
    "tokens_per_second": "{:,.0f} tokens/s",
}

# Arguments of Lightning's that retro sets itself, each with what a user has in its place.
_REPLACED_ARGUMENTS = {
    "accumulate_grad_batches": "data.global_batch_size and data.micro_batch_size",
    "callbacks": "a plain Trainer, as in examples/train_with_lightning.py",
    "default_root_dir": "`out`",
    "limit_train_batches": "trainer.max_steps",
    "logger": "logger",
    "overfit_batches": "`data` with a small corpus",
    "plugins": "a plain Trainer, as in examples/train_with_lightning.py",
    "strategy": "parallel.tensor, .pipeline, .context, .sequence and .shard_weights",
}
_LIGHTNING_PRECISIONS = {"64": "64-true", "32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}


class _StepProgressBar(ProgressBar):
    """One bar for the whole run. Lightning's own counts micro-batches, anew in each epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        steps = trainer.estimated_stepping_batches
        self._bar = progress(
            "Training",
            total=steps if 0 < steps < math.inf else None,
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
        formats = _PROGRESS_FORMATS.items()
        shown = [form.format(metrics[name]) for name, form in formats if name in metrics]
        self._bar.set_postfix_str(", ".join(shown), refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)


class _TorchFlags(NamedTuple):
    """The global switches that `trainer.deterministic` and `trainer.benchmark` set."""

    deterministic: bool
    warn_only: bool
    cudnn_benchmark: bool

    @classmethod
    def current(cls) -> Self:
        return cls(
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.backends.cudnn.benchmark,
        )

    def apply(self) -> None:
        if self != self.current():
            torch.use_deterministic_algorithms(self.deterministic, warn_only=self.warn_only)
            torch.backends.cudnn.benchmark = self.cudnn_benchmark


class Trainer(pl.Trainer):
    """A `Trainer` that leaves the process as it found it, as more runs may follow there."""

    _flags: _TorchFlags

    @classmethod
    def build(cls, **arguments: Any) -> Self:
        """Construct one. Lightning sets its flags at once, and here they wait for `fit`."""
        callers_flags = _TorchFlags.current()
        try:
            trainer = cls(**arguments)
            trainer._flags = _TorchFlags.current()
        finally:
            callers_flags.apply()
        return trainer

    def fit(self, *args: Any, **kwargs: Any) -> None:
        """Train, and then restore the flags, the random state, grad mode and Ctrl-C's handler."""
        callers_flags, on_ctrl_c = _TorchFlags.current(), signal.getsignal(signal.SIGINT)
        device = self.strategy.root_device
        gpus = [device] if device.type == "cuda" else []
        try:
            self._flags.apply()
            with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
                super().fit(*args, **kwargs)
        finally:
            callers_flags.apply()
            if on_ctrl_c is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, on_ctrl_c)


def make_trainer(config: RunConfig, out: Path, loggers: Sequence[Logger]) -> pl.Trainer:
    """Check the layout and build the trainer. Nothing is written, and no process starts."""
    arguments = trainer_arguments(config)
    saves = arguments.pop("enable_checkpointing", True) is not False
    callbacks: list[pl.Callback] = [RunCheckpoints(out / "checkpoints", config.checkpoint, saves)]
    if arguments.get("enable_progress_bar") is not False:
        callbacks.append(_StepProgressBar())
    arguments |= {
        "callbacks": callbacks,
        "enable_checkpointing": False,  # Lightning's own would be pickles
        "logger": list(loggers),
        "default_root_dir": out,
    }
    layout = config.parallel
    with reporting_trainer_errors(TypeError, ValueError):
        is_alone = arguments.get("devices") == arguments.get("num_nodes") == layout.size == 1
        if not is_alone:
            strategy, cluster = MegatronStrategy(**layout.to_dict()), _cluster()
            trainer = Trainer.build(**arguments, strategy=strategy, plugins=cluster)
            if cluster:
                cluster.validate_settings(trainer.num_devices, trainer.num_nodes)
            # "auto" or a list may come to one device, which must not leave a process group behind.
            is_alone = trainer.num_devices == trainer.num_nodes == launch.world_size() == 1
        if is_alone:
            trainer = Trainer.build(**arguments, strategy="auto")
    data_ranks = layout.data_ranks(trainer.world_size)
    _, micro_batches = config.data.micro_batches(data_ranks, layout.pipeline)
    layout.check_micro_batches(micro_batches)
    if isinstance(trainer.val_check_interval, int) and layout.pipeline == 1:
        trainer.val_check_interval *= micro_batches  # users count steps, Lightning micro-batches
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
    """Return the environment of a SLURM job without torchrun. None leaves it to Lightning."""
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return None
    if os.environ["SLURM_NTASKS"] == "1":  # Lightning would take this task for the only rank
        return LightningEnvironment()
    return SLURMEnvironment(auto_requeue=False)  # requeueing would resume from a pickle


@contextmanager
def reporting_trainer_errors(*also: type[Exception]) -> Iterator[None]:
    """Turn Lightning's complaints, and errors of the types `also`, into a `RetroError`."""
    kinds: tuple[type[Exception], ...] = (MisconfigurationException, *also)
    try:
        yield
    except RetroError:
        raise
    except kinds as error:
        raise RetroError(f"a trainer.* option is wrong: {one_line(error)}") from error


def trainer_arguments(config: RunConfig) -> dict[str, Any]:
    """Check the keys `trainer.*`, and return them in Lightning's spelling."""
    arguments = dict(config.trainer)
    require_known(arguments, inspect.signature(pl.Trainer).parameters, "trainer.")
    for name, replacement in _REPLACED_ARGUMENTS.items():
        require(name not in arguments, f"trainer.{name} is set by retro; use {replacement}")
    _check_values(arguments)
    if config.minutes:
        arguments |= {"max_steps": -1, "max_epochs": arguments.get("max_epochs", -1)}
    precision = str(arguments.get("precision", "auto"))
    if precision == "auto":
        if arguments.get("accelerator") == "cpu":
            precision = automatic_precision(config, torch.device("cpu"))
        else:
            precision = automatic_precision(config, best_device())
    return arguments | {"precision": _LIGHTNING_PRECISIONS.get(precision, precision)}


def automatic_precision(config: RunConfig, device: torch.device) -> str:
    """Return what `trainer.precision=auto` stands for on `device`, in Lightning's spelling."""
    precision = default_precision(device, config.model.original_dtype)
    if precision == "16" and config.parallel.splits_weights:
        precision = "32"  # the ranks of one model cannot share a loss scaler
    return _LIGHTNING_PRECISIONS[precision]


def _check_values(arguments: dict[str, Any]) -> None:
    """Refuse values that Lightning accepts, only to go wrong once training is under way."""

    def check(name: str, holds: Callable[[Any], object], expected: str) -> None:
        if name in arguments and not holds(arguments[name]):
            raise RetroError(f"trainer.{name} is {arguments[name]!r}; it must be {expected}")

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

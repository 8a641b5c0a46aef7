"""Measuring training, and writing down what was measured."""

import io
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor

from retro.checkpoint.run_folder import read_metrics
from retro.storage import write_text

COLUMNS = (
    *("step", "train_loss", "val_loss", "val_loss_random"),
    *("learning_rate", "grad_norm", "tokens_per_second", "seconds"),
    *("mfu", "peak_memory_gib"),
)
_ON_PROGRESS_BAR = ("train_loss", "val_loss", "tokens_per_second")


class Meter:
    """The current step's loss, and speed by the wall clock: loading counts, validation does not."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._since: float | None = None
        self._unread_seconds, self._unread_tokens = 0.0, 0
        self._losses: list[Tensor] = []
        self._is_starting_up = False

    def start(self) -> None:
        self._since = time.perf_counter()

    def pause(self) -> None:
        if self._since is not None:
            elapsed = time.perf_counter() - self._since
            self.seconds += 0 if self._is_starting_up else elapsed
            self._unread_seconds += elapsed
        self._since = None

    def _lap(self) -> None:
        self.pause()
        self.start()

    def exclude_next_step(self) -> None:
        """Count it as start-up, which is left out of `seconds`. Its speed is still what it was."""
        self._is_starting_up = True

    def add_loss(self, share: Tensor) -> None:
        self._losses.append(share.detach())

    def end_step(self, tokens: int) -> Tensor:
        """Count the step's tokens, and return this rank's share of its loss."""
        self._lap()
        self._is_starting_up = False
        self._unread_tokens += tokens
        (first, *rest), self._losses = self._losses, []
        return sum(rest, first)

    def read(self) -> dict[str, float]:
        """The speed since the last reading, and the time in all."""
        self._lap()
        speed = self._unread_tokens / self._unread_seconds
        self._unread_seconds, self._unread_tokens = 0.0, 0
        return {"tokens_per_second": speed, "seconds": self.seconds}


def log_metrics(module: pl.LightningModule, metrics: dict[str, float]) -> None:
    """Give metrics that all ranks agree on to callbacks, and to loggers by completed steps."""
    # Lightning numbers a step before it is complete, so during `fit` loggers are told directly.
    is_fitting = module.trainer.state.fn == TrainerFn.FITTING
    for name, value in metrics.items():
        shown, logged = name in _ON_PROGRESS_BAR, False if is_fitting else None
        log = partial(module.log, name, prog_bar=shown, logger=logged, batch_size=1)
        if module.trainer.training:
            # Lightning would put a number on the device, and read it back after every batch.
            log(torch.tensor(value, device="cpu"))
        else:
            log(value, sync_dist=True)
    for logger in module.loggers if is_fitting else []:
        logger.log_metrics(metrics, step=module.global_step)


class MetricsFile(Logger):
    """`metrics.csv`, with one row for each logged step. It is always up to date on disk."""

    name, version = "metrics", 0

    def __init__(self, path: Path) -> None:
        self.path = path
        self._row: dict[str, float] = {}
        self._row_start = 0

    @rank_zero_only
    def continue_from(self, step: int) -> None:
        """Drop the rows after `step`, which a resumed run is about to repeat."""
        rows = [row for row in read_metrics(self.path) if row["step"] <= step]
        write_text(self.path, "".join([",".join(COLUMNS) + "\n", *map(_line, rows)]))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self.path.open("r+", encoding="utf-8") as file:
            if self._row.get("step") != step:
                self._row, self._row_start = {"step": step or 0}, file.seek(0, io.SEEK_END)
            self._row.update(metrics)
            file.seek(self._row_start)  # validation adds to its step's row
            file.write(_line(self._row))

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in the run's `config.yaml`."""


def _line(row: Mapping[str, float]) -> str:
    return ",".join(f"{row[name]:.10g}" if name in row else "" for name in COLUMNS) + "\n"

"""Measuring the loss and speed of training, and logging them to `metrics.csv` and elsewhere."""

import csv
import io
import time
from collections.abc import Mapping, Sequence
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
    """Adds up the current step's loss, and times training by the wall clock.

    Loading batches counts as training time. Validation does not, as the clock is paused for it.
    """

    def __init__(self) -> None:
        self.seconds = 0.0  # of training so far, also before a resume
        self._since: float | None = None
        self._unread_seconds, self._unread_tokens = 0.0, 0
        self._losses: list[Tensor] = []
        self._is_starting_up = False

    def start(self) -> None:
        """Start or restart the clock."""
        self._since = time.perf_counter()

    def pause(self) -> None:
        """Stop the clock, and count the time since it started."""
        if self._since is not None:
            elapsed = time.perf_counter() - self._since
            if not self._is_starting_up:
                self.seconds += elapsed
            self._unread_seconds += elapsed
        self._since = None

    def _lap(self) -> None:
        self.pause()
        self.start()

    def exclude_next_step(self) -> None:
        """Leave the next step out of `seconds`, as start-up. It still counts towards the speed."""
        self._is_starting_up = True

    def add_loss(self, share: Tensor) -> None:
        """Add one micro-batch's share of the step's mean loss."""
        self._losses.append(share.detach())

    def end_step(self, tokens: int) -> Tensor:
        """Count the step's tokens, and return this rank's share of its loss."""
        self._lap()
        self._is_starting_up = False
        self._unread_tokens += tokens
        first, *rest = self._losses
        self._losses = []
        return sum(rest, first)

    def read(self) -> dict[str, float]:
        """Return the speed since the last reading, and the training time so far."""
        self._lap()
        speed = self._unread_tokens / self._unread_seconds
        self._unread_seconds, self._unread_tokens = 0.0, 0
        return {"tokens_per_second": speed, "seconds": self.seconds}


def log_metrics(module: pl.LightningModule, metrics: dict[str, float]) -> None:
    """Give `metrics`, which must be the same on all ranks, to the callbacks and the loggers."""
    # Lightning numbers a step before it is complete, so during `fit` loggers are told directly.
    is_fitting = module.trainer.state.fn == TrainerFn.FITTING
    log = partial(module.log, logger=False if is_fitting else None, batch_size=1)
    for name, value in metrics.items():
        is_shown = name in _ON_PROGRESS_BAR
        if module.trainer.training:
            # Lightning would put a number on the device, and read it back after every batch.
            log(name, torch.tensor(value, device="cpu"), prog_bar=is_shown)
        else:
            log(name, value, prog_bar=is_shown, sync_dist=True)
    if is_fitting:
        for logger in module.loggers:
            logger.log_metrics(metrics, step=module.global_step)


class MetricsFile(Logger):
    """The logger of `metrics.csv`, which has one row for each logged step and is never buffered."""

    name, version = "metrics", 0

    def __init__(self, path: Path, further_columns: Sequence[str] = ()) -> None:
        self.path, self._columns = path, [*COLUMNS, *further_columns]
        self._row: dict[str, float] = {}
        self._row_start = 0

    @rank_zero_only
    def continue_from(self, step: int) -> None:
        """Drop the rows after `step`, which a resumed run is about to repeat."""
        rows = [row for row in read_metrics(self.path) if row["step"] <= step]
        # A corpus that has been renamed keeps its earlier losses under the earlier name.
        self._columns = list(dict.fromkeys([*self._columns, *(x for row in rows for x in row)]))
        header = io.StringIO()
        csv.writer(header, lineterminator="\n").writerow(self._columns)
        write_text(self.path, "".join([header.getvalue(), *map(self._line, rows)]))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self.path.open("r+", encoding="utf-8") as file:
            if self._row.get("step") != step:
                self._row, self._row_start = {"step": step or 0}, file.seek(0, io.SEEK_END)
            self._row.update(metrics)
            file.seek(self._row_start)  # validation adds to its step's row
            file.write(self._line(self._row))

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Write nothing, as the run's `config.yaml` has the settings."""

    def _line(self, row: Mapping[str, float]) -> str:
        return ",".join(f"{row[name]:.10g}" if name in row else "" for name in self._columns) + "\n"

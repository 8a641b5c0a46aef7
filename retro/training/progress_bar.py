"""A progress bar over the steps of the whole run, on standard error."""

from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar

from retro.progress import progress

_SHOWN = {
    "train_loss": "loss {:.3f}",
    "val_loss": "validation {:.3f}",
    "tokens_per_second": "{:,.0f} tokens/s",
}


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

"""Saving and resuming a run. Lightning's own state is not stored, as it follows from the step."""

import shutil
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from retro.checkpoint.training_state import TrainingState
from retro.config import CheckpointConfig
from retro.errors import require
from retro.training.module import RetroModule, parameter_names
from retro.training.strategy import groups_of


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (path for path in folder.glob("step-*") if path.name[5:].isdigit())
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


class RunCheckpoints(pl.Callback):
    """Starts from the newest checkpoint in `folder`, and adds one now and then, and at the end."""

    def __init__(self, folder: Path, config: CheckpointConfig, saves: bool) -> None:
        self.folder, self.config, self.saves = folder, config, saves
        self._staging = folder.with_name(".checkpoint.partial")  # so `folder` has only whole ones
        self._saved_step = 0

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if found := checkpoints_in(self.folder):
            assert isinstance(pl_module, RetroModule)
            self._restore(trainer, pl_module, TrainingState.read(found[-1]))

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
        # Saving before the next step, and not after this one, lets validation reach the log first.
        if trainer.global_step % self.config.every_n_steps == 0:
            self._save(trainer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._save(trainer)

    def _restore(self, trainer: pl.Trainer, module: RetroModule, state: TrainingState) -> None:
        (optimizer,) = trainer.optimizers
        stored = optimizer.state_dict()
        numbered = enumerate(parameter_names(stored))
        stored["state"] = {
            i: state.optimizer[name] for i, name in numbered if name in state.optimizer
        }
        checkpoint: dict[str, Any] = {
            "state_dict": state.weights,
            "optimizer_states": [stored],
            "seconds": state.seconds,
        }
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        optimizer.load_state_dict(stored)
        if state.loss_scaler:
            trainer.precision_plugin.load_state_dict(state.loss_scaler)

        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = state.step
        loop.batch_progress.total.ready = state.step * trainer.accumulate_grad_batches
        trainer.should_stop = state.step >= trainer.estimated_stepping_batches
        self._saved_step = state.step

    def _save(self, trainer: pl.Trainer) -> None:
        step, module = trainer.global_step, trainer.lightning_module
        # Data-parallel replicas are equal, so the first one speaks for all.
        if step == self._saved_step or not self.saves or groups_of(trainer).data.rank:
            return
        self._saved_step = step
        stored = trainer.optimizers[0].state_dict()
        checkpoint: dict[str, Any] = {
            "state_dict": module.state_dict(),
            "optimizer_states": [stored],
        }
        module.on_save_checkpoint(checkpoint)
        require(
            all(weight.isfinite().all() for weight in checkpoint["state_dict"].values()),
            f"the weights are not finite at step {step}; train anew with a lower optimizer.lr",
        )
        if not trainer.is_global_zero:
            return
        names = parameter_names(stored)
        TrainingState(
            step=step,
            seconds=checkpoint["seconds"],
            weights=checkpoint["state_dict"],
            optimizer={names[index]: state for index, state in stored["state"].items()},
            loss_scaler=trainer.precision_plugin.state_dict() or None,
        ).write(self.folder / f"step-{step:08d}", self._staging)
        for outdated in checkpoints_in(self.folder)[: -self.config.keep]:
            shutil.rmtree(outdated.rename(self._staging))

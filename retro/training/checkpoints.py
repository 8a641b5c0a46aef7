"""Saving and resuming a run. Lightning's own state is not stored, as it follows from the step."""

import itertools
import logging
import signal
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from retro.checkpoint.region import Region
from retro.checkpoint.run_folder import RunRecord, checkpoints_in, step_of
from retro.checkpoint.training_state import Checkpoint, CheckpointRecord, damage_in
from retro.checkpoint.writer import CheckpointWriter
from retro.config import CheckpointConfig
from retro.errors import RetroError, require
from retro.parallel.collectives import all_gather_object
from retro.parallel.sharding import local, owned_parameter_names, shardings_of
from retro.training.interrupts import AbortedByCtrlC, Interrupts, StoppedBySignal
from retro.training.metrics import MetricsFile
from retro.training.module import RetroModule
from retro.training.optimizer import holds_state, named_state, parameter_names
from retro.training.strategy import groups_of, host_group_of

log = logging.getLogger(__name__)

_LARGEST_WEIGHT = 1e6  # far above any that has learned something


class RunCheckpoints(pl.Callback):
    """Starts from the newest sound checkpoint in `folder`, and adds one now and then.

    Training waits only while its state is copied, and a thread then writes the copy. It also saves
    at the end, and after the step in which any rank gets SIGTERM or Ctrl-C.
    """

    def __init__(self, folder: Path, config: CheckpointConfig, saves: bool) -> None:
        self.folder, self.config, self.saves = folder, config, saves
        self._saved_step = 0
        self._writer: CheckpointWriter | None = None
        self.interrupts = Interrupts(saves)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Find the checkpoint to resume from, before the module draws any weights."""
        assert isinstance(pl_module, RetroModule)
        self.interrupts.catch_ctrl_c(trainer)
        # The folder exists, but a network file system may have cached that it did not.
        self.folder.mkdir(parents=True, exist_ok=True)
        record = RunRecord.read(self.folder.parent) if trainer.is_global_zero else None
        self._run, *_ = all_gather_object(record, host_group_of(trainer))
        self._resumed = self._newest_sound(trainer)
        pl_module.resumes = self._resumed is not None
        self._writer = CheckpointWriter(self.folder, self.config.keep, host_group_of(trainer))

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Resume, if there is a checkpoint."""
        self.interrupts.listen(trainer)
        if self._resumed:
            if trainer.is_global_zero:
                log.info("Resuming from %s", self._resumed)
            assert isinstance(pl_module, RetroModule)
            self._restore(trainer, pl_module, Checkpoint(self._resumed))
        for logger in trainer.loggers:
            if isinstance(logger, MetricsFile):
                logger.continue_from(trainer.global_step)
        self._first_step = trainer.global_step

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Save and stop between steps. Doing it here lets validation reach the log first."""
        if batch_idx % trainer.accumulate_grad_batches:  # in the midst of a step
            return
        assert self._writer is not None
        received = self.interrupts.received
        has_cause = bool(received) or self._writer.has_failed
        if trainer.strategy.reduce_boolean_decision(has_cause, all=False):
            self._save(trainer, in_background=False)
            raise StoppedBySignal(received or signal.SIGTERM)
        if trainer.global_step % self.config.every_n_steps == 0:
            self._save(trainer, self.config.background)
        if trainer.global_step == self._first_step + 1 and self._will_save_in_background(trainer):
            self._writer.reserve(_regions_to_write(trainer))  # the optimizer now has its state

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert isinstance(pl_module, RetroModule)
        pl_module.check_last_step(next(iter(trainer.train_dataloader or ())).inputs)
        self._save(trainer, in_background=False)

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        if self._writer:
            self._writer.close(at_once=isinstance(exception, AbortedByCtrlC))

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._writer:
            self._writer.close()

    def _newest_sound(self, trainer: pl.Trainer) -> Path | None:
        """Return the newest checkpoint that passes its checks, and move newer ones aside."""
        damaged: dict[Path, str] = {}
        world = host_group_of(trainer)
        # Take the first rank's listing, as the others' may lag behind on a shared file system.
        names, *_ = all_gather_object([path.name for path in checkpoints_in(self.folder)], world)
        for path in (self.folder / name for name in reversed(names)):
            if damage := damage_in(path, world, step_of(path)):
                damaged[path] = damage
                continue
            if trainer.is_global_zero:
                for newer, damage in damaged.items():
                    aside = self._set_aside(newer)
                    log.warning("%s is damaged (%s); it is now %s", newer, damage, aside)
            return path
        if damaged:
            path, damage = next(iter(damaged.items()))
            raise RetroError(
                f"{path} is damaged ({damage}), and no sound checkpoint is older; restore it, or "
                "choose another `out`"
            )
        return None

    def _set_aside(self, checkpoint: Path) -> Path:
        """Move `checkpoint` to `damaged/`, so that a new one can take its name."""
        folder = self.folder.with_name("damaged")
        folder.mkdir(exist_ok=True)
        paths = (folder / f"{checkpoint.name}.{number}" for number in itertools.count(1))
        return checkpoint.rename(next(path for path in paths if not path.exists()))

    def _restore(self, trainer: pl.Trainer, module: RetroModule, stored: Checkpoint) -> None:
        """Load the weights and the optimizer's state, and move Lightning to the stored step."""
        (optimizer,) = trainer.optimizers
        progress = stored.record
        assert self._run is not None
        was_extended = self._run.model_step not in (None, progress.step)
        require(
            not (was_extended and 0 < trainer.max_steps < progress.step),
            f"{self.folder.parent} has gone on to step {progress.step}, past trainer.max_steps and "
            f"its finished model; give trainer.max_steps={progress.step} or more to replace that",
        )
        parameters, shardings = dict(module.named_parameters()), shardings_of(module)
        state = optimizer.state_dict()
        for index, name in enumerate(parameter_names(state)):
            parameter, sharding = parameters[name], shardings.get(name)
            stored.read_into(parameter, name, sharding)
            if not holds_state(optimizer, parameter):
                continue
            if moments := stored.read_state(name, parameter, sharding):
                state["state"][index] = moments
        optimizer.load_state_dict(state)
        module.meter.seconds = progress.seconds
        if progress.loss_scaler:
            trainer.precision_plugin.load_state_dict(progress.loss_scaler)

        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = progress.step
        loop.batch_progress.total.ready = progress.step * trainer.accumulate_grad_batches
        trainer.should_stop = module.is_finished()
        self._saved_step = progress.step

    def _will_save_in_background(self, trainer: pl.Trainer) -> bool:
        """Return whether the first such save is still to come."""
        steps_to_save = -trainer.global_step % self.config.every_n_steps
        ends_first = 0 < trainer.max_steps <= trainer.global_step + steps_to_save
        return self.saves and self.config.background and steps_to_save > 0 and not ends_first

    def _save(self, trainer: pl.Trainer, in_background: bool) -> None:
        step, module = trainer.global_step, trainer.lightning_module
        assert isinstance(module, RetroModule)
        assert self._run is not None
        assert self._writer is not None
        self._writer.wait()  # first, so that all ranks raise any error of its at the same step
        if step == self._saved_step or not self.saves:
            return
        self._saved_step = step
        require(
            trainer.strategy.reduce_boolean_decision(_has_sound_weights(module)),
            f"the weights have diverged at step {step}; train anew with a lower optimizer.lr",
        )
        record = CheckpointRecord(
            step,
            module.meter.seconds,
            trainer.precision_plugin.state_dict() or None,
            self._run.model,
            self._run.frozen_base,
            module.recipe(),
        )
        save = self._writer.start if in_background else self._writer.write
        save(record, module.tokenizer, _regions_to_write(trainer))


def _has_sound_weights(module: RetroModule) -> bool:
    weights = (local(x) for x in module.parameters())
    extremes = [extreme for x in weights if x.numel() for extreme in x.aminmax()]
    return bool((torch.stack(extremes).abs() < _LARGEST_WEIGHT).all())


def signal_received(trainer: pl.Trainer) -> int | None:
    """Return the signal that any rank has received while it trained. All ranks must call this."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    (checkpoints,) = (x for x in callbacks if isinstance(x, RunCheckpoints))
    signals = all_gather_object(checkpoints.interrupts.received, host_group_of(trainer))
    return next(filter(None, signals), None)


def _regions_to_write(trainer: pl.Trainer) -> dict[str, Region]:
    """Return this rank's part of a checkpoint.

    A weight is written by the replica that has its optimizer state. A frozen base is left out, as a
    resumed run loads it from where it came.
    """
    module, (optimizer,) = trainer.lightning_module, trainer.optimizers
    names = owned_parameter_names(module, groups_of(trainer)) & set(
        parameter_names(optimizer.state_dict())
    )
    weights = ((name, x) for name, x in module.named_parameters() if holds_state(optimizer, x))
    shardings, regions = shardings_of(module), {}
    for key, tensor in itertools.chain(weights, named_state(optimizer.state_dict())):
        if (name := key.partition("/")[0]) in names:
            regions[key] = Region.of(tensor, shardings.get(name))
    return regions

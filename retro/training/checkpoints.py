"""Saving and resuming a run. Lightning's own state is not stored, as it follows from the step."""

import itertools
import logging
import os
import signal
import threading
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from retro.checkpoint.run_folder import RunRecord, checkpoints_in, step_of
from retro.checkpoint.training_state import (
    Checkpoint,
    CheckpointRecord,
    damage_in,
    delete_checkpoint,
    write_checkpoint,
)
from retro.config import CheckpointConfig
from retro.errors import RetroError, require
from retro.parallel.collectives import all_gather_object
from retro.parallel.sharding import owned_parameter_names, shardings_of
from retro.training.metrics import MetricsFile
from retro.training.module import RetroModule
from retro.training.optimizer import holds_state, named_state, parameter_names
from retro.training.strategy import groups_of, host_group_of

log = logging.getLogger(__name__)

_LARGEST_WEIGHT = 1e6  # far above any that has learned something


class StoppedBySignal(SystemExit):
    """Training has saved and stopped, because of SIGTERM or Ctrl-C."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number


class AbortedByCtrlC(SystemExit):
    """Training stops without saving. Lightning would turn `KeyboardInterrupt` into `exit(1)`."""


class _Interrupts:
    """Notes SIGTERM and Ctrl-C, so that training can stop between two steps.

    `trainer.py` puts the caller's own handlers back when training ends.
    """

    def __init__(self, saves: bool) -> None:
        self._verb = b"Saving" if saves else b"Stopping"
        self.received: int | None = None
        self._can_save = self._is_first_rank = self._is_alone = False

    def catch_ctrl_c(self, trainer: pl.Trainer) -> None:
        """Take Ctrl-C from Lightning, which would save nothing and exit with status 1."""
        self._is_first_rank, self._is_alone = trainer.is_global_zero, trainer.world_size == 1
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._on_ctrl_c)

    def listen(self, trainer: pl.Trainer) -> None:
        """Note any signal from now on, and go on with the step."""
        self._can_save = True
        # Lightning's own handler would stop ranks at different moments, and communicate in the
        # midst of whatever they were doing.
        trainer._signal_connector._sigterm_notifier_fn = self._note  # type: ignore[method-assign]

    def _note(self, signum: Any, _: Any) -> None:
        self.received = self.received or signum

    def _on_ctrl_c(self, signum: int, frame: Any) -> None:
        is_second = self.received == signal.SIGINT
        if is_second and not self._is_alone:  # an exception might wait for the other ranks
            os._exit(128 + signum)  # a checkpoint appears whole or not at all
        if is_second or not self._can_save:
            raise AbortedByCtrlC(128 + signum)
        self.received = signum
        if self._is_first_rank:  # not through sys.stderr, whose write this may have interrupted
            os.write(2, b"\n%s after this step; press Ctrl-C again to stop at once\n" % self._verb)


class RunCheckpoints(pl.Callback):
    """Starts from the newest sound checkpoint in `folder`, and adds one now and then.

    It also saves at the end, and after the step in which any rank gets SIGTERM or Ctrl-C.
    """

    def __init__(self, folder: Path, config: CheckpointConfig, saves: bool) -> None:
        self.folder, self.config, self.saves = folder, config, saves
        self._saved_step = 0
        self.interrupts = _Interrupts(saves)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.interrupts.catch_ctrl_c(trainer)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Resume from the newest sound checkpoint, if there is one."""
        self.interrupts.listen(trainer)
        # The folder exists, but a network file system may have cached that it did not.
        self.folder.mkdir(parents=True, exist_ok=True)
        record = RunRecord.read(self.folder.parent) if trainer.is_global_zero else None
        self._run, *_ = all_gather_object(record, host_group_of(trainer))
        if path := self._newest_sound(trainer):
            if trainer.is_global_zero:
                log.info("Resuming from %s", path)
            assert isinstance(pl_module, RetroModule)
            self._restore(trainer, pl_module, Checkpoint(path))
        for logger in trainer.loggers:
            if isinstance(logger, MetricsFile):
                logger.continue_from(trainer.global_step)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Save and stop between steps. Doing it here lets validation reach the log first."""
        if batch_idx % trainer.accumulate_grad_batches:  # in the midst of a step
            return
        received = self.interrupts.received
        must_stop = trainer.strategy.reduce_boolean_decision(bool(received), all=False)
        if must_stop or trainer.global_step % self.config.every_n_steps == 0:
            self._save(trainer)
        if must_stop:
            raise StoppedBySignal(received or signal.SIGTERM)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert isinstance(pl_module, RetroModule)
        pl_module.check_last_step(next(iter(trainer.train_dataloader or ())).inputs)
        self._save(trainer)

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
            with torch.no_grad():
                parameter.copy_(stored.read(name, parameter, sharding))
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

    def _save(self, trainer: pl.Trainer) -> None:
        step, module = trainer.global_step, trainer.lightning_module
        if step == self._saved_step or not self.saves:
            return
        assert isinstance(module, RetroModule)
        self._saved_step = step
        is_sound = all((weight.abs() < _LARGEST_WEIGHT).all() for weight in module.parameters())
        require(
            trainer.strategy.reduce_boolean_decision(is_sound),
            f"the weights have diverged at step {step}; train anew with a lower optimizer.lr",
        )
        assert self._run is not None
        loss_scaler = trainer.precision_plugin.state_dict() or None
        write_checkpoint(
            self.folder / f"step-{step:08d}",
            CheckpointRecord(
                step,
                module.meter.seconds,
                loss_scaler,
                self._run.model,
                self._run.frozen_base,
                module.recipe(),
            ),
            module.tokenizer,
            _tensors_to_write(trainer, module),
            shardings_of(module),
            host_group_of(trainer),
        )
        if trainer.is_global_zero:
            for outdated in checkpoints_in(self.folder)[: -self.config.keep]:
                delete_checkpoint(outdated)


def signal_received(trainer: pl.Trainer) -> int | None:
    """Return the signal that any rank has received while it trained. All ranks must call this."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    (checkpoints,) = (x for x in callbacks if isinstance(x, RunCheckpoints))
    signals = all_gather_object(checkpoints.interrupts.received, host_group_of(trainer))
    return next(filter(None, signals), None)


def _tensors_to_write(trainer: pl.Trainer, module: RetroModule) -> dict[str, torch.Tensor]:
    """Return this rank's part of a checkpoint.

    A weight is written by the replica that has its optimizer state. A frozen base is left out, as a
    resumed run loads it from where it came.
    """
    (optimizer,) = trainer.optimizers
    names = owned_parameter_names(module, groups_of(trainer)) & set(
        parameter_names(optimizer.state_dict())
    )
    weights = ((name, x) for name, x in module.named_parameters() if holds_state(optimizer, x))
    tensors = itertools.chain(weights, named_state(optimizer.state_dict()))
    return {key: tensor for key, tensor in tensors if key.partition("/")[0] in names}

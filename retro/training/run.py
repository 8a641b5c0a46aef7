"""A run: a folder that training fills, and from which it resumes."""

import dataclasses
import logging
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.exceptions import SIGTERMException

from retro.checkpoint.model_folder import ModelFolder
from retro.checkpoint.training_state import checkpoints_in
from retro.config import RunConfig
from retro.data.corpus import Corpus
from retro.data.spool import Spool, spooled
from retro.errors import require
from retro.model.loading import outline
from retro.parallel.groups import Groups
from retro.retrieval.database import Database
from retro.storage import Format, is_vacant, locked, nearest_folder, staged_folder, write_text
from retro.training.data import RetroDataModule
from retro.training.metrics import MetricsFile
from retro.training.module import RetroModule
from retro.training.trainer import make_trainer, reporting_trainer_errors

log = logging.getLogger(__name__)

RUN_FORMAT = Format("run", "run.json", 1, made_by="retro train")


def train(
    config: RunConfig,
    database: Database,
    out: Path,
    corpus: Corpus | None = None,
    loggers: Sequence[Logger] = (),
    logger_settings: object = None,
    initial: ModelFolder | None = None,
) -> None:
    """Train on `corpus`, or else on the database's training split, and write `out/model`.

    The model is a new one, unless it starts from the weights of `initial`.
    """
    trainer = make_trainer(config, out, [MetricsFile(out / "metrics.csv"), *loggers])
    data = RetroDataModule(database, config.data, config.seed)
    if initial:  # whose shards are loaded once the ranks have their places
        initial.load_into(outline(config.model, Groups()), device="meta")
    model = dataclasses.replace(initial, config=config.model) if initial else config.model
    module = RetroModule(model, config.optimizer, seed=config.seed, compile=config.compile)
    with ExitStack() as stack:
        # The other ranks touch the folder only after the first has joined their process group.
        if trainer.is_global_zero:
            stack.enter_context(_opened_run(out, config, data, corpus, initial))
            places = {"db": str(database.path), "init": str(initial.path) if initial else None}
            resolved = {**places, "logger": logger_settings, **config.to_dict()}
            write_text(out / "config.yaml", yaml.safe_dump(resolved, sort_keys=False))
        data.joined_text = out / "text" if corpus else None
        try:
            with reporting_trainer_errors():
                trainer.fit(module, datamodule=data)
        except SIGTERMException:  # which would exit with the status of success
            if trainer.is_global_zero:
                log.warning("Stopped at step %d; repeat the command to resume", trainer.global_step)
            if trainer.local_rank:  # were it to fail, its launcher would kill the first rank
                return
            raise SystemExit(128 + signal.SIGTERM) from None
        module.model.save_pretrained(out / "model")
        trainer.strategy.barrier()  # so that no replica ends before the model is written
        if trainer.is_global_zero:
            log.info("Saved %s after %d steps", out / "model", trainer.global_step)


@contextmanager
def _opened_run(
    out: Path,
    config: RunConfig,
    data: RetroDataModule,
    corpus: Corpus | None,
    initial: ModelFolder | None,
) -> Iterator[None]:
    """Make the run's folder, or check that it holds this very run, and lock it."""
    RUN_FORMAT.require_room(out)
    with ExitStack() as stack:
        text = stack.enter_context(spooled(corpus, nearest_folder(out))) if corpus else None
        identity = {
            "db": data.database.fingerprint,
            "--data": text.fingerprint if text else None,
            "--init": initial.fingerprint() if initial else None,
            **config.identity(),
        }
        if is_vacant(out):
            _create(out, identity, config, data, text)
        elif changed := _first_change(RUN_FORMAT.read(out), identity):
            require(
                not checkpoints_in(out / "checkpoints") and not (out / "model").exists(),
                f"cannot resume {out}: {changed}; restore it, or choose another --out",
            )
            with locked(out):  # it stopped before it had anything to lose
                shutil.rmtree(out / "text", ignore_errors=True)
                _create(out, identity, config, data, text)
    require(
        checkpoints_in(out / "checkpoints") or not (out / "model").exists(),
        f"{out} has a finished model and no checkpoint to resume from; choose another --out",
    )
    with locked(out):
        yield


def _create(
    out: Path,
    identity: dict[str, Any],
    config: RunConfig,
    data: RetroDataModule,
    text: Spool | None,
) -> None:
    with staged_folder(out) as staging:
        if text:
            data.joined_text = staging / "text"
            data.database.join(text, data.joined_text)
        data.training_sequences(config.model)  # refuses what cannot be trained on
        RUN_FORMAT.write(staging, identity)
    (out / "checkpoints").mkdir(exist_ok=True)


def _first_change(stored: dict[str, Any], identity: dict[str, Any]) -> str | None:
    for key, value in ({"--init": None} | stored).items():
        if identity.get(key) != value:
            if key == "--init":
                return f"it began with {'another' if value else 'no'} --init"
            if key in ("db", "--data"):
                return f"{key} holds other text than the run began with"
            return f"{key} was {value!r} and is now {identity.get(key)!r}"
    return None

"""A run: a folder that training fills, and from which it resumes."""

import dataclasses
import logging
import os
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.exceptions import SIGTERMException

from retro.checkpoint.stored_model import StoredModel
from retro.checkpoint.training_state import checkpoints_in
from retro.config import RunConfig
from retro.config.run import default_identity
from retro.data.corpus import Corpus
from retro.data.pairs import Pair
from retro.data.spool import Spool, spooled
from retro.errors import require
from retro.model.loading import check_weights
from retro.model.retrofit import Retrofitted
from retro.retrieval.database import Database
from retro.retrieval.pairs import PairSequences
from retro.storage import (
    Format,
    fingerprint,
    is_vacant,
    locked,
    nearest_folder,
    staged_folder,
    write_text,
)
from retro.training.apex import check_apex
from retro.training.data import BatchingDataModule, PairsDataModule, RetroDataModule
from retro.training.metrics import MetricsFile
from retro.training.module import RetroModule
from retro.training.trainer import make_trainer, reporting_trainer_errors

log = logging.getLogger(__name__)

_MATCHES_ANSWER_POORLY = (
    "Match attention continues text, and answers questions poorly; start from retro retrofit, or "
    "set model.match_attention=false model.match_bias=true model.shifted_keys=true"
)

RUN_FORMAT = Format("run", "run.json", 1, made_by="retro train")


def train(
    config: RunConfig,
    database: Database | None,
    out: Path,
    material: Corpus | list[Pair] | None = None,
    loggers: Sequence[Logger] = (),
    logger_settings: object = None,
    initial: StoredModel | None = None,
) -> None:
    """Train on `material`, or else on the database's training split, and write `out/model`.

    The model is a new one, unless it starts from the weights of `initial`.
    """
    trainer = make_trainer(config, out, [MetricsFile(out / "metrics.csv"), *loggers])
    check_apex(trainer, optimizer=config.optimizer.apex, norms=config.apex_norms)
    if config.compile is True and trainer.strategy.root_device.type == "cpu":
        compiler = os.environ.get("CXX", "g++")  # as Inductor chooses it
        require(shutil.which(compiler), f"compile=true needs {compiler}; install it, or set CXX")
    corpus = material if isinstance(material, Corpus) else None
    data = _data_module(config, database, material, initial)
    model = _starting_weights(initial, config) if initial else config.model
    module = RetroModule(
        model,
        config.optimizer,
        seed=config.seed,
        compile=config.compile,
        apex_norms=config.apex_norms,
        minutes=config.minutes,
    )
    with ExitStack() as stack:
        # The other ranks touch the folder only after the first has joined their process group.
        if trainer.is_global_zero:
            stack.enter_context(_opened_run(out, config, data, corpus, initial))
            if material:
                kind = "text" if corpus else "prompts with completions"
                log.info("Reading --data as %s", kind)
            if isinstance(material, list) and config.data.neighbor_dropout:
                log.warning("Some answers will lack their passages; set data.neighbor_dropout=0")
            if isinstance(material, list) and config.model.match_attention:
                log.warning(_MATCHES_ANSWER_POORLY)
            if config.minutes:
                log.info("Training for %g minutes, in place of trainer.max_steps", config.minutes)
            places = {"db": database and str(database.path), "init": initial and initial.name}
            resolved = {**places, "logger": logger_settings, **config.to_dict()}
            write_text(out / "config.yaml", yaml.safe_dump(resolved, sort_keys=False))
        if corpus and isinstance(data, RetroDataModule):
            data.joined_text = out / "text"
        try:
            with reporting_trainer_errors():
                trainer.fit(module, datamodule=data)
        except SIGTERMException:  # which would exit with the status of success
            if trainer.is_global_zero:
                log.warning("Stopped at step %d; repeat the command to resume", trainer.global_step)
            if trainer.local_rank:  # were it to fail, its launcher would kill the first rank
                return
            raise SystemExit(128 + signal.SIGTERM) from None
        if initial and (isinstance(model, Retrofitted) or config.optimizer.freezes_base):
            # The base reads as far as it did, so both are scored in the same windows.
            length = max(initial.config.sequence_length, config.model.sequence_length)
            module.model.config = dataclasses.replace(config.model, sequence_length=length)
        module.model.save_pretrained(out / "model")
        trainer.strategy.barrier()  # so that no replica ends before the model is written
        if trainer.is_global_zero:
            log.info("Saved %s after %d steps", out / "model", trainer.global_step)
            if config.minutes and trainer.global_step <= config.optimizer.warmup_steps:
                log.warning("The time ran out during the warm-up; lower optimizer.warmup_steps")


def _data_module(
    config: RunConfig,
    database: Database | None,
    material: Corpus | list[Pair] | None,
    initial: StoredModel | None,
) -> BatchingDataModule:
    if isinstance(material, list):
        tokenizer = initial.tokenizer if initial else None
        pairs = PairSequences(material, config.model, tokenizer, database)
        return PairsDataModule(pairs, config.data, config.seed)
    assert database is not None, "only pairs do without one"
    return RetroDataModule(database, config.data, config.seed)


def _starting_weights(initial: StoredModel, config: RunConfig) -> StoredModel:
    """They are checked now, and their shards loaded once the ranks have their places."""
    check_weights(initial)
    if config.model.retrieves and not initial.config.retrieves:
        return Retrofitted(initial.name, config.model, initial.tokenizer, initial, config.seed)
    return dataclasses.replace(initial, config=config.model)


@contextmanager
def _opened_run(
    out: Path,
    config: RunConfig,
    data: BatchingDataModule,
    corpus: Corpus | None,
    initial: StoredModel | None,
) -> Iterator[None]:
    """Make the run's folder, or check that it holds this very run, and lock it."""
    RUN_FORMAT.require_room(out)
    with ExitStack() as stack:
        text = stack.enter_context(spooled(corpus, nearest_folder(out))) if corpus else None
        identity = {
            "db": data.database and data.database.fingerprint,
            "--data": text.fingerprint if text else _pairs_fingerprint(data),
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


def _pairs_fingerprint(data: BatchingDataModule) -> str | None:
    if not isinstance(data, PairsDataModule):
        return None
    return fingerprint(*((x.prompt, x.completion, x.contexts) for x in data.pairs.pairs))


def _create(
    out: Path,
    identity: dict[str, Any],
    config: RunConfig,
    data: BatchingDataModule,
    text: Spool | None,
) -> None:
    with staged_folder(out) as staging:
        if text and isinstance(data, RetroDataModule):
            data.joined_text = staging / "text"
            data.database.join(text, data.joined_text)
        data.training_sequences(config.model)  # refuses what cannot be trained on
        RUN_FORMAT.write(staging, identity)
    (out / "checkpoints").mkdir(exist_ok=True)


def _first_change(stored: dict[str, Any], identity: dict[str, Any]) -> str | None:
    for key, value in ({"--init": None, **stored} | default_identity() | stored).items():
        if identity.get(key) != value:
            if key == "--init":
                return f"it began with {'another' if value else 'no'} --init"
            if key in ("db", "--data"):
                return f"{key} holds other text than the run began with"
            return f"{key} was {value!r} and is now {identity.get(key)!r}"
    return None

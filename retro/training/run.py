"""Training into a run's folder, from the start or from its newest checkpoint."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import pytorch_lightning as pl
import yaml
from pytorch_lightning.loggers import Logger

from retro.checkpoint.run_folder import RunFolder, RunRecord
from retro.checkpoint.stored_model import StoredModel
from retro.config import RunConfig
from retro.corpus.corpus import Corpus
from retro.corpus.pairs import Pair
from retro.datasets.pairs import PairDataset
from retro.errors import require
from retro.model.loading import check_weights
from retro.model.retrofit import Retrofitted
from retro.retrieval.database import Database
from retro.storage import write_text
from retro.training.apex import check_apex
from retro.training.checkpoints import StoppedBySignal
from retro.training.data import BatchingDataModule, PairsDataModule, RetroDataModule
from retro.training.metrics import MetricsFile
from retro.training.module import RetroModule
from retro.training.run_start import RunOrigin, RunStart, final_config
from retro.training.trainer import make_trainer, reporting_trainer_errors

log = logging.getLogger(__name__)

_MATCHES_ANSWER_POORLY = (
    "Match attention continues text, and answers questions poorly; start from `retro.retrofit`, or "
    "from model=pairs"
)


def train(
    config: RunConfig,
    database: Database | None,
    out: Path,
    origin: RunOrigin,
    material: Corpus | list[Pair] | None = None,
    loggers: Sequence[Logger] = (),
    initial: StoredModel | None = None,
) -> None:
    """Train on `material`, or else on the database's training split, and write `out/model`.

    The model is a new one, unless it starts from the weights of `initial`.
    """
    run = RunFolder(out)
    trainer = make_trainer(config, out, [MetricsFile(out / "metrics.csv"), *loggers])
    check_apex(trainer, optimizer=config.optimizer.apex, norms=config.apex_norms)
    if config.compile is True and trainer.strategy.root_device.type == "cpu":
        compiler = os.environ.get("CXX", "g++")  # as Inductor chooses it
        require(shutil.which(compiler), f"compile=true needs {compiler}; install it, or set CXX")
    corpus = material if isinstance(material, Corpus) else None
    data = _data_module(config, database, material, initial)
    module = RetroModule(
        _starting_weights(initial, config) if initial else config.model,
        config.optimizer,
        seed=config.seed,
        compile=config.compile,
        apex_norms=config.apex_norms,
        minutes=config.minutes,
    )
    with ExitStack() as stack:
        # The other ranks write to the folder only after the first has joined their process group.
        if trainer.is_global_zero:
            stack.enter_context(RunStart(run, config, origin, data, corpus, initial).opened())
            _announce(config, origin, material)
            places = {"db": database and str(database.path), "init": origin.init}
            resolved = {**places, "logger": origin.logger, **config.to_dict()}
            write_text(run.settings, yaml.safe_dump(resolved, sort_keys=False))
        if corpus and isinstance(data, RetroDataModule):
            data.joined_text = run.text
        if _fit(trainer, module, data, config.trainer.get("enable_checkpointing", True)):
            module.model.config = final_config(config, initial)
            _save_model(run, trainer, module, config)


def _announce(config: RunConfig, origin: RunOrigin, material: Corpus | list[Pair] | None) -> None:
    if origin.superseded:
        log.info("Later overrides replace %s", " ".join(origin.superseded))
    has_pairs = isinstance(material, list)
    if material:
        log.info("Reading `data` as %s", "prompts with completions" if has_pairs else "text")
    if has_pairs and config.data.neighbor_dropout:
        log.warning("Some answers will lack their passages; set data.neighbor_dropout=0")
    if has_pairs and config.model.match_attention:
        log.warning(_MATCHES_ANSWER_POORLY)
    if config.minutes:
        log.info("Training for %g minutes, in place of trainer.max_steps", config.minutes)


def _fit(trainer: pl.Trainer, module: RetroModule, data: BatchingDataModule, saves: bool) -> bool:
    """Train, and return whether that went on to the end."""
    try:
        with reporting_trainer_errors():
            trainer.fit(module, datamodule=data)
    except StoppedBySignal as stop:
        if trainer.is_global_zero:
            outlook = "repeat the command to resume" if saves else "checkpoints are switched off"
            log.warning("Stopped at step %d; %s", trainer.global_step, outlook)
        if trainer.local_rank:  # were it to fail, its launcher would kill the first rank
            return False
        raise SystemExit(stop.code) from None
    return True


def _save_model(
    run: RunFolder, trainer: pl.Trainer, module: RetroModule, config: RunConfig
) -> None:
    module.model.save_pretrained(run.model)
    trainer.strategy.barrier()  # so that no replica ends before the model is written
    if not trainer.is_global_zero:
        return
    step = trainer.global_step
    dataclasses.replace(RunRecord.read(run.path), model_step=step).write(run.path)
    log.info("Saved %s after %d steps", run.model, step)
    if config.minutes and step <= config.optimizer.warmup_steps:
        log.warning("The time ran out during the warm-up; lower optimizer.warmup_steps")


def _data_module(
    config: RunConfig,
    database: Database | None,
    material: Corpus | list[Pair] | None,
    initial: StoredModel | None,
) -> BatchingDataModule:
    if isinstance(material, list):
        tokenizer = initial.tokenizer if initial else None
        pairs = PairDataset(material, config.model, tokenizer, database)
        return PairsDataModule(pairs, config.data, config.seed)
    assert database is not None, "only pairs do without one"
    return RetroDataModule(database, config.data, config.seed)


def _starting_weights(initial: StoredModel, config: RunConfig) -> StoredModel:
    """They are checked now, and their shards loaded once the ranks have their places."""
    check_weights(initial)
    if config.model.retrieves and not initial.config.retrieves:
        return Retrofitted(initial.name, config.model, initial.tokenizer, initial, config.seed)
    return dataclasses.replace(initial, config=config.model)

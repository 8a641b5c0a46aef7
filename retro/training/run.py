"""Training into a run's folder, from the start or from its newest checkpoint."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import yaml
from pytorch_lightning.loggers import Logger

from retro.checkpoint.run_folder import RunFolder, RunRecord
from retro.checkpoint.stored_model import StoredModel
from retro.config import RunConfig
from retro.config.blend import names_of, shares_of
from retro.corpus.inputs import Examples, Material
from retro.corpus.pairs import Pairs
from retro.corpus.questions import Questions
from retro.datasets.blend.corpora import Blend
from retro.errors import require
from retro.model.cross_attention import check_cross_attention
from retro.model.loading import check_weights
from retro.model.lora import with_lora
from retro.model.opening import open_base
from retro.model.retrofit import Retrofitted
from retro.parallel import launch
from retro.process import keeping_freed_memory, quiet_lightning
from retro.retrieval.database import Database
from retro.storage import write_text
from retro.training.apex import check_apex
from retro.training.checkpoints import signal_received
from retro.training.data import BatchingDataModule, ExamplesDataModule, RetroDataModule
from retro.training.interrupts import AbortedByCtrlC, StoppedBySignal
from retro.training.metrics import MetricsFile
from retro.training.module import RetroModule
from retro.training.run_start import RunOrigin, RunStart, final_config
from retro.training.trainer import make_trainer, needs_workers, reporting_trainer_errors
from retro.training.validation import corpus_metrics

log = logging.getLogger(__name__)

_MATCHES_ANSWER_POORLY = (
    "Match attention continues text, and answers questions poorly; start from `retro.retrofit`, or "
    "from model=pairs"
)


@dataclass(frozen=True)
class Job:
    """What a run trains, on what, and where it writes."""

    config: RunConfig
    out: Path
    database: Database | None
    material: Material | Blend | None = None  # to learn in place of the training split
    initial: StoredModel | None = None  # whose weights it starts from
    loggers: Sequence[Logger] = ()  # beside `metrics.csv`
    neighbors_folder: Path | None = None  # for workers: where any new search has put its tables


def run_job(job: Job, origin: RunOrigin) -> None:
    """Train from the start or from the newest checkpoint, and write `out/model`.

    Several devices get a worker each, unless a launcher has started this process as one of them.
    """
    run, config = RunFolder(job.out), job.config
    with quiet_lightning(), ExitStack() as stack:
        trainer = _checked_trainer(job)
        starts_workers = needs_workers(trainer)
        data = _data_module(job)
        if job.initial:
            check_weights(job.initial)
        # The other ranks write to the folder only after the first has joined their process group.
        if starts_workers or trainer.is_global_zero:
            corpus = None if isinstance(job.material, Examples) else job.material
            stack.enter_context(RunStart(run, config, origin, data, corpus, job.initial).opened())
            _announce(config, origin, job.material)
            db = str(job.database.path) if job.database else None
            resolved = {"db": db, "init": origin.init, "logger": origin.logger, **config.to_dict()}
            write_text(run.settings, yaml.safe_dump(resolved, sort_keys=False))
        if starts_workers:
            stopped_by = _fit_on_workers(job, data, trainer.num_devices)
        else:
            stopped_by = _fit(job, trainer, data)
    if stopped_by and trainer.local_rank and not starts_workers:
        raise SystemExit(0)  # were this rank to fail, its launcher would kill the first
    if stopped_by:
        raise launch.stop_for(stopped_by)


def _checked_trainer(job: Job) -> pl.Trainer:
    """Build the trainer, and refuse settings that this machine cannot serve."""
    config = job.config
    check_cross_attention(config.model)
    columns = corpus_metrics("val_loss", names_of(config.data.blend or ()))
    metrics = MetricsFile(RunFolder(job.out).metrics, columns)
    trainer = make_trainer(config, job.out, [metrics, *job.loggers])
    check_apex(trainer, optimizer=config.optimizer.apex, norms=config.apex_norms)
    if config.compile is True and trainer.strategy.root_device.type == "cpu":
        compiler = os.environ.get("CXX", "g++")  # as Inductor chooses it
        require(shutil.which(compiler), f"compile=true needs {compiler}; install it, or set CXX")
    return trainer


def _announce(config: RunConfig, origin: RunOrigin, material: Material | Blend | None) -> None:
    """Log how the data and the settings were understood, and warn of poor choices."""
    if origin.superseded:
        log.info("Later overrides replace %s", " ".join(origin.superseded))
    has_pairs = isinstance(material, Pairs)
    if isinstance(material, Questions):
        log.info("Reading `data` as %s questions with answers", f"{len(material):,}")
    elif material and not config.data.blend:
        log.info("Reading `data` as %s", "prompts with completions" if has_pairs else "text")
    if has_pairs and config.data.neighbor_dropout:
        log.warning("Some answers will lack their passages; set data.neighbor_dropout=0")
    if has_pairs and config.model.cross_attention_kind == "match":
        log.warning(_MATCHES_ANSWER_POORLY)
    if config.minutes:
        log.info("Training for %g minutes, in place of trainer.max_steps", config.minutes)


def _fit_on_workers(job: Job, data: BatchingDataModule, count: int) -> int | None:
    """Train on `count` workers. Return the signal that stopped them, if any."""
    material = job.material
    if material is not None and not isinstance(material, Examples):
        material = ()  # the text is in the run's folder by now
    sent = dataclasses.replace(job, database=data.database, material=material, initial=None)
    if isinstance(data, RetroDataModule):
        sent = dataclasses.replace(sent, neighbors_folder=data.neighbors_folder)
    init, own_copy = None, RunFolder(job.out).init
    if job.initial:
        init = str(own_copy) if own_copy.exists() else job.initial.pinned_name or job.initial.name
    with launch.Workers(count) as workers, workers.passing_signals():
        return workers.call(_fit_in_worker, sent, init)


def _fit_in_worker(job: Job, init: str | None) -> int | None:
    job = dataclasses.replace(job, initial=open_base(init) if init else None)
    with quiet_lightning():
        return _fit(job, _checked_trainer(job), _data_module(job))


def _fit(job: Job, trainer: pl.Trainer, data: BatchingDataModule) -> int | None:
    """Train as one rank. Return the signal that has asked it to stop, if any."""
    run, config, initial = RunFolder(job.out), job.config, job.initial
    module = RetroModule(
        _starting_weights(initial, config) if initial else config.model,
        config.optimizer,
        seed=config.seed,
        compile=config.compile,
        apex_norms=config.apex_norms,
        minutes=config.minutes,
    )
    module.run_settings = _public_settings(job)
    if job.material is not None and isinstance(data, RetroDataModule):
        data.joined_text = run.text
    try:
        with keeping_freed_memory(), reporting_trainer_errors():
            trainer.fit(module, datamodule=data)
    except AbortedByCtrlC:
        raise KeyboardInterrupt from None
    except StoppedBySignal as stop:
        if trainer.is_global_zero:
            saves = config.trainer.get("enable_checkpointing", True)
            outlook = "run it again to resume" if saves else "checkpoints are switched off"
            log.warning("Stopped at step %d; %s", trainer.global_step, outlook)
        return stop.signal_number
    module.model.config = final_config(config, initial)
    module.model.recipe = module.recipe()
    _save_model(run, trainer, module, config)
    if config.minutes and config.data.blend and trainer.is_global_zero:
        assert isinstance(data, RetroDataModule)
        data.log_passes(trainer.global_step)  # which were not known at the start
    # One that came in the last step has stopped nothing yet, and the caller may start more runs.
    return signal_received(trainer)


def _public_settings(job: Job) -> dict[str, Any]:
    """Describe the run for the model card. That may be published, so it names no path."""
    config, material = job.config, "the database"
    if job.material is not None:
        kinds: dict[type, str] = {Questions: "questions", Pairs: "pairs"}
        material = kinds.get(type(job.material), "other text")
    settings = {key: x for key, x in config.identity().items() if not key.startswith("model.")}
    if config.data.blend:
        material, settings["shares"] = "a blend of corpora", shares_of(config.data.blend)
    if config.model.lora_rank:
        settings["model.lora_rank"] = config.model.lora_rank
    if job.initial and job.initial.pinned_name:
        settings = {"init": job.initial.pinned_name, **settings}
    return {"trained on": material, **settings}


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


def _data_module(job: Job) -> BatchingDataModule:
    config, database, material, initial = job.config, job.database, job.material, job.initial
    if isinstance(material, Examples):
        tokenizer = initial.tokenizer if initial else None
        return ExamplesDataModule.of(material, config, tokenizer, database)
    assert database is not None, "only examples do without one"
    data = RetroDataModule(database, config.data, config.seed)
    data.neighbors_folder = job.neighbors_folder
    return data


def _starting_weights(initial: StoredModel, config: RunConfig) -> StoredModel:
    """Return `initial` as the run's model. Its shards are loaded once the ranks have joined."""
    model, start = dataclasses.replace(config.model, lora_rank=0), initial
    if model.retrieves and not initial.config.retrieves:
        start = Retrofitted(initial.name, model, initial.tokenizer, initial, config.seed)
    return with_lora(dataclasses.replace(start, config=model), config.model.lora_rank, config.seed)

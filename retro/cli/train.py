"""`retro train` and `retro retrofit`."""

import dataclasses
import inspect
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from retro.checkpoint.run_folder import RUN_FORMAT, Presets, RunFolder, RunRecord
from retro.cli.arguments import flag_of, given
from retro.cli.configuration import (
    command_line,
    current_presets,
    quoted,
    run_with_hydra,
)
from retro.cli.database import corpus_of
from retro.cli.parser import READING_OPTIONS, is_override
from retro.cli.process import (
    importing,
    keep_freed_memory,
    launching,
    quieten_lightning,
    run_passing_signals,
)
from retro.config import DatabaseConfig, RunConfig
from retro.corpus.corpus import Corpus
from retro.corpus.pairs import Pair, read_pairs
from retro.errors import RetroError, import_extra, one_line, require
from retro.retrieval.database import Database

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger

    from retro.checkpoint.stored_model import StoredModel

log = logging.getLogger(__name__)

_UNFROZEN_BASE_LR = 3e-5


class Job(NamedTuple):
    """One configuration that a training command line describes."""

    places: dict[str, Any]  # `db`, `out`, `init` and `logger`
    settings: dict[str, Any]  # of a `RunConfig`
    presets: Presets  # that they were composed from


class _OtherPresetsError(Exception):
    """The configuration names a run that is to be resumed with its own presets."""


def run(arguments: Namespace) -> None:
    material = material_of(arguments)
    compose(partial(_train, material), arguments, new_preset=preset_for(material))


def retrofit(arguments: Namespace) -> None:
    """It is `retro train --init BASE model=retrofit`, which is what further ranks run."""
    base = arguments.init
    require(base and not is_override(base), "BASE is missing; name a model after retro retrofit")
    keys = _keyed(arguments.words)
    require("init" not in keys, "BASE is the model to start from; leave out init=")
    if arguments.unfreeze:
        require("optimizer.base_lr" not in keys, "--unfreeze sets optimizer.base_lr; give just one")
        arguments.words.insert(0, f"optimizer.base_lr={_UNFROZEN_BASE_LR}")
    task = partial(_train, material_of(arguments), retrofits=True)
    compose(task, arguments, init_preset="retrofit")


def preset_for(material: Corpus | list[Pair] | None) -> str | None:
    """Return the preset of a new model that learns `material`, unless it is the default."""
    return "pairs" if isinstance(material, list) else None


def material_of(arguments: Namespace) -> Corpus | list[Pair] | None:
    corpus = corpus_of(arguments.data, arguments)
    return read_pairs(corpus) or corpus


def compose(
    task: Callable[[Namespace, Job], None],
    arguments: Namespace,
    new_preset: str | None = None,
    init_preset: str = "initial",
) -> None:
    """Call `task` for each job that a training command line describes.

    The two presets are the defaults for a new model, and for a run that starts from one. A run
    that is resumed is composed from the presets that it began with.
    """
    places = given(arguments, "db", "out", "init")
    overrides = [*(f"{key}={path}" for key, path in places.items()), *arguments.words]
    for key in _keyed(superseded(overrides)).keys() & {"db", "out", "init"}:
        raise RetroError(f"--{key} or {key}= is given twice; give it once")
    settings = _keyed(overrides)
    preset = init_preset if settings.get("init", "null") != "null" else new_preset
    if "model" in settings or arguments.config_name:
        preset = None
    flags = _flags(arguments, "cfg", "resolve", "config_dir", "config_name", "multirun")

    def compose_from(presets: Presets) -> None:
        def run_job(values: dict[str, Any]) -> None:
            job = Job(*split_settings(values), presets)
            if not arguments.multirun and (own := _presets_of(job.places["out"])) != presets:
                raise _OtherPresetsError(own)
            task(arguments, job)

        words = [f"++{key}={quoted(path)}" for key, path in places.items()]
        if preset and f"model/{preset}.yaml" in presets:
            words.append(f"model={preset}")
        run_with_hydra(run_job, [*words, *arguments.words], flags, presets)

    try:
        compose_from(_presets_of(None if arguments.multirun else settings.get("out")))
    except _OtherPresetsError as other:  # `out` came from a file, or was worked out by Hydra
        compose_from(other.args[0])


def _keyed(overrides: list[str]) -> dict[str, str]:
    """Return each key's last value, which is the one that Hydra takes."""
    return dict(word.lstrip("+").partition("=")[::2] for word in overrides)


def superseded(overrides: list[str]) -> list[str]:
    """Return the overrides whose keys a later one sets to something else."""
    last = _keyed(overrides)
    return [word for word in overrides if not _keyed([word]).items() <= last.items()]


def _presets_of(out: object) -> Presets:
    own = RunFolder(Path(str(out))).presets_to_resume_with() if out else None
    return own or current_presets()


def _flags(arguments: Namespace, *names: str) -> list[str]:
    """The options `names` as the user gave them."""
    flags = []
    for name, value in given(arguments, *names).items():
        flag = flag_of(name)
        if isinstance(value, bool):
            flags += [flag] if value else []
        else:
            flags += [f"{flag}={item}" for item in (value if isinstance(value, list) else [value])]
    return flags


def split_settings(values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that say where a run reads and writes, and those of a `RunConfig`."""
    rest = dict(values)
    return {key: rest.pop(key, None) for key in ("db", "out", "init", "logger")}, rest


def _train(
    material: Corpus | list[Pair] | None, arguments: Namespace, job: Job, retrofits: bool = False
) -> None:
    places, has_pairs = job.places, isinstance(material, list)
    require(
        places["db"] or (has_pairs and places["init"]),
        "--db is missing; give a database made by retro prepare",
    )
    require(places["out"], "--out is missing; give a folder for the run")
    out = Path(str(places["out"]))
    database = Database.open(str(places["db"])).pinned() if places["db"] else None
    require(
        not retrofits or _model_setting(job.settings, "cross_attention_layers"),
        "these settings add no retrieval; leave out any model= preset, or set "
        "model.cross_attention_layers, as in [-1]",
    )
    config, initial = run_config(job.settings, database, starting_model(places))
    flags = "config_dir", "config_name", "use_current_db", "data", *READING_OPTIONS
    hydra_job = HydraConfig.get()
    if hydra_job.mode == RunMode.MULTIRUN:
        own = _with(hydra_job.overrides.task, "out", out / str(hydra_job.job.num))
        return train_in_new_process([*_flags(arguments, *flags), *own])

    with importing():  # which is slow, so only once the settings are good
        from retro.planning.plan import require_fit
        from retro.training.run import train
        from retro.training.run_start import RunOrigin

    quieten_lightning()
    require_fit(config, has_full_batches=not has_pairs)
    keep_freed_memory()
    loggers = _loggers(places["logger"], out)
    init = str(places["init"]) if initial else None
    origin = RunOrigin(
        job.presets, init, places["logger"], arguments.use_current_db, superseded(arguments.words)
    )
    # Lightning runs this command line again for each other rank. A run's newest weights may
    # change meanwhile, so they are named exactly.
    overrides = hydra_job.overrides.task
    overrides = _with(overrides, "init", initial.name) if initial else overrides
    with command_line(["train", *_flags(arguments, *flags), *overrides]), launching():
        train(config, database, out, origin, material, loggers, initial)


def _with(overrides: Iterable[str], key: str, value: object) -> list[str]:
    others = [word for word in overrides if key not in _keyed([word])]
    return [*others, f"++{key}={quoted(value)}"]


def starting_model(places: dict[str, Any]) -> object:
    """Return `init`, or the copy that the run has kept of the weights which it stood for."""
    run, init = RunFolder(Path(str(places["out"]))), places["init"]
    if not (init and places["out"] and run.has_weights and RUN_FORMAT.is_in(run.path)):
        return init
    record, parent = RunRecord.read(run.path), RunFolder(Path(str(init)))
    if run.init.exists() and os.path.realpath(record.init or "") == os.path.realpath(str(init)):
        return run.init
    # Without a copy, the run began under 0.1.0, where another run stood for its finished model.
    return parent.model if RUN_FORMAT.is_in(parent.path) and parent.model.is_dir() else init


def run_config(
    settings: dict[str, Any], database: Database | None, init: object
) -> tuple[RunConfig, "StoredModel | None"]:
    """The checked settings, and the model that training starts from, if any."""
    preset = HydraConfig.get().runtime.choices.get("model")
    if not init:
        require(
            preset not in ("initial", "retrofit"),
            f"model={preset} has no architecture of its own; give --init MODEL",
        )
        return RunConfig.from_dict(settings, database.model_settings() if database else {}), None
    with importing():
        from retro.model.sources import open_model

    initial = open_model(str(init))
    model = initial.config
    require(
        preset != "retrofit" or not model.retrieves,
        f"{init} retrieves already; to train it further, use retro train --init",
    )
    if database:
        database.check_model(model, initial.tokenizer, str(init))
        if initial.tokenizer is None:
            log.warning("%s has no tokenizer, so that of %s is taken on trust", init, database.path)
    if not model.retrieves:  # and so is bound to no chunk size
        chosen = _model_setting(settings, "chunk_size") or DatabaseConfig.chunk_size
        model = dataclasses.replace(model, chunk_size=database.chunk_size if database else chosen)
    return RunConfig.continuing(settings, model), initial


def _model_setting(settings: dict[str, Any], name: str) -> Any:
    """From settings that are yet to be checked."""
    return settings["model"].get(name) if isinstance(settings.get("model"), dict) else None


def train_in_new_process(words: list[str]) -> None:
    """Run `retro train`. Ranks and their process groups last for one training only."""
    command = [sys.executable, "-P", "-m", "retro", "train", *words]
    with launching():
        status = run_passing_signals(command)
    if status:
        require(status > 0, "training was killed; repeat the command to resume")
        sys.exit(status)  # it has said why


def _loggers(settings: Any, out: Path) -> list["Logger"]:
    """The Lightning logger to use beside `metrics.csv`, if any."""
    from pytorch_lightning.loggers import Logger

    if not settings:
        return []
    require(
        isinstance(settings, dict) and "_target_" in settings,
        "logger has no _target_; use logger=tensorboard, or name a Lightning logger's class",
    )
    options = dict(settings)
    target = options.pop("_target_")
    if str(target).endswith(".TensorBoardLogger"):
        import_extra("tensorboard", "tensorboard")
    try:
        kind = hydra.utils.get_object(target)
        if not (isinstance(kind, type) and issubclass(kind, Logger)):
            raise TypeError("it is not a Lightning logger")
        if "save_dir" in inspect.signature(kind).parameters:
            options.setdefault("save_dir", str(out))
        return [kind(**options)]
    except (ImportError, TypeError, ValueError) as error:
        raise RetroError(f"cannot use logger._target_ {target}: {one_line(error)}") from error

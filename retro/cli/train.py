"""`retro train` and `retro retrofit`."""

import dataclasses
import inspect
import logging
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from retro.cli.arguments import flag_of, given
from retro.cli.configuration import command_line, quoted, run_with_hydra
from retro.cli.database import corpus_of
from retro.cli.database_arguments import READING_OPTIONS
from retro.cli.parser import is_override
from retro.cli.process import importing, keep_freed_memory, launching, quieten_lightning
from retro.config import DatabaseConfig, RunConfig
from retro.data.pairs import read_pairs
from retro.errors import RetroError, import_extra, one_line, require
from retro.retrieval.database import Database

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger

    from retro.checkpoint.stored_model import StoredModel

log = logging.getLogger(__name__)

_UNFROZEN_BASE_LR = 3e-5


def run(arguments: Namespace) -> None:
    compose(_train, arguments)


def retrofit(arguments: Namespace) -> None:
    """It is `retro train --init BASE model=retrofit`, which is what further ranks run."""
    base = arguments.init
    require(base and not is_override(base), "BASE is missing; name a model after retro retrofit")
    keys = {word.lstrip("+").partition("=")[0] for word in arguments.words}
    require("init" not in keys, "BASE is the model to start from; leave out init=")
    if arguments.unfreeze:
        require("optimizer.base_lr" not in keys, "--unfreeze sets optimizer.base_lr; give just one")
        arguments.words.insert(0, f"optimizer.base_lr={_UNFROZEN_BASE_LR}")
    compose(partial(_train, retrofits=True), arguments, preset="retrofit")


def compose(
    task: Callable[[Namespace, dict[str, Any]], None], arguments: Namespace, preset: str = "initial"
) -> None:
    """Call `task` with the configuration of each job that a training command line describes.

    `preset` is the default for a run that starts from a model.
    """
    places = given(arguments, "db", "out", "init")
    words = [f"++{key}={quoted(path)}" for key, path in places.items()]
    settings = dict(word.lstrip("+").partition("=")[::2] for word in [*words, *arguments.words])
    if settings.get("init", "null") != "null" and not (
        "model" in settings or arguments.config_name
    ):
        words.append(f"model={preset}")
    flags = _flags(arguments, "cfg", "resolve", "config_dir", "config_name", "multirun")
    run_with_hydra(partial(task, arguments), [*words, *arguments.words], flags)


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


def _train(arguments: Namespace, values: dict[str, Any], retrofits: bool = False) -> None:
    places, settings = split_settings(values)
    corpus = corpus_of(arguments.data, arguments)
    pairs = read_pairs(corpus)
    require(
        places["db"] or (pairs and places["init"]),
        "--db is missing; give a database made by retro prepare",
    )
    require(places["out"], "--out is missing; give a folder for the run")
    job = HydraConfig.get()
    out = Path(str(places["out"]))
    database = Database.open(str(places["db"])).pinned() if places["db"] else None
    require(
        not retrofits or _model_setting(settings, "cross_attention_layers"),
        "these settings add no retrieval; leave out any model= preset, or set "
        "model.cross_attention_layers, as in [-1]",
    )
    config, initial = run_config(settings, database, places["init"])
    flags = _flags(arguments, "config_dir", "config_name", "data", *READING_OPTIONS)
    this_job = [*flags, *job.overrides.task]
    if job.mode == RunMode.MULTIRUN:
        return train_in_new_process([*this_job, f"++out={quoted(out / str(job.job.num))}"])

    with importing():  # which is slow, so only once the settings are good
        from retro.training.run import train

    quieten_lightning()
    keep_freed_memory()
    loggers = _loggers(places["logger"], out)
    # Lightning runs this command line again for each other rank.
    with command_line(["train", *this_job]), launching():
        train(config, database, out, pairs or corpus, loggers, places["logger"], initial)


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
        status = subprocess.run(command, stdout=2, check=False).returncode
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

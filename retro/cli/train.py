"""`retro train`, `retro retrofit` and `retro plan`, with Hydra's options."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

import retro
from retro.api.configuration import (
    PATH_KEYS,
    Composition,
    current_presets,
    is_override,
    keyed,
    override_words,
    presets_folder,
)
from retro.api.train import open_data, retrofit_composition, training_composition
from retro.cli.arguments import flag_of, given
from retro.cli.output import show
from retro.cli.parser import READING_OPTIONS
from retro.errors import require

# A run's folder is `out`, whichever file it starts from. Hydra writes only a sweep's index.
_HYDRA_SETTINGS = (
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.output_subdir=null",
    "hydra.run.dir=.",
    "hydra.sweep.dir=${out}",
)
_OPTIONS = ("data", "data_kind", "config_dir", "config_name", *READING_OPTIONS)


class _PastHydra(BaseException):
    """Carries a job's error out, as Hydra prints a line of its own for any `Exception`."""


def train(arguments: Namespace) -> None:
    run = partial(retro.train, **given(arguments, "use_current_db", *_OPTIONS))
    if arguments.cfg or arguments.multirun:
        _hydra_main(_training_composition(arguments), arguments, run)
    else:
        run(overrides=arguments.words, **given(arguments, *PATH_KEYS))


def retrofit(arguments: Namespace) -> None:
    base, db, out, words = arguments.init, arguments.db, arguments.out, arguments.words
    is_missing = not base or (is_override(base) and not os.path.exists(base))
    require(not is_missing, "BASE is missing; name a model after retro retrofit")
    options = given(arguments, "use_current_db", *_OPTIONS)
    if not (arguments.cfg or arguments.multirun):
        retro.retrofit(base, db, out, words, unfreeze=arguments.unfreeze, **options)
        return

    def run(init: str, **settings: Any) -> None:
        retro.retrofit(init, **settings, **options)

    files = arguments.config_dir, arguments.config_name
    words = override_words(words)
    composition = retrofit_composition(base, db, out, words, arguments.unfreeze, *files)
    _hydra_main(composition, arguments, run)


def plan(arguments: Namespace) -> None:
    if arguments.cfg:
        return _hydra_main(_training_composition(arguments), arguments, retro.plan)
    options = given(arguments, *PATH_KEYS, *_OPTIONS, "gpu_memory")
    result = retro.plan(overrides=arguments.words, **options)
    show(arguments.json, result.to_dict(), str(result))


def _training_composition(arguments: Namespace) -> Composition:
    return training_composition(
        arguments.db,
        arguments.out,
        arguments.init,
        override_words(arguments.words),
        open_data(arguments.data, arguments.data_kind, **given(arguments, *READING_OPTIONS)),
        arguments.config_dir,
        arguments.config_name,
    )


def _hydra_main(composition: Composition, arguments: Namespace, run: Callable[..., Any]) -> None:
    """Have Hydra print the configuration, or call `run` for each job of a sweep."""

    def run_job(config: DictConfig) -> None:
        job = HydraConfig.get()
        paths = {key: str(config[key]) for key in PATH_KEYS if config.get(key)}
        if "out" in paths:
            paths["out"] = str(Path(paths["out"], str(job.job.num)))
        overrides = [x for x in job.overrides.task if keyed([x]).keys().isdisjoint(PATH_KEYS)]
        try:
            run(overrides=overrides, **paths)
        except Exception as error:
            raise _PastHydra(error) from error

    presets = current_presets() if arguments.multirun else composition.presets()
    options = given(arguments, "cfg", "config_dir", "config_name")
    flags = [f"{flag_of(name)}={value}" for name, value in options.items()]
    flags += [flag_of(name) for name in ("resolve", "multirun") if getattr(arguments, name)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, rather than print a page and exit
    command_line = sys.argv
    sys.argv = [sys.argv[0], *flags, *_HYDRA_SETTINGS, *composition.words(presets)]
    try:
        with presets_folder(presets) as folder:
            hydra.main(folder, "train", version_base="1.3")(run_job)()
    except _PastHydra as carrier:
        error = carrier.args[0]
        raise error from error.__cause__
    finally:
        sys.argv = command_line

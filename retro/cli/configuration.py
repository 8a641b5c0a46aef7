"""Composing a run's configuration with Hydra."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import retro
from retro.checkpoint.run_folder import Presets, read_presets, write_presets
from retro.cli.parser import is_override
from retro.errors import RetroError, one_line, require
from retro.storage import scratch_folder

# Lightning's arguments and the model's fields need no "+", though no file lists them all.
# Like every other key, they are checked by name once the configuration is whole.
_SETTING = re.compile(r"(model|trainer|data|optimizer|parallel|checkpoint|logger)\.\w+=")

# A run's folder is `out`, whichever file it starts from. Hydra writes only a sweep's index.
_HYDRA_SETTINGS = (
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.output_subdir=null",
    "hydra.run.dir=.",
    "hydra.sweep.dir=${out}",
)


class _PastHydra(BaseException):
    """Carries a job's error out, as Hydra prints a line of its own for any `Exception`."""


def current_presets() -> Presets:
    """Read `conf/`, which is inside the package in a wheel, and beside it in a checkout."""
    package = Path(retro.__file__).parent
    return read_presets((package if (package / "conf").is_dir() else package.parent) / "conf")


def quoted(text: object) -> str:
    """`text` as an override's value, with no character special to Hydra or OmegaConf."""
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", str(text))
    return QuotedString(literal, Quote.single).with_quotes()


@contextmanager
def command_line(words: Iterable[str]) -> Iterator[None]:
    original, sys.argv = sys.argv, [sys.argv[0], *words]
    try:
        yield
    finally:
        sys.argv = original


def run_with_hydra(
    task: Callable[[dict[str, Any]], None],
    overrides: Iterable[str],
    flags: Iterable[str] = (),
    presets: Presets | None = None,
) -> None:
    """Call `task` with the configuration that is composed from `presets`, once for each job."""
    words = []
    for word in overrides:
        require(is_override(word), f"{word} is not an override; write KEY=VALUE, as in model=small")
        words.append("++" + word if _SETTING.match(word) else word)

    def main(config: DictConfig) -> None:
        values: Any = OmegaConf.to_container(config, resolve=True)
        try:
            task(values)
        except Exception as error:
            raise _PastHydra(error) from error

    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, rather than print a page and exit
    try:
        with scratch_folder() as folder, command_line([*flags, *_HYDRA_SETTINGS, *words]):
            write_presets(presets or current_presets(), folder)
            hydra.main(str(folder), "train", version_base="1.3")(main)()
    except _PastHydra as carrier:
        error = carrier.args[0]
        raise error from error.__cause__
    except MissingConfigException as error:
        choices = ", ".join(error.options or ["a file in --config-dir"])
        raise RetroError(f"there is no preset {error.missing_cfg_file}; use {choices}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        cause = re.split(r"\n(?:To append|See http|\s+full_key)", str(error))[0]
        raise RetroError(
            f"bad configuration: {one_line(cause)}; retro train --cfg job lists the keys"
        ) from error

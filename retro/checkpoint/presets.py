"""Presets as values, so that a run can keep those that it began with."""

import json
import re
from pathlib import Path

import yaml

from retro.errors import require

Presets = dict[str, str]  # the text of each file, by its name within `conf/`

_TENSORBOARD = "pytorch_lightning.loggers.TensorBoardLogger"  # the only class that a preset names


def read_presets(folder: Path) -> Presets:
    files = sorted(folder.rglob("*.yaml"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in files}


def write_presets(presets: Presets, folder: Path) -> None:
    for name, text in presets.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, "utf-8")


def presets_of_version_1() -> Presets:
    """Return those of runs that kept no copy. These files must never change."""
    return read_presets(Path(__file__).with_name("presets_of_version_1"))


def require_only_settings(presets: Presets, run: Path) -> None:
    """Refuse presets that would have Hydra run code, as a run from elsewhere may hold any."""
    for name, text in presets.items():
        plain = text + json.dumps(yaml.safe_load(text), default=str)
        targets = set(re.findall(r'"_target_": ("[^"]*")?', plain)) - {f'"{_TENSORBOARD}"'}
        require(
            re.fullmatch(r"([\w-]+/)?[\w.-]+\.yaml", name) and "hydra" not in plain and not targets,
            f"{name} in {run} is not one of our presets; restore its run.json",
        )

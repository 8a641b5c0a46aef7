"""The run folder: what a run began with, its checkpoints, and at last its model."""

import csv
import dataclasses
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from retro.errors import RetroError, require
from retro.storage import Format

Presets = dict[str, str]  # the text of each file, by its name within `conf/`

_TENSORBOARD = "pytorch_lightning.loggers.TensorBoardLogger"  # the only class that a preset names

RUN_FORMAT = Format("run", "run.json", 2, made_by="`retro.train`")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The content of `run.json`. Version 1 has only `settings` and `database_revision`."""

    settings: dict[str, Any]  # by dotted key; a resume must not change them
    database: dict[str, Any] | None = None  # the fields of a `DatabaseState`
    database_revision: str | None = None  # the fingerprint of one revision, in place of `database`
    model: dict[str, Any] | None = None  # the config of the model that the run will write
    init: str | None = None  # `init` as it was given
    pinned_init: str | None = None  # the commit that it meant, if it was a name on the Hub
    frozen_base: dict[str, str] | None = None  # its `name` and `fingerprint`
    model_step: int | None = None  # the step at which `model/` was written
    presets: Presets | None = None  # the files that its settings are composed from

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        content = RUN_FORMAT.read(folder)
        with RUN_FORMAT.reading(folder):
            if "settings" in content:
                return cls(**content)
            return cls(database_revision=content.pop("db"), settings=content)

    def write(self, folder: Path) -> None:
        RUN_FORMAT.write(folder, dataclasses.asdict(self))


@dataclass(frozen=True)
class RunFolder:
    """The paths within a run's folder."""

    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def text(self) -> Path:
        """The text of `data`, or of a blend's corpora, with its neighbours."""
        return self.path / "text"

    @property
    def splits(self) -> Path:
        """Which documents of a blend are held out."""
        return self.path / "splits.npy"

    @property
    def init(self) -> Path:
        """A copy of `init`, kept if that is another run, which may overwrite its weights."""
        return self.path / "init"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def settings(self) -> Path:
        return self.path / "config.yaml"

    def latest_settings(self) -> dict[str, Any]:
        """Return the resolved configuration of the latest start, or nothing if there is none."""
        if not self.settings.is_file():
            return {}
        with RUN_FORMAT.reading(self.path, yaml.YAMLError):
            return dict(yaml.safe_load(self.settings.read_bytes()))

    @property
    def has_weights(self) -> bool:
        """Whether the run has weights that starting anew would lose."""
        return bool(checkpoints_in(self.checkpoints)) or self.model.exists()

    def presets_to_resume_with(self) -> Presets | None:
        """Return the presets that the run began with, or None if there is nothing to resume."""
        if not (RUN_FORMAT.is_in(self.path) and self.has_weights):
            return None
        presets = RunRecord.read(self.path).presets or _presets_of_version_1()
        with RUN_FORMAT.reading(self.path, yaml.YAMLError):
            _require_only_settings(presets, self.path)
        return presets


def checkpoints_in(folder: Path) -> list[Path]:
    """Return the checkpoints in `folder`, oldest first."""
    found = (path for path in folder.glob("step-*") if path.name.removeprefix("step-").isdigit())
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    """Return a checkpoint's step, from its folder's name."""
    return int(checkpoint.name.removeprefix("step-"))


def read_metrics(path: Path) -> list[dict[str, float]]:
    """Return the rows of a `metrics.csv`, without empty cells or a last line that was cut short."""
    if not path.exists():
        return []
    try:
        text = path.read_text(encoding="utf-8-sig")
        rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
        return [{name: float(cell) for name, cell in row.items() if cell} for row in rows]
    except (ValueError, TypeError, csv.Error) as error:
        raise RetroError(f"{path} is not as training wrote it; move it away") from error


def read_presets(folder: Path) -> Presets:
    """Read the YAML files below `folder`."""
    files = sorted(folder.rglob("*.yaml"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in files}


def write_presets(presets: Presets, folder: Path) -> None:
    """Write `presets` below `folder`, for Hydra to read."""
    for name, text in presets.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, "utf-8")


def _presets_of_version_1() -> Presets:
    """Return the presets of runs that stored no copy of theirs. These files must never change."""
    return read_presets(Path(__file__).with_name("presets_of_version_1"))


def _require_only_settings(presets: Presets, run: Path) -> None:
    """Refuse presets that would have Hydra run code, as a run from elsewhere may hold any."""
    for name, text in presets.items():
        plain = text + json.dumps(yaml.safe_load(text), default=str)
        targets = set(re.findall(r'"_target_": ("[^"]*")?', plain)) - {f'"{_TENSORBOARD}"'}
        require(
            re.fullmatch(r"([\w-]+/)?[\w.-]+\.yaml", name) and "hydra" not in plain and not targets,
            f"{name} in {run} is not one of our presets; restore its run.json",
        )

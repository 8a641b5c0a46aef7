"""Composing a run's configuration with Hydra, from a preset and overrides."""

import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import retro
from retro.checkpoint.run_folder import Presets, RunFolder, read_presets, write_presets
from retro.errors import RetroError, one_line, require
from retro.storage import StrPath, scratch_folder

# By dotted key, as {"trainer.max_steps": 100}, or in Hydra's syntax, as ["trainer.max_steps=100"].
Overrides = Mapping[str, Any] | Iterable[str] | None

PATH_KEYS = ("db", "out", "init")
_OVERRIDE = re.compile(r"[+~]*[\w.]+(@[\w.]+)?=|hydra/\w+=|~[\w.]+$")
_GROUPS = ("model", "trainer", "data", "optimizer", "parallel", "checkpoint", "logger")
# Lightning's arguments and the model's fields need no "+", though no file lists them all.
# Like every other key, they are checked by name once the configuration is whole.
_SETTING = re.compile(rf"({'|'.join(_GROUPS)})\.\w+=")


@dataclass(frozen=True)
class Composed:
    """A run's configuration, whose values are yet to be checked."""

    db: str | None
    out: str | None
    init: str | None
    logger: Any  # the class and arguments of a further Lightning logger
    settings: dict[str, Any]  # those of a `RunConfig`
    preset: str | None  # the model preset that was chosen
    presets: Presets  # all that there were to choose from

    def model_setting(self, name: str) -> Any:
        model = self.settings.get("model")
        return model.get(name) if isinstance(model, dict) else None


@dataclass(frozen=True)
class Composition:
    """What a run's configuration is composed from."""

    paths: Mapping[str, StrPath | None]  # by their `PATH_KEYS`
    overrides: list[str]
    new_preset: str | None = None  # for a new model, in place of train.yaml's default
    init_preset: str = "initial"  # for a run that starts from a model
    config_dir: StrPath | None = None
    config_name: str | None = None

    def __post_init__(self) -> None:
        for key in keyed(superseded([*self._path_words(str), *self.overrides])):
            require(key not in PATH_KEYS, f"`{key}` or {key}= is given twice; give it once")

    def compose(self) -> Composed:
        """Compose the configuration. A run that is resumed keeps the presets that it began with."""
        composed = self._compose_from(self.presets())
        presets = _presets_of(composed.out)  # `out` may come from a file, or be worked out
        return composed if presets == composed.presets else self._compose_from(presets)

    def presets(self) -> Presets:
        return _presets_of(self.paths.get("out") or keyed(self.overrides).get("out"))

    def words(self, presets: Presets) -> list[str]:
        """Return everything that Hydra is told: the paths, a default preset, and the overrides."""
        given = keyed([*self._path_words(str), *self.overrides])
        preset = self.new_preset if given.get("init", "null") == "null" else self.init_preset
        words = self._path_words(_quoted)
        is_chosen = "model" in given or self.config_name
        if not is_chosen and f"model/{preset}.yaml" in presets:
            words.append(f"model={preset}")
        return words + [f"++{x}" if _SETTING.match(x) else x for x in self.overrides]

    def _path_words(self, spell: Any) -> list[str]:
        return [f"++{key}={spell(os.fspath(path))}" for key, path in self.paths.items() if path]

    def _primary_file(self, folder: Path) -> str:
        """Return the file to start from, which Hydra's `compose` seeks only in its own `folder`."""
        name = (self.config_name or "train").removesuffix(".yaml") + ".yaml"
        theirs, ours = Path(self.config_dir or folder, name), folder / name
        if (
            theirs.is_file()
            and not ours.exists()
            and ours.resolve().is_relative_to(folder.resolve())
        ):
            ours.parent.mkdir(parents=True, exist_ok=True)
            ours.symlink_to(theirs.resolve())
        return name.removesuffix(".yaml")

    def _compose_from(self, presets: Presets) -> Composed:
        words = self.words(presets)
        if self.config_dir:
            folder = os.path.abspath(self.config_dir)
            require(os.path.isdir(folder), f"{self.config_dir} is no folder; correct `config_dir`")
            words.append(f"hydra.searchpath=[{_quoted(f'file://{folder}')}]")
        with (
            presets_folder(presets) as own,
            _own_hydra(),
            hydra.initialize_config_dir(own, version_base="1.3"),
        ):
            config = hydra.compose(self._primary_file(Path(own)), words, return_hydra_config=True)
            preset = config.hydra.runtime.choices.get("model")
            OmegaConf.set_struct(config, False)
            del config["hydra"]
            settings: Any = OmegaConf.to_container(config, resolve=True)
        db, out, init = (str(x) if (x := settings.pop(key, None)) else None for key in PATH_KEYS)
        return Composed(db, out, init, settings.pop("logger", None), settings, preset, presets)


def override_words(overrides: Overrides, preset: str | None = None) -> list[str]:
    """Return `preset` and `overrides` in Hydra's syntax."""
    if isinstance(overrides, Mapping):
        words = [f"{key}={_literal(value)}" for key, value in _flattened(overrides)]
    else:
        words = [overrides] if isinstance(overrides, str) else list(overrides or ())
    for word in words:
        require(
            isinstance(word, str) and is_override(word),
            f"{word} is not an override; write KEY=VALUE, as in model=small",
        )
    for key, value in keyed(words).items():
        require(
            key not in _GROUPS or value.lower() not in ("null", "true", "false"),
            f"{key}={value} names no preset; name one, or leave {key} out",
        )
    if preset is None:
        return words
    require(
        isinstance(preset, str),
        f"`preset` is a {type(preset).__name__}; give a name such as 'small', and settings as "
        "`overrides`",
    )
    require("model" not in keyed(words), "`preset` and model= both choose a preset; give just one")
    return [f"model={_quoted(preset)}", *words]


def is_override(word: str) -> bool:
    return bool(_OVERRIDE.match(word))


def keyed(overrides: Iterable[str]) -> dict[str, str]:
    """Return each key's last value, which is the one that Hydra takes."""
    return dict(word.lstrip("+").partition("=")[::2] for word in overrides)


def superseded(overrides: list[str]) -> list[str]:
    """Return the overrides whose keys a later one sets to something else."""
    last = keyed(overrides)
    return [word for word in overrides if not keyed([word]).items() <= last.items()]


def current_presets() -> Presets:
    """Read `conf/`, which is inside the package in a wheel, and beside it in a checkout."""
    package = Path(retro.__file__).parent
    return read_presets((package if (package / "conf").is_dir() else package.parent) / "conf")


@contextmanager
def presets_folder(presets: Presets) -> Iterator[str]:
    """Yield a folder of `presets` for Hydra to read, and turn Hydra's errors into ours."""
    try:
        with scratch_folder() as folder:
            write_presets(presets, folder)
            yield os.path.abspath(folder)
    except MissingConfigException as error:
        choices = ", ".join(error.options or ["a file in `config_dir`"])
        raise RetroError(f"there is no preset {error.missing_cfg_file}; use {choices}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        cause = re.split(r"\n(?:To append|See http|\s+full_key)", str(error))[0]
        raise RetroError(
            f"bad configuration: {one_line(cause)}; docs/configuration.md lists the keys"
        ) from error


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Set aside the caller's Hydra, if it has one, as a process can have only one at a time."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = theirs


def _presets_of(out: StrPath | None) -> Presets:
    own = RunFolder(Path(out)).presets_to_resume_with() if out else None
    return own or current_presets()


def _flattened(overrides: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield dotted keys, so that {"trainer": {"devices": 2}} leaves the group's other keys."""
    for key, value in overrides.items():
        if key in _GROUPS and isinstance(value, Mapping):
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        else:
            yield key, value


def _literal(value: Any) -> str:
    """Spell a Python value in Hydra's syntax."""
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's
        value = value.tolist()
    if value is None:
        return "null"
    if isinstance(value, numbers.Real):
        return str(value)
    if isinstance(value, str | os.PathLike):
        return _quoted(os.fspath(value))
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    require(
        isinstance(value, Sequence) and not isinstance(value, bytes),
        f"an override cannot be a {type(value).__name__}; give a number, a string or a list",
    )
    return "[" + ",".join(map(_literal, value)) + "]"


def _quoted(text: object) -> str:
    """Quote `text`, so that no character in it is special to Hydra or OmegaConf."""
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", str(text))
    return QuotedString(literal, Quote.single).with_quotes()

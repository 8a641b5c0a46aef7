"""`retro.train` and `retro.retrofit`."""

import dataclasses
import inspect
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import hydra

from retro.api.arguments import check_keywords
from retro.api.configuration import (
    Composed,
    Composition,
    Overrides,
    keyed,
    override_words,
    superseded,
)
from retro.checkpoint.run_folder import RUN_FORMAT, RunFolder, RunRecord, read_metrics
from retro.config import DatabaseConfig, RunConfig
from retro.config.database import DataKind
from retro.config.run import UNFROZEN_BASE_LR, asks_for_retrieval
from retro.corpus.inputs import Documents, Examples, Material, ReadingOptions, open_material
from retro.corpus.questions import Questions
from retro.datasets.blend.corpora import Blend
from retro.errors import RetroError, import_extra, one_line, require
from retro.process import importing, quiet_lightning
from retro.retrieval.database import Database
from retro.storage import StrPath, require_path

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger

    from retro.checkpoint.stored_model import StoredModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run. It can be given wherever a model's path is taken."""

    path: Path
    metrics: list[dict[str, float]] = field(repr=False)  # the rows of its `metrics.csv`

    @property
    def model_path(self) -> Path:
        return RunFolder(self.path).model

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    db: Database | StrPath | None = None,
    out: StrPath | None = None,
    preset: str | None = None,
    overrides: Overrides = None,
    *,
    init: StrPath | None = None,
    data: Documents | None = None,
    data_kind: DataKind | None = None,
    use_current_db: bool = False,
    config_dir: StrPath | None = None,
    config_name: str | None = None,
    **reading: Unpack[ReadingOptions],
) -> Run:
    """Train a model on `db` into the folder `out`, or resume the run that is there.

    `preset` names a file of `conf/model`, and `overrides` change its keys. `init` is a model to
    start from. `data` is text, questions with answers, or prompts with completions, to learn in
    place of the training split. `data_kind` says which, for records that could be either. A resumed
    run reads the database as it was at the start, unless `use_current_db`. For several corpora with
    weights, set `data.blend` in `overrides`; the options for reading then apply to them all.

    One device trains in this process. For more, this starts workers, unless this process is already
    one of torchrun's ranks. Ctrl-C saves a checkpoint, and then raises `KeyboardInterrupt`.
    """
    check_keywords(train, reading)
    material = open_data(data, data_kind, **reading)
    words = override_words(overrides, preset)
    composition = training_composition(db, out, init, words, material, config_dir, config_name)
    options = {"data_kind": data_kind, **reading}
    return _train(composition.compose(), words, db, material, options, use_current_db)


def retrofit(
    base: StrPath,
    db: Database | StrPath | None = None,
    out: StrPath | None = None,
    overrides: Overrides = None,
    *,
    unfreeze: bool = False,
    data: Documents | None = None,
    data_kind: DataKind | None = None,
    use_current_db: bool = False,
    config_dir: StrPath | None = None,
    config_name: str | None = None,
    **reading: Unpack[ReadingOptions],
) -> Run:
    """Add retrieval to the pretrained model `base`, and train the new weights.

    With `unfreeze`, its own weights are trained too, at a low rate. The rest is as in `train`.
    """
    check_keywords(retrofit, reading)
    material = open_data(data, data_kind, **reading)
    words = override_words(overrides)
    composition = retrofit_composition(base, db, out, words, unfreeze, config_dir, config_name)
    composed = composition.compose()
    model = composed.settings.get("model")
    require(
        isinstance(model, dict) and asks_for_retrieval(model),
        "these settings add no retrieval; leave out any model= preset, or set "
        "model.cross_attention_layers, as in [-1]",
    )
    options = {"data_kind": data_kind, **reading}
    return _train(composed, words, db, material, options, use_current_db)


def open_data(data: Documents | None, data_kind: str | None, **reading: Any) -> Material | None:
    """Open `data`. Without it, the options may be for a blend, and `open_blend` gets them."""
    return None if data is None else open_material(data, data_kind, **reading)


def open_blend(
    config: RunConfig, database: Database | None, material: Material | None, **options: Any
) -> Blend | None:
    """Open the corpora of any `data.blend`, with the `options` that `open_material` takes."""
    if config.data.blend:
        require(
            material is None,
            "`data` and data.blend both say what to train on; name that text in the blend, or "
            "leave the blend out",
        )
        return Blend.open(config.data.blend, database, **options)
    if material is None:
        open_material(None, **options)  # refuses any, as there is nothing to read
    return None


def training_composition(
    db: Database | StrPath | None,
    out: StrPath | None,
    init: StrPath | None,
    overrides: list[str],
    material: Material | None,
    config_dir: StrPath | None,
    config_name: str | None,
) -> Composition:
    """Return what `train` composes its configuration from."""
    paths = {"db": db.path if isinstance(db, Database) else db, "out": out, "init": init}
    for name, path in paths.items():
        if path is not None:
            require_path(path, name, "give a path, after saving it if need be")
    preset = "pairs" if isinstance(material, Examples) else None
    init_preset = "questions" if isinstance(material, Questions) else "initial"
    return Composition(paths, overrides, preset, init_preset, config_dir, config_name)


def retrofit_composition(
    base: StrPath,
    db: Database | StrPath | None,
    out: StrPath | None,
    overrides: list[str],
    unfreeze: bool,
    config_dir: StrPath | None,
    config_name: str | None,
) -> Composition:
    """Return what `retrofit` composes its configuration from."""
    require(
        base and isinstance(base, str | os.PathLike),
        "the base must be a model's name or folder; call save_pretrained on a model object first",
    )
    keys = keyed(overrides)
    require("init" not in keys, "the base is the model to start from; leave out init=")
    if unfreeze:
        require(
            "optimizer.base_lr" not in keys, "`unfreeze=True` sets optimizer.base_lr; give just one"
        )
        require(
            keys.get("model.lora_rank", "0") == "0",
            "`unfreeze=True` trains the base, and model.lora_rank freezes it; give just one",
        )
        overrides = [f"optimizer.base_lr={UNFROZEN_BASE_LR}", *overrides]
    composition = training_composition(db, out, base, overrides, None, config_dir, config_name)
    return dataclasses.replace(composition, init_preset="retrofit")


def database_of(composed: Composed, db: Database | StrPath | None) -> Database | None:
    """Return the caller's own `Database`, or else open the one that the configuration names."""
    if isinstance(db, Database):
        return db.pinned()
    return Database.open(composed.db).pinned() if composed.db else None


def run_config(
    composed: Composed, database: Database | None, material: Material | None
) -> tuple[RunConfig, "StoredModel | None"]:
    """Check the settings. Return them, and the model that training starts from, if any."""
    settings, preset = composed.settings, composed.preset
    if not (init := _starting_model(composed)):
        require(
            preset not in ("initial", "questions", "retrofit"),
            f"model={preset} has no architecture of its own; give `init`, a model to start from",
        )
        require(
            not composed.model_setting("lora_rank"),
            "model.lora_rank would train updates of frozen random weights; give `init`, a model to "
            "start from",
        )
        return RunConfig.from_dict(settings, database.model_settings() if database else {}), None
    with importing():
        from retro.model.opening import open_base

    initial = open_base(init)
    model = initial.config
    require(
        preset != "retrofit" or not model.retrieves,
        f"{init} retrieves already; to train it further, use `retro.train(init={init!r})`",
    )
    if database and not (isinstance(material, Questions) and initial.tokenizer):
        database.check_model(model, initial.tokenizer, init)
        if initial.tokenizer is None:
            log.warning("%s has no tokenizer, so that of %s is taken on trust", init, database.path)
    if not model.reads_neighbors:  # and so is bound to no chunk size
        chosen = composed.model_setting("chunk_size") or DatabaseConfig.chunk_size
        model = dataclasses.replace(model, chunk_size=database.chunk_size if database else chosen)
    return RunConfig.continuing(settings, model), initial


def _train(
    composed: Composed,
    overrides: list[str],
    db: Database | StrPath | None,
    material: Material | None,
    reading: dict[str, Any],
    use_current_db: bool,
) -> Run:
    has_examples = isinstance(material, Examples)
    require(
        composed.db or (has_examples and composed.init),
        "`db` is missing; give a database made by `retro.prepare`",
    )
    if not composed.out:
        raise RetroError("`out` is missing; give a folder for the run")
    out, database = Path(composed.out), database_of(composed, db)
    config, initial = run_config(composed, database, material)
    blend = open_blend(config, database, material, **reading)
    with importing():  # which is slow, so only once the settings are good
        from retro.planning.plan import fit_to_memory
        from retro.training.run import Job, run_job
        from retro.training.run_start import RunOrigin

    origin = RunOrigin(
        composed.presets, composed.init, composed.logger, use_current_db, superseded(overrides)
    )
    with quiet_lightning():
        config = fit_to_memory(config, has_full_batches=not has_examples)
        loggers = _loggers(composed.logger, out)
    run_job(Job(config, out, database, blend or material, initial, loggers), origin)
    return Run(out.absolute(), read_metrics(RunFolder(out).metrics))


def _starting_model(composed: Composed) -> str | None:
    """Return `init`, or what it stood for when the run began: a commit, or the run's own copy."""
    if not (composed.init and composed.out):
        return composed.init
    run, parent = RunFolder(Path(composed.out)), RunFolder(Path(composed.init))
    if not (run.has_weights and RUN_FORMAT.is_in(run.path)):
        return composed.init
    record = RunRecord.read(run.path)
    if record.pinned_init and record.init == composed.init:
        return record.pinned_init
    began_with = record.init or ""
    if run.init.exists() and os.path.realpath(began_with) == os.path.realpath(composed.init):
        return str(run.init)
    # Without a copy, the run began under 0.1.0, where another run stood for its finished model.
    if RUN_FORMAT.is_in(parent.path) and parent.model.is_dir():
        return str(parent.model)
    return composed.init


def logger_class(settings: Any) -> "type[Logger]":
    """Return the class of the Lightning logger that `settings` name."""
    from pytorch_lightning.loggers import Logger

    require(
        isinstance(settings, dict) and "_target_" in settings,
        "logger has no _target_; use logger=tensorboard, or name a Lightning logger's class",
    )
    target = settings["_target_"]
    if str(target).endswith(".TensorBoardLogger"):
        import_extra("tensorboard", "tensorboard")
    with _reporting_logger_errors(target):
        kind = hydra.utils.get_object(target)
        if not (isinstance(kind, type) and issubclass(kind, Logger)):
            raise TypeError("it is not a Lightning logger")
    return kind


def _loggers(settings: Any, out: Path) -> list["Logger"]:
    """Make the Lightning logger to use beside `metrics.csv`, if `settings` name one."""
    if not settings:
        return []
    kind, options = logger_class(settings), dict(settings)
    if "save_dir" in inspect.signature(kind).parameters:
        options.setdefault("save_dir", str(out))
    with _reporting_logger_errors(options.pop("_target_")):
        return [kind(**options)]


@contextmanager
def _reporting_logger_errors(target: object) -> Iterator[None]:
    try:
        yield
    except (ImportError, TypeError, ValueError) as error:
        raise RetroError(f"cannot use logger._target_ {target}: {one_line(error)}") from error

"""Opening a checkpoint as a model: a run's newest one, or a plain Lightning `Trainer`'s."""

import dataclasses
import logging
import pickle
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from retro.checkpoint.model_folder import MODEL_FORMAT, ModelFolder
from retro.checkpoint.run_folder import RunFolder, RunRecord, checkpoints_in, step_of
from retro.checkpoint.stored_model import Recipe, StoredModel
from retro.checkpoint.training_state import CHECKPOINT_FORMAT, WEIGHT_PREFIX, Checkpoint, damage_in
from retro.config import RetroConfig
from retro.errors import RetroError, is_out_of_memory, one_line, require
from retro.parallel.groups import Group
from retro.storage import PARSE_ERRORS, file_digest, fingerprint, is_hub_name
from retro.tokenizer import TOKENIZER_FORMAT, Tokenizer, open_tokenizer
from retro.tokenizer.loading import tokenizer_from_files

log = logging.getLogger(__name__)

_Opener = Callable[[str], StoredModel]  # opens any kind of model by its name


def open_run(run: RunFolder, open_base: _Opener) -> StoredModel:
    """Open a run's newest weights: its model, or a later checkpoint that is not damaged."""
    has_model = MODEL_FORMAT.is_in(run.model)
    lacking = "checkpoint"
    for path in reversed(checkpoints_in(run.checkpoints)):
        if has_model and not _is_newer_than_model(path, run):
            break
        damage = damage_in(path, Group(), step_of(path))
        if not damage:
            log.info("%s has not finished; using its newest weights, %s", run.path, path)
            return CheckpointModel.open_verified(path, open_base)
        log.warning("Passing over %s, which is damaged (%s)", path, damage)
        lacking = "sound checkpoint"
    require(
        run.model.is_dir(),
        f"the run {run.path} has no {lacking} yet; wait for one, or resume it with `retro.train`",
    )
    return ModelFolder.open(run.model)


def _is_newer_than_model(checkpoint: Path, run: RunFolder) -> bool:
    if (step := RunRecord.read(run.path).model_step) is not None:
        return step_of(checkpoint) > step
    # A run of version 1 does not record the step, so compare a weight. If the run kept checkpoints,
    # its newest one equals the model unless training went on.
    if run.latest_settings().get("trainer", {}).get("enable_checkpointing") is False:
        return False
    with suppress(RetroError):  # a damaged checkpoint is not preferred
        stored = Checkpoint(checkpoint)
        name = max(stored.weight_names, key=lambda name: stored.read_full(name).ndim)
        saved = ModelFolder.open(run.model).tensor(name.removeprefix(WEIGHT_PREFIX))
        if saved is not None:
            return not torch.equal(saved, stored.read_full(name).to(saved.dtype))
    return False


@dataclass(frozen=True)
class CheckpointModel(StoredModel):
    """The model in one of a run's checkpoints."""

    checkpoint: Checkpoint
    base: StoredModel | None  # has the frozen weights, which a checkpoint leaves out

    @classmethod
    def open(cls, path: Path, open_base: _Opener) -> "CheckpointModel":
        """Verify the checkpoint at `path`, and open it. `open_base` opens any frozen base model."""
        damage = damage_in(path, Group())
        require(not damage, f"{path} is damaged ({damage}); restore it, or use an older one")
        return cls.open_verified(path, open_base)

    @classmethod
    def open_verified(cls, path: Path, open_base: _Opener) -> "CheckpointModel":
        """Open a checkpoint whose checksums the caller has verified."""
        checkpoint, run = Checkpoint(path), RunFolder(path.resolve().parent.parent)
        if checkpoint.record.model is None:
            return cls._open_version_2(checkpoint, run, open_base)
        base = None
        if frozen := checkpoint.record.frozen_base:
            base = _frozen_base(path, run, open_base, **frozen)
        config = RetroConfig.from_dict(checkpoint.record.model)
        return cls(str(path), config, _tokenizer_in(path), checkpoint, base)

    @classmethod
    def _open_version_2(
        cls, checkpoint: Checkpoint, run: RunFolder, open_base: _Opener
    ) -> "CheckpointModel":
        """Open a checkpoint of version 2, taking its config and tokenizer from its run."""
        path, latest = checkpoint.folder, run.latest_settings()
        require(latest, f"{path} needs the files of its run; leave it in RUN/checkpoints")
        settings, base = RunRecord.read(run.path).settings, None
        config = RetroConfig.from_dict(latest["model"])
        if settings.get("optimizer.base_lr") == 0 and latest["init"]:
            base = _frozen_base(path, run, open_base, latest["init"], settings["--init"])
            length = max(base.config.sequence_length, config.sequence_length)
            config = dataclasses.replace(
                config, sequence_length=length, context_length=base.config.context_length
            )
        folders = [run.path]
        for key in ("db", "init"):
            if latest[key]:
                folders += _possible_paths(latest[key], run)
        tokenizer = _tokenizer_in(*(x for folder in folders for x in (folder, folder / "model")))
        base_tokenizer = base.tokenizer if base else None
        if tokenizer is None:
            return cls(str(path), config, base_tokenizer, checkpoint, base)
        tokenizer = tokenizer.with_chat_from(base_tokenizer)
        return cls(str(path), config, tokenizer, checkpoint, base)

    @property
    def dtype(self) -> torch.dtype | None:
        return torch.float32 if self.base else None  # as the base may be stored in another

    @property
    def recipe(self) -> Recipe:
        return self.checkpoint.record.recipe or []

    def fingerprint(self) -> str:
        return fingerprint(list(self.checkpoint.files.values()))

    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        names = dict.fromkeys(
            key.removeprefix(WEIGHT_PREFIX) for key in self.checkpoint.weight_names
        )
        for name in names:
            if wanted is None or name in wanted:
                yield name, self.checkpoint.read_full(WEIGHT_PREFIX + name)
        if self.base:
            for name, tensor in self.base.tensors(wanted):
                if name not in names:
                    yield name, tensor

    def reading(self) -> AbstractContextManager[None]:
        return CHECKPOINT_FORMAT.reading(self.checkpoint.folder, SafetensorError, RuntimeError)


def _tokenizer_in(*folders: Path) -> Tokenizer | None:
    """Open the tokenizer of the first of `folders` that has one."""
    return next((open_tokenizer(x) for x in folders if TOKENIZER_FORMAT.is_in(x)), None)


def _possible_paths(name: str, run: RunFolder) -> list[Path]:
    """Return what a relative path may mean, as the run's working directory is not known."""
    return [folder / name for folder in (Path(), *run.path.parents)]


def _frozen_base(
    path: Path, run: RunFolder, open_base: _Opener, name: str, fingerprint: str
) -> StoredModel:
    """Find the model whose frozen weights the checkpoint at `path` was trained with."""
    if path.resolve().parent == run.checkpoints:
        for folder in (run.model, run.init):
            if MODEL_FORMAT.is_in(folder):
                return ModelFolder.open(folder)
    given = run.latest_settings().get("init") or name
    names = [str(x) for x in (Path(name), *_possible_paths(given, run)) if x.exists()]
    if not names and is_hub_name(name):
        names = [name]
    for candidate in names:
        base = open_base(candidate)
        if base.fingerprint() == fingerprint:
            return base
    raise RetroError(
        f"{path} leaves out the frozen weights of {name}, which is gone or has changed; restore it"
    )


@dataclass(frozen=True)
class LightningModel(StoredModel):
    """The model in a `.ckpt` file that a plain Lightning `Trainer` wrote."""

    weights: dict[str, Tensor]  # mapped from the file
    stored_recipe: Recipe

    @classmethod
    def open(cls, path: Path) -> "LightningModel":
        with _reading(path):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            config = content.get("hyper_parameters", {}).get("model")
            require(
                isinstance(config, dict),
                f"{path} holds no RetroConfig; load it with RetroModule.load_from_checkpoint(path, "
                "model=config), and save its model with save_pretrained",
            )
            tokenizer = None
            if "tokenizer" in content:
                tokenizer = tokenizer_from_files(content["tokenizer"])
            weights = {
                key.removeprefix(WEIGHT_PREFIX): tensor
                for key, tensor in content["state_dict"].items()
                if key.startswith(WEIGHT_PREFIX)
            }
        recipe = content.get("recipe", [])
        return cls(str(path), RetroConfig.from_dict(config), tokenizer, weights, recipe)

    @property
    def recipe(self) -> Recipe:
        return self.stored_recipe

    def fingerprint(self) -> str:
        return fingerprint(file_digest(Path(self.name)))

    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.weights.items():
            if wanted is None or name in wanted:
                yield name, tensor

    def reading(self) -> AbstractContextManager[None]:
        return _reading(Path(self.name))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*PARSE_ERRORS, RuntimeError, pickle.UnpicklingError) as error:
        if isinstance(error, RetroError) or is_out_of_memory(error):
            raise
        cause = one_line(error)
        if isinstance(error, pickle.UnpicklingError):
            cause = "it holds code"
        raise RetroError(
            f"cannot read {path} ({cause}); give a whole checkpoint of a RetroModule"
        ) from error

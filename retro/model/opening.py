"""Opening what a user names as a model: our model, run or checkpoint, or Hugging Face's model."""

import dataclasses
import os
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from retro.checkpoint.checkpoint_model import CheckpointModel, LightningModel, open_run
from retro.checkpoint.model_folder import MODEL_FORMAT, RECIPE, ModelFolder
from retro.checkpoint.run_folder import RUN_FORMAT, RunFolder
from retro.checkpoint.stored_model import StoredModel
from retro.checkpoint.training_state import CHECKPOINT_FORMAT
from retro.config import RetroConfig
from retro.errors import RetroError, one_line, require
from retro.model.lora import merged
from retro.pretrained.families import Family
from retro.pretrained.hf_config import family_of, native_config
from retro.pretrained.hf_weights import HuggingFaceWeights, Readers
from retro.pretrained.hugging_face import HuggingFaceFiles, holds_hf_model, open_tensors
from retro.storage import (
    PARSE_ERRORS,
    StrPath,
    file_digest,
    fingerprint,
    is_hub_name,
    is_our_output,
)
from retro.tokenizer import Tokenizer
from retro.tokenizer.huggingface import HuggingFaceTokenizer
from retro.tokenizer.loading import fetch_tokenizer
from retro.tokenizer.repository import HubError

ModelSource = StrPath | nn.Module | StoredModel


def open_model(source: ModelSource) -> StoredModel:
    """Open a model's config and tokenizer. Its weights are read later, by `load_into`."""
    if isinstance(source, StoredModel):
        return source
    if isinstance(source, nn.Module):
        return HuggingFaceModel.from_object(source)
    if is_hugging_face(source):
        return _open_repository(HuggingFaceFiles(os.fspath(source)))
    path = Path(source)
    if path.suffix == ".ckpt" and path.is_file():
        return LightningModel.open(path)
    if CHECKPOINT_FORMAT.is_in(path):
        return CheckpointModel.open(path, open_base)
    if path.name == "checkpoints" and RUN_FORMAT.is_in(path.parent):
        path = path.parent
    if RUN_FORMAT.is_in(path) and not MODEL_FORMAT.is_in(path):
        return open_run(RunFolder(path), open_base)
    return ModelFolder.open(path)


def open_base(name: str) -> StoredModel:
    """Open a model as a run starts from it: with any low-rank updates merged."""
    return merged(open_model(name))


def _open_repository(files: HuggingFaceFiles) -> StoredModel:
    """Open a folder of Hugging Face's, or a name on the Hub, which may hold a model of ours."""
    folder = files.our_folder()
    if folder is None:
        return HuggingFaceModel.from_files(files)
    MODEL_FORMAT.read(folder)  # which refuses a later version before weights are fetched
    with _reading(files.name):
        fetch_tokenizer(files)
        files.find(RECIPE)
        files.weight_files()
    return dataclasses.replace(
        ModelFolder.open(folder), name=files.name, pinned_name=files.pinned_name
    )


def is_hugging_face(source: StrPath) -> bool:
    """Return whether `source` is a folder of Hugging Face's files, or a name on the Hub."""
    path = Path(source)
    if path.exists():
        return holds_hf_model(path)
    return is_hub_name(source)


def is_ours(path: Path) -> bool:
    """Return whether `path` is a model, a run or a checkpoint that we wrote."""
    is_in_run = path.name == "checkpoints" and is_our_output(path.parent)
    return path.suffix == ".ckpt" or is_in_run or is_our_output(path)


def with_tokenizer(config: RetroConfig, tokenizer: Tokenizer) -> RetroConfig:
    """Return `config` with the tokenizer's special ids. Its own end-of-text ids become stop ids."""
    bos_id = tokenizer.bos_id if isinstance(tokenizer, HuggingFaceTokenizer) else None
    stop_ids = tuple(
        x for x in (config.eos_id, *config.stop_ids) if x >= 0 and x != tokenizer.eos_id
    )
    return dataclasses.replace(config, eos_id=tokenizer.eos_id, bos_id=bos_id, stop_ids=stop_ids)


@dataclasses.dataclass(frozen=True)
class HuggingFaceModel(StoredModel):
    """A Hugging Face model, whose config and tensors are given our names."""

    weights: HuggingFaceWeights
    files: list[Path]  # none for an object

    @classmethod
    def from_files(cls, files: HuggingFaceFiles) -> "HuggingFaceModel":
        """Open a folder, or a name on the Hub."""
        with _reading(files.name):
            hf_config = files.config()
            config = native_config(hf_config, files.generation_eos())  # before weights are fetched
            config = dataclasses.replace(config, original_name=files.hub_name)
            paths = files.weight_files()
            family, readers = family_of(hf_config.model_type), open_tensors(paths)
            model = cls._from_tensors(files.name, family, config, files.tokenizer(), readers, paths)
        return dataclasses.replace(model, pinned_name=files.pinned_name)

    @classmethod
    def from_object(cls, model: Any) -> "HuggingFaceModel":
        """Wrap a transformers model, with any tokenizer found where it was loaded from."""
        name = type(model).__name__
        require(
            hasattr(getattr(model, "config", None), "model_type"),
            f"a {name} is not a transformers model; give one, or a name or folder",
        )
        origin = HuggingFaceFiles(model.config.name_or_path or "")
        tokenizer = _tokenizer_at(origin)
        with _reading(name):
            family = family_of(model.config.model_type)
            generation = getattr(model, "generation_config", None)
            config = native_config(model.config, getattr(generation, "eos_token_id", None))
            config = dataclasses.replace(config, original_name=origin.hub_name)
            readers = {key: tensor.cpu for key, tensor in model.state_dict().items()}
            return cls._from_tensors(name, family, config, tokenizer, readers, [])

    @classmethod
    def _from_tensors(
        cls,
        name: str,
        family: Family,
        config: RetroConfig,
        tokenizer: HuggingFaceTokenizer | None,
        readers: Readers,
        files: list[Path],
    ) -> "HuggingFaceModel":
        weights = HuggingFaceWeights(family, config, readers)
        config = dataclasses.replace(config, tied_head=not weights.has_own_head)
        if tokenizer:
            config = with_tokenizer(config, tokenizer)
        return cls(name, config, tokenizer, weights, files)

    @property
    def dtype(self) -> torch.dtype | None:
        return torch.float32 if self.files else None

    def fingerprint(self) -> str:
        return fingerprint(*map(file_digest, self.files))

    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.weights.tensors(wanted):
            require(tensor.is_floating_point(), f"{name} is quantised; use the original weights")
            yield name, tensor

    def reading(self) -> AbstractContextManager[None]:
        return _reading(self.name)


def _tokenizer_at(origin: HuggingFaceFiles) -> HuggingFaceTokenizer | None:
    """Return the tokenizer at a model object's `origin`, which may be gone or have none."""
    try:
        if not origin.name or not is_hugging_face(origin.name):
            return None
        return origin.tokenizer()
    except HubError:
        raise
    except RetroError:
        return None


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Name the model in any error, and turn other libraries' errors into ours."""
    try:
        yield
    except RetroError as error:
        message = str(error)
        if not message.startswith(f"{name} "):
            message = f"in {name}, {message}"
        raise RetroError(message) from error
    except (*PARSE_ERRORS, ArithmeticError, RuntimeError, SafetensorError) as error:
        raise RetroError(
            f"the model {name} is damaged ({one_line(error)}); fetch or save it again"
        ) from error

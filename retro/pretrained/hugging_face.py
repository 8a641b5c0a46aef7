"""Finding and opening a Hugging Face model's files. No code in them is run."""

import json
import pickle
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from retro.errors import RetroError, import_extra, one_line
from retro.pretrained.hf_config import family_of
from retro.pretrained.hf_weights import Readers
from retro.storage import PARSE_ERRORS
from retro.tokenizer.huggingface import HuggingFaceTokenizer, published_tokenizer
from retro.tokenizer.repository import CONFIG, Repository

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class HuggingFaceFiles(Repository):
    """The files of one model, in a folder or on the Hub."""

    def config(self) -> Any:
        """Return the transformers config, if it is of a family that we support."""
        path = self.find(CONFIG)
        if path is None and not self.is_folder:
            if self.trusts_cache:
                raise self.unavailable("no connection")
            raise self.unavailable(f"no {CONFIG}")
        if path is None:
            raise RetroError(f"{CONFIG} is missing; give a whole model, with any adapter merged")
        family_of(json.loads(path.read_bytes()).get("model_type"))
        transformers = import_extra("transformers", "hf")
        try:
            return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        except Exception as error:  # its validators have classes of their own
            raise RetroError(f"{CONFIG} is not valid ({one_line(error)}); correct it") from error

    def generation_eos(self) -> Any:
        """Return the generation config's end token or tokens, if it has any."""
        path = self.find("generation_config.json")
        if path is None:
            return None
        return json.loads(path.read_bytes()).get("eos_token_id")

    def tokenizer(self) -> HuggingFaceTokenizer | None:
        return published_tokenizer(self)

    def weight_files(self) -> list[Path]:
        """Return the files of weights, fetching any that are not cached."""
        for file in _WEIGHTS:
            if single := self.find(file):
                return [single]
            if index := self.find(f"{file}.index.json"):
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                return [self.require(Path(name).name) for name in names]
        raise RetroError(f"there is no {' or '.join(_WEIGHTS)}; fetch the model's weights")


def holds_hf_model(folder: Path) -> bool:
    """Return whether `folder` holds a Hugging Face model, even one with a damaged config."""
    with suppress(*PARSE_ERRORS):
        return "model_type" in json.loads((folder / CONFIG).read_bytes())
    return any(
        (folder / f"{x}_config.json").exists() for x in ("tokenizer", "generation", "adapter")
    )


def _read_tensor(path: Path, name: str) -> torch.Tensor:
    # A mapping that stayed open would keep all that was read through it in the process's memory.
    with safe_open(path, framework="pt") as stored:
        return stored.get_tensor(name)


def open_tensors(files: list[Path]) -> Readers:
    """Return a reader for each tensor. Nothing is loaded yet."""
    readers: dict[str, Any] = {}
    for path in files:
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as stored:
                names = stored.keys()
            readers |= {name: partial(_read_tensor, path, name) for name in names}
            continue
        try:
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            raise RetroError(
                f"{path.name} is not a file of plain tensors; fetch it again, or use safetensors"
            ) from error
        readers |= {name: tensor.detach for name, tensor in state.items()}
    return readers

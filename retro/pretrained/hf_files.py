"""The files of a Hugging Face model, in a folder or on the hub. No code in them is run."""

import json
import pickle
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from retro.errors import RetroError, import_extra, one_line, require
from retro.pretrained.hf_options import family_of
from retro.pretrained.hf_weights import Readers
from retro.storage import PARSE_ERRORS
from retro.tokenizer.huggingface import HuggingFaceTokenizer
from retro.tokenizer.published import published_tokenizer
from retro.tokenizer.repository import CONFIG, Repository

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class HuggingFaceFiles(Repository):
    """The parts of one model."""

    def config(self) -> Any:
        path = self.find(CONFIG)
        if path is None and not self.is_folder:
            raise self.unavailable("no connection" if self.trusts_cache else f"no {CONFIG}")
        if path is None:
            raise RetroError(f"{CONFIG} is missing; give a whole model, with any adapter merged")
        family_of(json.loads(path.read_bytes()).get("model_type"))
        transformers = import_extra("transformers", "hf")
        try:
            return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        except Exception as error:  # its validators have classes of their own
            raise RetroError(f"{CONFIG} is not valid ({one_line(error)}); correct it") from error

    def generation_eos(self) -> Any:
        path = self.find("generation_config.json")
        return path and json.loads(path.read_bytes()).get("eos_token_id")

    def tokenizer(self) -> HuggingFaceTokenizer | None:
        return published_tokenizer(self)

    def weight_files(self) -> list[Path]:
        for file in _WEIGHTS:
            if whole := self.find(file):
                return [whole]
            if index := self.find(f"{file}.index.json"):
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                found = {name: self.find(Path(name).name) for name in names}
                for name, path in found.items():
                    require(path, f"{name} is missing; fetch the model again")
                return list(filter(None, found.values()))
        raise RetroError(f"there is no {' or '.join(_WEIGHTS)}; fetch the model's weights")


def holds_their_files(folder: Path) -> bool:
    """Even if its config is damaged or missing."""
    with suppress(*PARSE_ERRORS):
        return "model_type" in json.loads((folder / CONFIG).read_bytes())
    return any(
        (folder / f"{x}_config.json").exists() for x in ("tokenizer", "generation", "adapter")
    )


def open_tensors(files: list[Path]) -> Readers:
    """Maps the files, so that nothing is in memory before it is used."""
    readers: dict[str, Any] = {}
    for path in files:
        if path.suffix == ".safetensors":
            stored = safe_open(path, framework="pt")
            names = stored.keys()
            readers |= {name: partial(stored.get_tensor, name) for name in names}
            continue
        try:
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            raise RetroError(
                f"{path.name} is not a file of plain tensors; fetch it again, or use safetensors"
            ) from error
        readers |= {name: tensor.detach for name, tensor in state.items()}
    return readers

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

_CONFIG = "config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class HuggingFaceFiles:
    """A file of the hub's model `name` is downloaded when it is first asked for."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _find(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, file)).is_file() else None
        hub = import_extra("huggingface_hub", "hf")
        try:
            return Path(hub.hf_hub_download(self.name, file))
        except hub.errors.EntryNotFoundError as error:
            # Offline, a file that is not cached cannot be told from one that does not exist.
            if file == _CONFIG:
                raise self._unavailable(error) from error
            return None
        except Exception as error:  # the hub's and the transport's errors share no base class
            raise self._unavailable(error) from error

    def _unavailable(self, error: Exception) -> RetroError:
        return RetroError(
            f"{self.name} does not exist here, and Hugging Face did not supply it "
            f"({type(error).__name__}); check the path or name, your access and the connection"
        )

    def config(self) -> Any:
        path = self._find(_CONFIG)
        if path is None:
            raise RetroError(f"{_CONFIG} is missing; give a whole model, with any adapter merged")
        family_of(json.loads(path.read_bytes()).get("model_type"))
        transformers = import_extra("transformers", "hf")
        try:
            return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        except Exception as error:  # its validators have classes of their own
            raise RetroError(f"{_CONFIG} is not valid ({one_line(error)}); correct it") from error

    def generation_eos(self) -> Any:
        path = self._find("generation_config.json")
        return path and json.loads(path.read_bytes()).get("eos_token_id")

    def tokenizer(self) -> HuggingFaceTokenizer | None:
        # Without a vocabulary, transformers would make up an empty tokenizer.
        has_one = any(map(self._find, _VOCABULARIES))
        return HuggingFaceTokenizer.from_pretrained(self.name) if has_one else None

    def weight_files(self) -> list[Path]:
        for file in _WEIGHTS:
            if whole := self._find(file):
                return [whole]
            if index := self._find(f"{file}.index.json"):
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                found = {name: self._find(Path(name).name) for name in names}
                for name, path in found.items():
                    require(path, f"{name} is missing; fetch the model again")
                return list(filter(None, found.values()))
        raise RetroError(f"there is no {' or '.join(_WEIGHTS)}; fetch the model's weights")


def holds_their_files(folder: Path) -> bool:
    """Even if its config is damaged or missing."""
    with suppress(*PARSE_ERRORS):
        return "model_type" in json.loads((folder / _CONFIG).read_bytes())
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

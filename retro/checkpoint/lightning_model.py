"""A checkpoint of a plain Lightning `Trainer` as a model."""

import pickle
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from retro.checkpoint.stored_model import StoredModel
from retro.checkpoint.training_state import WEIGHT_PREFIX
from retro.config import RetroConfig
from retro.errors import RetroError, is_out_of_memory, one_line, require
from retro.storage import PARSE_ERRORS, file_digest, fingerprint
from retro.tokenizer.packing import tokenizer_from


@dataclass(frozen=True)
class LightningModel(StoredModel):
    weights: dict[str, Tensor]  # mapped from the file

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
            tokenizer = tokenizer_from(content["tokenizer"]) if "tokenizer" in content else None
            weights = {
                key.removeprefix(WEIGHT_PREFIX): tensor
                for key, tensor in content["state_dict"].items()
                if key.startswith(WEIGHT_PREFIX)
            }
        return cls(str(path), RetroConfig.from_dict(config), tokenizer, weights)

    def fingerprint(self) -> str:
        return fingerprint(file_digest(Path(self.name)))

    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        return (x for x in self.weights.items() if wanted is None or x[0] in wanted)

    def reading(self) -> AbstractContextManager[None]:
        return _reading(Path(self.name))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*PARSE_ERRORS, RuntimeError, pickle.UnpicklingError) as error:
        if isinstance(error, RetroError) or is_out_of_memory(error):
            raise
        cause = "it holds code" if isinstance(error, pickle.UnpicklingError) else one_line(error)
        raise RetroError(
            f"cannot read {path} ({cause}); give a whole checkpoint of a RetroModule"
        ) from error

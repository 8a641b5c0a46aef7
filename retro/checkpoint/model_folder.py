"""The model folder: a config, whole weights, and the tokenizer that they are bound to."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor, nn

from retro.checkpoint.tensors import read_tensors, tensor_files, write_tensors
from retro.config import RetroConfig
from retro.errors import require
from retro.parallel.sharding import shard_state
from retro.storage import Format, fingerprint, staged_folder
from retro.tokenizer import TOKENIZER_FORMAT, Tokenizer, open_tokenizer

MODEL_FORMAT = Format("model", "config.json", 1, made_by="retro train")
_OUR_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
    TOKENIZER_FORMAT.manifest,
)


def write_model_folder(
    folder: Path, config: RetroConfig, weights: Mapping[str, Tensor], tokenizer: Tokenizer | None
) -> None:
    """Write a model into `folder`, in place of any that is there. Other files are kept."""
    if MODEL_FORMAT.is_in(folder):
        MODEL_FORMAT.read(folder)  # refuses to overwrite another program's config.json
    else:
        require(
            not any(path for pattern in _OUR_FILES for path in folder.glob(pattern)),
            f"{folder} holds a database or another program's model; save to another folder",
        )
    require(not folder.is_file(), f"{folder} is a file; save the model to a folder")
    with staged_folder(folder, replaces=_OUR_FILES) as staging:
        write_tensors(staging, "model", weights)
        if tokenizer:
            tokenizer.save(staging)
        MODEL_FORMAT.write(staging, config.to_dict())


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    config: RetroConfig
    tokenizer: Tokenizer | None

    @classmethod
    def open(cls, path: Path) -> "ModelFolder":
        """Open a model folder, or the one inside a run."""
        require(
            path.suffix != ".nemo" or not path.is_file(),
            f"{path} is a NeMo archive; make a model of it with retro convert",
        )
        if not MODEL_FORMAT.is_in(path):
            require(
                (path / "model").is_dir() or not (path / "checkpoints").is_dir(),
                f"the run {path} has not finished; repeat its retro train command",
            )
            path = path / "model" if (path / "model").is_dir() else path
        config = RetroConfig.from_dict(MODEL_FORMAT.read(path))
        return cls(path, config, open_tokenizer(path) if TOKENIZER_FORMAT.is_in(path) else None)

    def fingerprint(self) -> str:
        """Of the weights, all of which it reads."""
        digests = []
        with MODEL_FORMAT.reading(self.path):
            for path in tensor_files(self.path, "model"):
                with path.open("rb") as file:
                    digests.append(hashlib.file_digest(file, "sha256").digest())
        return fingerprint(*digests)

    def load_into(self, model: nn.Module) -> None:
        with MODEL_FORMAT.reading(self.path, SafetensorError, RuntimeError):
            shards = shard_state(model, read_tensors(self.path, "model"))
            # Copied, so that the model does not depend on a mapped file that may be rewritten.
            model.load_state_dict({k: v.clone() for k, v in shards.items()}, assign=True)

"""The model folder: a config, whole weights, and the tokenizer that they are bound to."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor, nn

from retro.checkpoint.tensors import read_tensors, tensor_files, write_tensors
from retro.config import RetroConfig
from retro.errors import require
from retro.parallel.sharding import shard_state
from retro.storage import Format, file_digest, fingerprint, staged_folder
from retro.tokenizer import TOKENIZER_FORMAT, Tokenizer, open_tokenizer

MODEL_FORMAT = Format("model", "config.json", 1, made_by="retro train")
_OUR_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
    TOKENIZER_FORMAT.manifest,
)


def write_model_folder(
    folder: Path,
    config: RetroConfig,
    weights: Iterable[tuple[str, Tensor]],
    tokenizer: Tokenizer | None,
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
        with MODEL_FORMAT.reading(self.path):
            return fingerprint(*map(file_digest, tensor_files(self.path, "model")))

    def load_into(self, model: nn.Module, is_stage: bool = False, device: str = "cpu") -> None:
        """Give `model` its shards. Onto the device "meta", this only checks names and shapes."""
        names = model.state_dict().keys()
        with MODEL_FORMAT.reading(self.path, SafetensorError, RuntimeError):
            stored = read_tensors(self.path, "model")
            shards = shard_state(model, (x for x in stored if x[0] in names or not is_stage))
            for name, shard in shards.items():
                # Copied, so that the model does not depend on a mapped file that may be rewritten.
                shards[name] = shard.to(device, copy=True)
            model.load_state_dict(shards, assign=True)

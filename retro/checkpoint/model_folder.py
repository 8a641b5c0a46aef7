"""The model folder: a config, unsharded weights, the model's tokenizer, its recipe and a card."""

import json
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from retro.checkpoint.model_card import CARD, is_unedited, model_card
from retro.checkpoint.stored_model import Recipe, StoredModel
from retro.checkpoint.tensors import read_tensors, tensor_files, write_tensors
from retro.config import RetroConfig
from retro.errors import require
from retro.storage import Format, file_digest, fingerprint, staged_folder, write_json, write_text
from retro.tokenizer import TOKENIZER_FORMAT, Tokenizer, open_tokenizer
from retro.tokenizer.loading import TOKENIZER_FILES

MODEL_FORMAT = Format(
    "model",
    "config.json",
    2,
    made_by="`retro.train`",
    oldest=2,
    upgrade="with commit 2c2df69, load it with from_pretrained and call save_pretrained",
)
RECIPE = "retro_recipe.json"
_OUR_FILES = (
    RECIPE,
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
    recipe: Recipe | None = None,
) -> None:
    """Write a model into `folder`, in place of any that is there.

    Other files are kept, and so is a card that someone has edited.
    """
    if MODEL_FORMAT.is_in(folder):
        MODEL_FORMAT.read(folder)  # refuses to overwrite another program's config.json
    else:
        require(
            not any(path for name in (*_OUR_FILES, *TOKENIZER_FILES) for path in folder.glob(name)),
            f"{folder} holds a database, a run, or another program's model or tokenizer; save to "
            "another folder",
        )
    require(not folder.is_file(), f"{folder} is a file; save the model to a folder")
    with staged_folder(folder, replaces=_OUR_FILES) as staging:
        write_tensors(staging, "model", weights)
        if tokenizer:
            tokenizer.save(staging)
        if recipe:
            write_json(staging / RECIPE, recipe)
        if not (folder / CARD).exists() or is_unedited(folder / CARD):
            write_text(staging / CARD, model_card(config, tokenizer, recipe or []))
        MODEL_FORMAT.write(staging, config.to_dict())


@dataclass(frozen=True)
class ModelFolder(StoredModel):
    """The model in a folder that `write_model_folder` wrote."""

    path: Path

    @classmethod
    def open(cls, path: Path) -> "ModelFolder":
        require(
            path.suffix != ".nemo" or not path.is_file(),
            f"{path} is a NeMo archive; make a model of it with retro convert",
        )
        if not MODEL_FORMAT.is_in(path) and (path / "model").is_dir():  # all that is left of a run
            path = path / "model"
        config = RetroConfig.from_dict(MODEL_FORMAT.read(path))
        tokenizer = open_tokenizer(path) if TOKENIZER_FORMAT.is_in(path) else None
        return cls(str(path), config, tokenizer, path)

    @property
    def recipe(self) -> Recipe:
        if not (self.path / RECIPE).is_file():
            return []
        with MODEL_FORMAT.reading(self.path):
            return [dict(run) for run in json.loads((self.path / RECIPE).read_bytes())]

    def fingerprint(self) -> str:
        with MODEL_FORMAT.reading(self.path):
            return fingerprint(*map(file_digest, tensor_files(self.path, "model")))

    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in read_tensors(self.path, "model"):
            if wanted is None or name in wanted:
                yield name, tensor

    def reading(self) -> AbstractContextManager[None]:
        return MODEL_FORMAT.reading(self.path, SafetensorError, RuntimeError)

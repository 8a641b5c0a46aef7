"""The frozen sentence-transformers model of dense search, of which a database keeps a copy."""

import re
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from retro.config.database import DEFAULT_EMBEDDER, DatabaseConfig
from retro.errors import RetroError, import_extra, one_line, require
from retro.storage import Format, is_hub_name, split_revision
from retro.store.arrays import Array

EMBEDDER_FORMAT = Format("embedder", "retro_embedder.json", 1, made_by="`retro.prepare`")
# These were trained with prefixes, and say so only in prose.
_E5 = re.compile(r"e5-(small|base|large)(?!.*instruct)", re.IGNORECASE)
_E5_PREFIXES = {"query": "query: ", "passage": "passage: "}
_BATCH_SIZE = 128


class Embedder:
    """A database's copy of the model, which is loaded on first use. Any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder.absolute(), threading.Lock()
        manifest = EMBEDDER_FORMAT.read(folder)
        with EMBEDDER_FORMAT.reading(folder):
            self.name: str = manifest["name"]
            self.similarity: str = manifest["similarity"]
            self.width: int = manifest["width"]
            self.is_symmetric: bool = manifest["is_symmetric"]
            self._prefixes: dict[str, str] = manifest["prefixes"]

    @staticmethod
    def write(folder: Path, settings: DatabaseConfig) -> None:
        """Copy the model that `settings` name into `folder`, with the prefixes to use."""
        name = settings.embedder or DEFAULT_EMBEDDER
        model = _load(name)
        prefixes = _prefixes_for(model, name, settings)
        # A model may also have other weights or lengths for queries.
        probes = [_embed(model, ["word " * 99], kind, prefixes[kind]) for kind in prefixes]
        try:
            model.save(str(folder), create_model_card=False)
        except Exception as error:  # which is all that tokenizers raises for a full disk
            raise RetroError(
                f"cannot write {folder} ({one_line(error)}); check the free disk space"
            ) from error
        manifest = {
            "name": name,
            "similarity": model.similarity_fn_name,
            "width": probes[0].shape[1],
            "is_symmetric": len(set(prefixes.values())) == 1
            and np.array_equal(probes[0], probes[1]),
            "prefixes": prefixes,
        }
        EMBEDDER_FORMAT.write(folder, manifest)

    @cached_property
    def _model(self) -> Any:
        return _load(str(self._folder))

    def embed(self, texts: Sequence[str], kind: str) -> Array:
        """Return float16 vectors [texts, width] for texts of the `kind` "query" or "passage"."""
        with self._lock:
            return _embed(self._model, texts, kind, self._prefixes[kind])


def _prefixes_for(model: Any, name: str, settings: DatabaseConfig) -> dict[str, str]:
    """Return the text to put before a "query" and a "passage": the user's, or else the model's."""
    known = {kind: text for kind, text in model.prompts.items() if text}
    if _E5.search(Path(name).name):
        known = _E5_PREFIXES | known
    default = known.get(model.default_prompt_name, "")
    passage = (known[kind] for kind in ("document", "passage", "corpus") if kind in known)
    prefixes = {"query": known.get("query", default), "passage": next(passage, default)}
    given = {"query": settings.query_prefix, "passage": settings.passage_prefix}
    return prefixes | {kind: text for kind, text in given.items() if text is not None}


def _embed(model: Any, texts: Sequence[str], kind: str, prefix: str) -> Array:
    encode = model.encode_query if kind == "query" else model.encode_document
    vectors: Array = encode(
        list(texts),
        prompt=prefix,
        batch_size=_BATCH_SIZE,
        show_progress_bar=False,
        normalize_embeddings=model.similarity_fn_name == "cosine",
    )
    return vectors.astype(np.float16)


def load_model(kind: str, name: str, role: str) -> Any:
    """Load the model `name` as sentence-transformers' class `kind`. Errors call it the `role`."""
    require(
        Path(name).is_dir() or is_hub_name(name),
        f"the {role} {name} does not exist; check the path",
    )
    library = import_extra("sentence_transformers", "dense")
    import_extra("transformers", "dense").logging.disable_progress_bar()
    import torch

    # It would otherwise take the GPU that has this rank's number, which may not exist.
    device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
    repository, revision = split_revision(name)
    options = {"revision": revision, "device": device, "trust_remote_code": False}
    try:
        return getattr(library, kind)(repository, **options)
    except Exception as error:  # the hub client and the parsers share no base class
        raise RetroError(
            f"cannot load the {role} {name} ({one_line(error)}); give a sentence-transformers "
            "model's name or folder"
        ) from error


def _load(name: str) -> Any:
    return load_model("SentenceTransformer", name, "embedder")

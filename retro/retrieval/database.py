"""The `Database`: a tokenizer, a token store in two splits, its index, and its neighbours."""

import copy
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from retro.config import RetroConfig
from retro.data.corpus import Document
from retro.data.store import ABSENT, Array, Segment, TokenStore, write_segments
from retro.errors import one_line, require
from retro.retrieval.lexical import LexicalIndex
from retro.retrieval.neighbors import NeighborTable
from retro.storage import Format, StrPath, fingerprint
from retro.tokenizer import Tokenizer, open_tokenizer
from retro.tokenizer.base import NO_EOS_ID

DATABASE_FORMAT = Format("database", "database.json", 1, made_by="retro prepare")
SPLITS = ("train", "validation")
# Documents to retrieve from, in an imported database that keeps them apart from its splits.
RETRIEVAL = "retrieval"

Prefixes = str | Iterable[str] | None


def describe_stores(stores: Mapping[str, TokenStore]) -> dict[str, object]:
    """The manifest of a database with these splits, and perhaps a retrieval set."""
    return {
        "chunk_size": stores["train"].chunk_size,
        "retriever": "lexical",
        **{name: [s.folder.name for s in store.segments] for name, store in stores.items()},
    }


@dataclass(frozen=True)
class Passage:
    """A chunk of a document with its continuation: two chunks, or fewer at the document's end."""

    document: str
    text: str
    token_ids: list[int]
    score: float


class Database:
    """A folder made by `retro prepare` or `convert`. Opening it maps its large files."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        manifest = DATABASE_FORMAT.read(self.path)
        with DATABASE_FORMAT.reading(self.path):
            self.tokenizer = open_tokenizer(self.path)
            self.chunk_size: int = manifest["chunk_size"]
            self._retriever: str = manifest["retriever"]
            segments = {
                part: [Segment(self.path / "segments" / name) for name in manifest[part]]
                for part in (*SPLITS, *({RETRIEVAL} & manifest.keys()))
            }
            self._parts = {part: self._store(found) for part, found in segments.items()}
            self._source = self._parts.get(RETRIEVAL, self._parts["train"])  # of stored neighbours
            searched = segments.get(RETRIEVAL, segments["train"] + segments["validation"])
            self._index = LexicalIndex(self._store(searched))
        contents = [[segment.fingerprint for segment in found] for found in segments.values()]
        maps = manifest.get("neighbor_maps", [])
        self.fingerprint = fingerprint(contents, self.chunk_size, self._retriever, *maps)

    @classmethod
    def open(cls, path: StrPath) -> "Database":
        return cls(path)

    def _store(self, segments: list[Segment]) -> TokenStore:
        return TokenStore(segments, self.chunk_size, self.tokenizer)

    def info(self) -> dict[str, Any]:
        def counts(store: TokenStore) -> dict[str, int]:
            return {
                "documents": store.num_documents,
                "tokens": store.num_tokens,
                "chunks": store.num_chunks,
            }

        return {
            **counts(self._index.store),
            "chunk_size": self.chunk_size,
            "vocab_size": self.tokenizer.vocab_size,
            "retriever": self._retriever,
            **{part: counts(store) for part, store in self._parts.items()},
        }

    def model_settings(self) -> dict[str, int]:
        """The fields of `RetroConfig` that a model takes from its database."""
        tokenizer = self.tokenizer
        return {
            "vocab_size": tokenizer.vocab_size,
            "pad_id": tokenizer.pad_id,
            "eos_id": tokenizer.eos_id,
            "chunk_size": self.chunk_size,
        }

    def check_model(
        self, config: RetroConfig, tokenizer: Tokenizer | None, name: str = "MODEL"
    ) -> None:
        """Refuse a model that would misread this database's tokens."""
        chunk_size = config.chunk_size if config.retrieves else self.chunk_size
        remedy = (
            f"make one that fits: retro prepare CORPUS --out NEW_DB --tokenizer "
            f"{shlex.quote(name)} --chunk-size {chunk_size}"
        )
        require(
            tokenizer is None or tokenizer.encodes_like(self.tokenizer),
            f"the model and {self.path} have different tokenizers; {remedy}",
        )
        require(
            not config.retrieves or config.chunk_size == self.chunk_size,
            f"the model has chunk size {config.chunk_size}, and {self.path} has {self.chunk_size}; "
            f"{remedy}",
        )
        require(
            config.vocab_size >= self.tokenizer.vocab_size,
            f"the model's vocab_size is {config.vocab_size}, and the tokenizer of {self.path} has "
            f"{self.tokenizer.vocab_size} ids; give the model that many",
        )
        for name in ("pad_id", "eos_id"):
            theirs, ours = getattr(config, name), getattr(self.tokenizer, name)
            require(
                ours in (theirs, NO_EOS_ID) or not 0 <= theirs < self.tokenizer.vocab_size,
                f"the model's {name} is {theirs}, which means another token in {self.path}; "
                f"give both the same one, where the database now has {ours}",
            )

    def search(self, text: str, k: int = 2, *, document_prefixes: Prefixes = None) -> list[Passage]:
        """Up to `k` passages that share tokens with `text`, best first.

        With `document_prefixes`, it is as if there were only the documents whose ids start so.
        """
        text = text.encode(errors="replace").decode()  # a command line can hold stray bytes
        # A word is tokenized differently after a space, and the query does not say which it means.
        plain, spaced = self.tokenizer.encode(text), self.tokenizer.encode(" " + text)
        query = [*plain, ABSENT, *([] if spaced[1:] == plain else spaced)]
        return self._passages(np.array([query]), k, document_prefixes, continuing=False)[0]

    def search_chunks(
        self, chunks: Array, k: int, document_prefixes: Prefixes = None
    ) -> list[list[Passage]]:
        """The passages to read after each of `chunks` [count, m], found as in training."""
        return self._passages(chunks, k, document_prefixes, continuing=True)

    def checked_prefixes(self, prefixes: Prefixes) -> tuple[str, ...] | None:
        """Refuse a filter that lets no document through, which is most likely misspelt."""
        if prefixes is None:
            return None
        listed = (prefixes,) if isinstance(prefixes, str) else tuple(prefixes)
        require(all(isinstance(x, str) for x in listed), "a document prefix must be a string")
        require(
            len(self._index.chunks_of(listed)),
            f"no document's id starts with {one_line(list(listed))}; "
            f"ids look like {self._index.store.document_id(0)!r}",
        )
        return listed

    def _passages(
        self, queries: Array, k: int, prefixes: Prefixes, continuing: bool
    ) -> list[list[Passage]]:
        require(k >= 1, f"k is {k}; ask for at least one passage")
        store = self._index.store
        prefixes = self.checked_prefixes(prefixes)
        within = self._index.chunks_of(prefixes) if prefixes else None
        chunks, scores = self._index.search(
            queries, min(k, store.num_chunks), continuing=continuing, within=within
        )

        def passage(place: Array, score: float) -> Passage:
            ids = [t for t in store.read(place, 2 * self.chunk_size).tolist() if t != ABSENT]
            return Passage(store.document_id(place[0]), self.tokenizer.decode(ids), ids, score)

        return [
            [passage(*found) for found in zip(places, row, strict=True) if found[0][0] != ABSENT]
            for places, row in zip(store.places(chunks), scores.tolist(), strict=True)
        ]

    def without_validation(self) -> "Database":
        """This database, with searches that leave out the validation split."""
        view = copy.copy(self)
        view._index = LexicalIndex(self._source)
        return view

    def table(self, split: str) -> NeighborTable:
        """A split's chunks with their stored neighbours, of which none is held out."""
        folder = self.path / "neighbors" / split
        return NeighborTable.open(folder, self._parts[split], self._source)

    def join(self, documents: Iterable[Document], folder: Path) -> NeighborTable:
        """Tokenize other `documents` into `folder`, with neighbours as the splits have."""
        text = self._store(write_segments(folder / "segments", documents, self.tokenizer))
        return NeighborTable.build(folder / "neighbors", text, LexicalIndex(self._source))

    def open_joined(self, folder: Path) -> NeighborTable:
        """Open what `join` wrote."""
        text = self._store([Segment(path) for path in sorted(folder.glob("segments/*"))])
        return NeighborTable.open(folder / "neighbors", text, self._source)

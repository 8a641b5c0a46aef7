"""The `Database`: a tokenizer, a token store in two splits, its index, and its neighbours."""

import copy
import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from retro.config import RetroConfig
from retro.corpus.corpus import Document
from retro.corpus.inputs import Documents, open_corpus
from retro.errors import RetroError, one_line, require
from retro.retrieval.build.builder import Builder
from retro.retrieval.build.edits import editing
from retro.retrieval.dedup.minhash import signatures_of
from retro.retrieval.index.retriever import MOST_RESULTS, Index
from retro.retrieval.neighbors import NeighborTable, open_places
from retro.retrieval.snapshot import DatabaseState, Snapshot
from retro.retrieval.verifying import verify
from retro.storage import Lease, StrPath, nearest_folder
from retro.store.arrays import ABSENT, Array
from retro.store.segments import Segment
from retro.store.spool import spooled
from retro.store.token_store import TokenStore
from retro.tokenizer import Tokenizer
from retro.tokenizer.base import NO_EOS_ID

Prefixes = str | Iterable[str] | None


@dataclass(frozen=True)
class Passage:
    """A chunk of a document with its continuation: two chunks, or fewer at the document's end."""

    document: str
    text: str
    token_ids: list[int]
    score: float


class Database:
    """A folder made by `retro prepare` or `convert`. Opening it maps its large files.

    Each call sees the latest edit, whichever process made it.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self._snapshot = snapshot = Snapshot.open(self.path)
        self.tokenizer, self.chunk_size = snapshot.tokenizer, snapshot.manifest.chunk_size
        self._hides_validation = False
        self._pin: Lease | None = None

    @classmethod
    def open(cls, path: StrPath) -> "Database":
        return cls(path)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as its path, so that a worker opens the same view of the same files."""
        state = self.state if self._pin else None
        return _reopened, (self._snapshot.folder, state, self._hides_validation)

    def _latest(self) -> Snapshot:
        if self._pin:
            return self._snapshot
        try:
            self._snapshot = latest = self._snapshot.latest()
        except RetroError:
            # NFS and FUSE do not let a deleted database's folder go while its files are mapped.
            self._snapshot = self._snapshot.emptied()
            raise
        return latest

    def refresh(self) -> None:
        """Follow any edit now, and so let go of the files that it has deleted.

        Like every call, this raises a `RetroError` while the folder holds no database, or one with
        another tokenizer or chunk size.
        """
        self._latest()

    def _index(self) -> Index:
        snapshot = self._latest()
        return snapshot.source if self._hides_validation else snapshot.searched

    @property
    def fingerprint(self) -> str:
        return self._latest().fingerprint

    def info(self) -> dict[str, Any]:
        return self._latest().info(self._index())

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
            f"make one that fits: `retro.prepare(CORPUS, out=NEW_DB, tokenizer={name!r}, "
            f"chunk_size={chunk_size})`"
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
        """Up to `k` different passages that are like `text`, best first.

        With `document_prefixes`, it is as if there were only the documents whose ids start so.
        """
        index, prefixes = self._index(), self.checked_prefixes(document_prefixes)
        text = text.encode(errors="replace").decode()  # a command line can hold stray bytes
        # A word is tokenized differently after a space, and the query does not say which it means.
        plain, spaced = self.tokenizer.encode(text), self.tokenizer.encode(" " + text)
        query = np.array([[*plain, ABSENT, *(spaced if plain and spaced[1:] != plain else [])]])
        vectors = index.embedder.embed([text], "query") if index.embedder else None
        return self._passages(
            index, query, k, vectors=vectors, prefixes=prefixes, continuing=False
        )[0]

    def search_chunks(
        self, chunks: Array, k: int, document_prefixes: Prefixes = None
    ) -> list[list[Passage]]:
        """The passages to read after each of `chunks` [count, m], found as in training.

        A filter may match nothing, as its documents can be removed in the middle of a generation.
        """
        return self._passages(self._index(), chunks, k, prefixes=_listed(document_prefixes))

    def checked_prefixes(self, prefixes: Prefixes) -> tuple[str, ...] | None:
        """Refuse a filter that lets no document through, which is most likely misspelt."""
        listed, index = _listed(prefixes), self._index()
        if listed is not None and not index.count_chunks(listed):
            # No id is given as an example, as a server's client may be kept to a prefix.
            raise RetroError(
                f"no document's id starts with {one_line(list(listed))}; check the prefix"
            )
        return listed

    def _passages(
        self, index: Index, queries: Array, k: int, **options: Any
    ) -> list[list[Passage]]:
        require(k >= 1, f"k is {k}; ask for at least one passage")
        store = index.store
        places, scores = index.search(queries, min(k, MOST_RESULTS), **options)
        tokens = store.read(places, 2 * self.chunk_size)

        def passage(document: int, row: Array, score: float) -> Passage:
            ids = row[row != ABSENT].tolist()
            text = self.tokenizer.decode_excerpt(ids)
            return Passage(store.document_id(document), text, ids, score)

        return [
            [passage(*found) for found in zip(*query, strict=True) if found[0] != ABSENT]
            for query in zip(places[..., 0].tolist(), tokens, scores.tolist(), strict=True)
        ]

    def without_validation(self) -> "Database":
        """This database, with searches that leave out the validation split."""
        view = copy.copy(self)
        view._hides_validation = True
        return view

    def pinned(self) -> "Database":
        """This database as it is now, whatever edits follow."""
        view = copy.copy(self)
        view._pin = self._pin or Lease(self._snapshot.folder)
        view._snapshot = self._latest()
        return view

    @property
    def state(self) -> DatabaseState:
        return DatabaseState.of(self._latest())

    def pinned_at(self, state: DatabaseState) -> "Database | None":
        """Return this database as it was in `state`, or None if it has been written anew since."""
        view = self.pinned()
        if snapshot := state.within(view._snapshot):
            view._snapshot = snapshot
            return view
        return None

    def add(self, documents: Documents, *, replace: bool = False, **reading: Any) -> dict[str, int]:
        """Add a corpus's path, a list of paths, a dictionary from ids to texts, or such pairs.

        A known id replaces its document. If the id is a file's name, and the document came from
        another file of that name, this needs `replace`. Paths take `text_field`, `id_field`,
        `id_prefix`, `encoding` and `skip_bad_records`. Returns how many were `added`, `replaced`,
        `unchanged` and `excluded`.
        """
        added = open_corpus(documents, may_be_empty=True, **reading)
        with editing(self._latest()) as edit:
            return edit.add(added, replace)

    def remove(self, ids: str | Iterable[str]) -> dict[str, int]:
        """Never return these documents again. If one is unknown, none is removed."""
        with editing(self._latest()) as edit:
            return edit.remove([ids] if isinstance(ids, str) else list(ids))

    def compact(self) -> dict[str, int]:
        """Erase removed documents from disk, and let stored neighbours include the added ones."""
        with editing(self._latest()) as edit:
            counts = edit.compact()
        self.refresh()
        return counts

    def verify(self) -> dict[str, int]:
        """Check every file against its checksum. Damage raises a `RetroError`."""
        return verify(self._snapshot.folder)

    def table(self, split: str) -> NeighborTable:
        """A split's chunks with their stored neighbours, of which none is held out."""
        return self._latest().table(split)

    def join(self, documents: Iterable[Document], folder: Path) -> NeighborTable:
        """Tokenize other `documents` into `folder`, with neighbours as the splits have."""
        snapshot = self._latest()
        manifest, source = dataclasses.replace(snapshot.manifest, revision=0), snapshot.source
        builder = Builder(folder, manifest, self.tokenizer, snapshot.embedder)
        with spooled(documents, nearest_folder(folder)) as spool:
            texts = (text for _, text in spool)
            signatures = signatures_of(texts) if builder.finds_near_duplicates else None
            text = builder.tokenize(spool, np.arange(len(spool)), signatures)
        builder.neighbors("neighbors", text, source, source.store.find(text))
        return self.open_joined(folder)

    def open_joined(self, folder: Path) -> NeighborTable:
        """Open what `join` wrote."""
        source = self._latest().source.store
        text = source.of([Segment(path) for path in sorted(folder.glob("segments/[0-9]*"))])
        return NeighborTable(text, source, [open_places(folder / "neighbors", text, source)])

    @property
    def has_own_neighbors(self) -> bool:
        """Whether its search found the stored neighbours, and not another project's."""
        return not self._latest().manifest.neighbor_maps

    def current_validation(self, folder: Path) -> NeighborTable:
        """The validation split, searched again into `folder` if its neighbours lack additions."""
        table = self.table("validation")
        is_stale = self._latest().manifest.has_additions and self.has_own_neighbors
        return self.search_again(table.text, folder) if is_stale and table.blocks else table

    def search_again(self, text: TokenStore, folder: Path, fraction: float = 1) -> NeighborTable:
        """Find the neighbours of `text` in a `fraction` of the documents that give stored ones.

        Their digests choose them, so a smaller fraction is part of a larger one.
        """
        snapshot = self._latest()
        whole, stored = snapshot.source.store, text.stored
        order = whole.present[np.argsort(whole.digests[whole.present], kind="stable")]
        dropped = np.union1d(whole.removed, order[math.ceil(fraction * len(order)) :])
        builder = Builder(folder, snapshot.manifest, self.tokenizer, snapshot.embedder)
        shard = builder.index(whole.of(whole.segments, dropped), snapshot.source.shards)
        own = snapshot.indexes.get("validation")
        own = own if own and own.store is text else None
        same = np.full(text.num_documents, ABSENT) if own else whole.find(stored)
        builder.neighbors("neighbors", stored, shard, same, own)
        places = open_places(folder / "neighbors", stored, shard.store)
        return NeighborTable(text, shard.store, [places])


def _reopened(path: Path, state: DatabaseState | None, hides_validation: bool) -> Database:
    latest = Database.open(path)
    database = latest.pinned_at(state) if state else latest
    if database is None:
        raise RetroError(f"{path} changed as the ranks started; start again")
    return database.without_validation() if hides_validation else database


def _listed(prefixes: Prefixes) -> tuple[str, ...] | None:
    if prefixes is None:
        return None
    listed = (prefixes,) if isinstance(prefixes, str) else tuple(prefixes)
    require(all(isinstance(x, str) for x in listed), "a document prefix must be a string")
    return listed

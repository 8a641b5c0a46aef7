"""The `Database`: a tokenizer, a token store in two splits, its index, and its neighbours."""

import copy
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from retro.config import RetroConfig
from retro.config.database import MAX_NEIGHBORS, RetrieverName
from retro.corpus.corpus import Document
from retro.corpus.inputs import Documents, ReadingOptions, open_corpus
from retro.errors import RetroError, one_line, require, require_known
from retro.retrieval.build.edits import editing
from retro.retrieval.dedup.duplicates import exclusions_for
from retro.retrieval.index.builtin import as_retriever
from retro.retrieval.index.retriever import Chunks, Index, Retriever
from retro.retrieval.neighbors import given_places
from retro.retrieval.snapshot import DatabaseState, Snapshot, verify
from retro.retrieval.tables import GivenNeighbors, NeighborTables
from retro.storage import Lease, StrPath, fingerprint, require_path, scratch_folder
from retro.store.arrays import ABSENT, Array
from retro.tokenizer import Tokenizer
from retro.tokenizer.base import NO_EOS_ID

if TYPE_CHECKING:
    from torch import Tensor

Prefixes = str | Iterable[str] | None


@dataclass(frozen=True)
class Passage:
    """A chunk of a document with its continuation: two chunks, or fewer at the document's end."""

    document: str
    text: str
    token_ids: list[int]
    score: float


@dataclass(frozen=True)
class ModelInputs:
    """A text with its neighbours, as a batch of one for `RetroModel.forward`."""

    input_ids: "Tensor"  # [1, n]
    neighbor_ids: "Tensor"  # [1, n // m, r, 2m]
    passages: list[list[Passage]]  # `passages[c][j]` is what `neighbor_ids[0, c, j]` holds


class Database:
    """A folder made by `retro.prepare` or retro convert. Opening it maps its large files.

    Each call sees the latest edit, whichever process made it.
    """

    def __init__(self, path: StrPath, retriever: Retriever | RetrieverName | None = None) -> None:
        require_path(path, "db")
        self.path = Path(path)
        given = None if retriever is None else as_retriever(retriever)
        self._snapshot = snapshot = Snapshot.open(self.path, given)
        self.tokenizer, self.chunk_size = snapshot.tokenizer, snapshot.manifest.chunk_size
        self._hides_validation = False
        self._pin: Lease | None = None
        self._given: GivenNeighbors | None = None

    @classmethod
    def open(cls, path: StrPath, retriever: Retriever | RetrieverName | None = None) -> "Database":
        """Open the database in the folder `path`.

        One that was prepared with your own `retriever` needs it again in order to search. Any other
        retriever is used in place of the database's, also for training and scoring.
        """
        return cls(path, retriever)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as its path, so that a worker opens the same view of the same files."""
        return _reopened, self._description(self.state if self._pin else None)

    def __copy__(self) -> "Database":
        """Share the open files and the retriever's index, which `__reduce__` would not."""
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        return view

    def _description(self, state: DatabaseState | None) -> tuple[Any, ...]:
        snapshot = self._snapshot
        return snapshot.folder, snapshot.given_retriever, state, self._hides_validation, self._given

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

    def _live_index(self) -> Index:
        snapshot = self._latest()
        return snapshot.source if self._hides_validation else snapshot.searched

    @property
    def fingerprint(self) -> str:
        """A digest that changes with every edit."""
        return self._latest().fingerprint

    @property
    def tables(self) -> NeighborTables:
        """The neighbours that training and scoring read."""
        return NeighborTables(self._latest(), self._given)

    def info(self) -> dict[str, Any]:
        """Return the settings, and the counts of documents, tokens and chunks."""
        return self._latest().info(self._live_index())

    def model_settings(self) -> dict[str, int]:
        """Return the fields of `RetroConfig` that a model takes from its database."""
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
        """Refuse a model that would misread this database's tokens. A message calls it `name`."""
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
        for field in ("pad_id", "eos_id"):
            theirs, ours = getattr(config, field), getattr(self.tokenizer, field)
            require(
                ours in (theirs, NO_EOS_ID) or not 0 <= theirs < self.tokenizer.vocab_size,
                f"the model's {field} is {theirs}, which means another token in {self.path}; "
                f"give both the same one, where the database now has {ours}",
            )

    # Live search

    def search(self, text: str, k: int = 2, *, document_prefixes: Prefixes = None) -> list[Passage]:
        """Return up to `k` different passages that are like `text`, best first.

        With `document_prefixes`, only the documents whose ids start with one of them are searched.
        """
        require(isinstance(text, str), f"the query is a {type(text).__name__}; give one string")
        index, prefixes = self._live_index(), self.checked_prefixes(document_prefixes)
        text = text.encode(errors="replace").decode()  # a command line can hold stray bytes
        # A word is tokenized differently after a space, and the query does not say which it means.
        plain, spaced = self.tokenizer.encode(text), self.tokenizer.encode(" " + text)
        query = [*plain, ABSENT]
        if plain and spaced[1:] != plain:
            query += spaced
        return self._passages(index, np.array([query]), k, prefixes=prefixes, typed_text=text)[0]

    def search_chunks(
        self, chunks: Array, k: int, document_prefixes: Prefixes = None
    ) -> list[list[Passage]]:
        """Return the passages to read after each of `chunks` [count, m].

        They are ranked as stored neighbours are, but this search is live, and covers both splits.
        A filter may match nothing, as its documents can be removed in the middle of a generation.
        """
        return self._passages(self._live_index(), chunks, k, prefixes=_listed(document_prefixes))

    def checked_prefixes(self, prefixes: Prefixes) -> tuple[str, ...] | None:
        """Return a filter as a tuple. One that no document passes is refused as misspelt."""
        listed, index = _listed(prefixes), self._live_index()
        if listed is not None and not index.count_chunks(listed):
            # No id is given as an example, as a server's client may be kept to a prefix.
            raise RetroError(
                f"no document's id starts with {one_line(list(listed))}; check the prefix"
            )
        return listed

    def _passages(
        self, index: Index, queries: Array, k: int, **options: Any
    ) -> list[list[Passage]]:
        require(isinstance(k, numbers.Integral), f"k is {k!r}; give a whole number")
        require(k >= 1, f"k is {k}; ask for at least one passage")
        store = index.store
        places, scores = index.search(queries, min(k, MAX_NEIGHBORS), **options)
        tokens = store.read(places, 2 * self.chunk_size)

        def passage(document: int, row: Array, score: float) -> Passage:
            ids = row[row != ABSENT].tolist()
            text = self.tokenizer.decode_excerpt(ids)
            return Passage(store.document_id(document), text, ids, score)

        return [
            [passage(*found) for found in zip(*query, strict=True) if found[0] != ABSENT]
            for query in zip(places[..., 0].tolist(), tokens, scores.tolist(), strict=True)
        ]

    def model_inputs(self, text: str, config: RetroConfig) -> ModelInputs:
        """Return `text` and its neighbours as a model with `config` was trained to read them.

        So neighbours come from the training split, and never from a document that has this text or
        is its near-duplicate. A model with a `bos_id` first gets padding and that token.
        """
        import torch

        require(text and isinstance(text, str), "`text` must be a string that is not empty")
        require(isinstance(config, RetroConfig), "`config` is no RetroConfig; give model.config")
        require(config.retrieves, "this model reads no neighbours; `retro.retrofit` adds that")
        self.check_model(config, None)
        size, count = self.chunk_size, config.num_neighbors
        tables = self.tables
        source = tables.index_for_other_text()
        with scratch_folder() as folder:
            store = tables.tokenize([Document("", text)], folder)
        exclusions = exclusions_for(store, source.store, source.store.find_same(store))

        tokens = self.tokenizer.encode(text)
        queries = np.array(tokens[: len(tokens) // size * size], np.int64).reshape(-1, size)
        passages = []
        if len(queries):
            excluded = exclusions.for_documents(np.zeros(len(queries), np.int64))
            found = self._passages(source, queries, tables.width_for(count), excluded=excluded)
            passages = [best[:count] for best in found]
        if config.bos_id is not None:
            tokens = [*[config.pad_id] * (size - 1), config.bos_id, *tokens]
            passages.insert(0, [])
        neighbor_ids = torch.full((1, len(passages), count, 2 * size), config.pad_id)
        for chunk, best in enumerate(passages):
            for rank, passage in enumerate(best):
                ids = passage.token_ids
                neighbor_ids[0, chunk, rank, : len(ids)] = torch.tensor(ids)
        return ModelInputs(torch.tensor([tokens]), neighbor_ids, passages)

    # Views, which share this database's files

    def without_validation(self) -> "Database":
        """Return a view whose searches leave out the validation split."""
        view = copy.copy(self)
        view._hides_validation = True
        return view

    def pinned(self) -> "Database":
        """Return a view of this database as it is now, whatever edits follow."""
        view = copy.copy(self)
        view._pin = self._pin or Lease(self._snapshot.folder)
        view._snapshot = self._latest()
        return view

    @property
    def state(self) -> DatabaseState:
        """What it holds now, for `pinned_at` to find again."""
        return DatabaseState.of(self._latest())

    def pinned_at(self, state: DatabaseState) -> "Database | None":
        """Return this database as it was in `state`, or None if it has been written anew since."""
        view = self.pinned()
        if snapshot := state.within(view._snapshot):
            view._snapshot = snapshot
            return view
        return None

    def reopened_at(self, state: DatabaseState) -> "Database":
        """Return this view in another rank's `state`, which may be later than its own."""
        return _reopened(*self._description(state))

    def chunks(self, split: str = "train") -> Chunks:
        """Return the chunks of the split "train" or "validation", in `with_neighbors`'s order."""
        stores = self._latest().stores
        require(split in stores, f"`split` is {split!r}; it must be one of {', '.join(stores)}")
        return Chunks(stores[split])

    def with_neighbors(
        self, train: ArrayLike | None = None, validation: ArrayLike | None = None
    ) -> "Database":
        """Return a pinned view that trains and scores with neighbours that you have found.

        Each array [chunks, k] has a row for each of that split's `chunks`. It holds numbers of the
        training split's chunks, best first, or -1 for none. Those in a chunk's own document or its
        near-duplicates are dropped, and so are copies. Live search is not affected.
        """
        arrays = {"train": train, "validation": validation}
        given = {split: array for split, array in arrays.items() if array is not None}
        require(given, "there are no neighbours; give `train`, `validation` or both")
        view = self.pinned()
        snapshot, places = view._snapshot, {}
        for split, array in given.items():
            text, source = snapshot.stores[split], snapshot.source
            exclusions = exclusions_for(text.stored, source.store, snapshot.same_documents(text))
            places[split] = given_places(array, split, text, source, exclusions)
        digests = {split: fingerprint(x.shape, x.tobytes()) for split, x in places.items()}
        view._given = GivenNeighbors(places, fingerprint(digests, view.state.to_dict()))
        return view

    # Edits

    def add(self, documents: Documents, *, replace: bool = False, **reading: Any) -> dict[str, int]:
        """Add documents, in any form that `retro.prepare` takes.

        A known id replaces its document. If the id is a file's name, and the document came from
        another file of that name, this needs `replace`. It also takes `text_field`, `id_field`,
        `id_prefix`, `encoding` and `skip_bad_records`. Returns how many were `added`, `replaced`,
        `unchanged` and `excluded`.
        """
        require_known(reading, [*ReadingOptions.__optional_keys__, "id_prefix"])
        added = open_corpus(documents, may_be_empty=True, **reading)
        with editing(self._latest()) as edit:
            return edit.add(added, replace)

    def remove(self, ids: str | int | Iterable[str | int]) -> dict[str, int]:
        """Remove documents by their ids. If one is unknown, none is removed."""
        listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
        with editing(self._latest()) as edit:
            return edit.remove([str(name) for name in listed])

    def compact(self) -> dict[str, int]:
        """Erase removed documents from disk, and let stored neighbours include the added ones."""
        with editing(self._latest()) as edit:
            counts = edit.compact()
        self.refresh()
        return counts

    def verify(self) -> dict[str, int]:
        """Check every file against its checksum, and raise a `RetroError` for any damage."""
        return verify(self._snapshot.folder)


def _reopened(
    path: Path,
    retriever: Retriever | None,
    state: DatabaseState | None,
    hides_validation: bool,
    given: GivenNeighbors | None,
) -> Database:
    latest = Database.open(path, retriever)
    database = latest.pinned_at(state) if state else latest
    if database is None:
        raise RetroError(f"{path} changed as the ranks started; start again")
    database._hides_validation, database._given = hides_validation, given
    return database


def _listed(prefixes: Prefixes) -> tuple[str, ...] | None:
    if prefixes is None:
        return None
    listed = (prefixes,) if isinstance(prefixes, str) else tuple(prefixes)
    require(all(isinstance(x, str) for x in listed), "a document prefix must be a string")
    return listed

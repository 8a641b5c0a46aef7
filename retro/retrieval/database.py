"""The `Database`: a tokenizer, a token store in two splits, its index, and its neighbours."""

import copy
import dataclasses
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from retro.config import RetroConfig
from retro.config.database import DEFAULT_RERANKER, MAX_NEIGHBORS, RetrieverName
from retro.corpus.corpus import Document
from retro.corpus.inputs import Documents, ReadingOptions, open_corpus
from retro.errors import RetroError, one_line, require, require_known
from retro.retrieval.build.edits import editing
from retro.retrieval.build.upgrading import add_passages, suffix_index
from retro.retrieval.dedup.duplicates import exclusions_for
from retro.retrieval.index.builtin import as_retriever
from retro.retrieval.index.retriever import Chunks, Index, Retriever
from retro.retrieval.neighbors import given_places
from retro.retrieval.passages.passage import Passage
from retro.retrieval.passages.reranker import RERANKED, reranked
from retro.retrieval.passages.search import PassageIndex
from retro.retrieval.snapshot import DatabaseState, Snapshot, verify
from retro.retrieval.suffixes.index import SuffixIndex, suffixes_of
from retro.retrieval.suffixes.table import SuffixTable
from retro.retrieval.tables import GivenNeighbors, NeighborTables
from retro.storage import Lease, StrPath, fingerprint, require_path, scratch_folder
from retro.store.arrays import ABSENT, Array
from retro.tokenizer import Tokenizer
from retro.tokenizer.base import NO_EOS_ID

if TYPE_CHECKING:
    from torch import Tensor

Prefixes = str | Iterable[str] | None
_ADDING_OPTIONS = (*ReadingOptions.__optional_keys__, "id_prefix", "metadata_fields")


@dataclass(frozen=True)
class ModelInputs:
    """A text with its neighbours and look-ups, as a batch of one for `RetroModel.forward`."""

    input_ids: "Tensor"  # [1, n]
    neighbor_ids: "Tensor"  # [1, n // m, r, 2m]
    passages: list[list[Passage]]  # `passages[c][j]` is what `neighbor_ids[0, c, j]` holds
    suffix_matches: "Tensor | None"  # [1, n, k, 7], for a model with a suffix head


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
        return self._index_in(self._latest())

    def _index_in(self, snapshot: Snapshot) -> Index:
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
        chunk_size = config.chunk_size if config.reads_neighbors else self.chunk_size
        remedy = (
            f"make one that fits: `retro.prepare(CORPUS, out=NEW_DB, tokenizer={name!r}, "
            f"chunk_size={chunk_size})`"
        )
        require(
            tokenizer is None or tokenizer.encodes_like(self.tokenizer),
            f"the model and {self.path} have different tokenizers; {remedy}",
        )
        require(
            not config.reads_neighbors or config.chunk_size == self.chunk_size,
            f"the model has chunk size {config.chunk_size}, and {self.path} has {self.chunk_size}; "
            f"{remedy}",
        )
        require(
            config.vocab_size >= self.tokenizer.least_model_vocab_size,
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

    def suits(self, config: RetroConfig, tokenizer: Tokenizer | None) -> bool:
        """Return whether a model reads this database's tokens aright. Any can read its text."""
        try:
            self.check_model(config, tokenizer)
        except RetroError:
            return False
        return True

    # Documents

    def ids(self) -> list[str]:
        """Return the ids of the documents that are searched, sorted."""
        return sorted(self._live_index().store.numbers)

    def text(self, document: str | int, start: int = 0, end: int | None = None) -> str:
        """Return a document's text, or only its characters `start:end`."""
        index = self.passage_index()
        name, known = str(document), index.store.numbers
        require(name in known, f"there is no document {name!r}; `Database.ids` lists them")
        shard, number = index.locate(known[name])
        start, end, _ = slice(start, end).indices(shard.texts.length(number))
        return shard.texts.read(number, start, max(start, end))

    # Live search

    def search(
        self,
        text: str,
        k: int = 5,
        *,
        rerank: bool | str = False,
        document_prefixes: Prefixes = None,
        conversation: str = "",
    ) -> list[Passage]:
        """Return up to `k` different passages that are like `text`, best first.

        Args:
            rerank: Order the best by a cross-encoder: the default one, or the one that is named.
            document_prefixes: Search only the documents whose ids start with one of these.
            conversation: What was said before `text`. Its words count too, but less.
        """
        require(isinstance(text, str), f"the query is a {type(text).__name__}; give one string")
        require(isinstance(rerank, bool | str), f"`rerank` is {rerank!r}; give True or a name")
        k, prefixes = _checked_count(k), self.checked_prefixes(document_prefixes)
        # A command line can hold stray bytes.
        text, conversation = (x.encode(errors="replace").decode() for x in (text, conversation))
        count = max(k, RERANKED) if rerank else k
        passages = self.passage_index().search(text, count, prefixes, conversation)
        if rerank:
            model = DEFAULT_RERANKER if rerank is True else rerank
            passages = reranked(model, f"{conversation} {text}".strip(), passages)
        return [
            dataclasses.replace(x, token_ids=self.tokenizer.encode(x.text)) for x in passages[:k]
        ]

    def passage_index(self) -> PassageIndex:
        """Return what `search` ranks. A database of version 2 gains it at the first call."""
        snapshot = self._latest()
        if not snapshot.has_passages:
            add_passages(snapshot)
        return snapshot.passage_index(self._index_in(snapshot))

    def search_chunks(
        self, chunks: Array, k: int, document_prefixes: Prefixes = None
    ) -> list[list[Passage]]:
        """Return the passages to read after each of `chunks` [count, m].

        They are ranked as stored neighbours are, but this search is live, and covers both splits.
        A filter may match nothing, as its documents can be removed in the middle of a generation.
        """
        return self._passages(self._live_index(), chunks, k, prefixes=_listed(document_prefixes))

    def suffix_index(self, document_prefixes: Prefixes = None) -> SuffixIndex:
        """Return where generation looks suffixes up: in all that `search_chunks` covers."""
        snapshot = self._latest()
        return suffix_index(snapshot, self._index_in(snapshot).store, _listed(document_prefixes))

    @property
    def has_suffix_index(self) -> bool:
        """Whether `suffix_index` is ready. A database of version 2 gains it at the first call."""
        return self._latest().has_suffixes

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
        store = index.store
        places, scores = index.search(queries, _checked_count(k), **options)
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
        """Return `text` with its neighbours and look-ups, as training gives them to `config`.

        So both come from the training split, and never from a document that has this text or
        is its near-duplicate. A model with a `bos_id` first gets padding and that token.
        """
        import torch

        require(text and isinstance(text, str), "`text` must be a string that is not empty")
        require(isinstance(config, RetroConfig), "`config` is no RetroConfig; give model.config")
        require(config.retrieves, "this model reads no neighbours; `retro.retrofit` adds that")
        self.check_model(config, None)
        tables = self.tables
        source = tables.index_for_other_text() if config.reads_neighbors else tables.snapshot.source
        with scratch_folder() as folder:
            store = tables.tokenize([Document("", text)], folder)
        exclusions = exclusions_for(store, source.store, source.store.find_same(store))

        size, count, tokens = config.chunk_size, config.num_neighbors, self.tokenizer.encode(text)
        lead = [] if config.bos_id is None else [*[config.pad_id] * (size - 1), config.bos_id]
        queries = np.array(tokens[: len(tokens) // size * size], np.int64).reshape(-1, size)
        passages: list[list[Passage]] = [[] for _ in range(len(lead + tokens) // size)]
        if len(queries) and config.reads_neighbors:
            excluded = exclusions.for_documents(np.zeros(len(queries), np.int64))
            ranked = self._passages(source, queries, tables.width_for(count), excluded=excluded)
            passages[-len(queries) :] = (best[:count] for best in ranked)
        neighbor_ids = torch.full((1, len(passages), count, 2 * size), config.pad_id)
        for chunk, best in enumerate(passages):
            for rank, passage in enumerate(best):
                ids = passage.token_ids
                neighbor_ids[0, chunk, rank, : len(ids)] = torch.tensor(ids)

        matches = None
        if config.suffix_head:
            table = SuffixTable(
                lambda: suffix_index(tables.snapshot, source.store), lambda: exclusions
            )
            looked_up = np.array([[ABSENT] * len(lead) + tokens])
            matches = torch.from_numpy(
                table.matches(suffixes_of(looked_up), np.zeros_like(looked_up))
            )
        return ModelInputs(torch.tensor([lead + tokens]), neighbor_ids, passages, matches)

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
        `id_prefix`, `metadata_fields`, `encoding` and `skip_bad_records`. Returns how many were
        `added`, `replaced`, `unchanged` and `excluded`.
        """
        require_known(reading, _ADDING_OPTIONS)
        added = open_corpus(documents, may_be_empty=True, **reading)
        with editing(self._latest()) as edit:
            return edit.add(added, replace)

    def sync(
        self, paths: StrPath | Iterable[StrPath], *, replace: bool = False, **reading: Any
    ) -> dict[str, int]:
        """Add, replace and remove documents, so that those from `paths` match the files there.

        Files are read with the options that they were read with before, unless `add`'s are given.
        The documents of a file that cannot be read are kept. Returns `add`'s counts, and `removed`.
        """
        require_known(reading, _ADDING_OPTIONS)
        corpus = open_corpus(paths, **reading)
        given = [name for name, value in reading.items() if value is not None]
        with editing(self._latest()) as edit:
            return edit.sync(corpus, given, replace)

    def upgrade(self) -> None:
        """Give a database of version 2 its passage and suffix indexes now, and not on first use."""
        with editing(self._latest()):
            pass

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


def _checked_count(k: int) -> int:
    require(isinstance(k, numbers.Integral), f"k is {k!r}; give a whole number")
    require(k >= 1, f"k is {k}; ask for at least one passage")
    return min(int(k), MAX_NEIGHBORS)


def _listed(prefixes: Prefixes) -> tuple[str, ...] | None:
    if prefixes is None:
        return None
    listed = (prefixes,) if isinstance(prefixes, str) else tuple(prefixes)
    require(all(isinstance(x, str) for x in listed), "a document prefix must be a string")
    return listed

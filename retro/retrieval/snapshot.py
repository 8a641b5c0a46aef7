"""One revision of a database. Its files are mapped, so it outlives their deletion."""

import copy
import dataclasses
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from retro.errors import RetroError, require
from retro.retrieval.dedup.duplicates import same_documents
from retro.retrieval.index.builtin import BUILTIN, stored_name
from retro.retrieval.index.embedder import Embedder
from retro.retrieval.index.retriever import Index, Retriever
from retro.retrieval.index.shard import DENSE, IndexShard
from retro.retrieval.manifest import (
    DATABASE_FORMAT,
    EMBEDDER,
    SPLITS,
    Manifest,
    covered_segments,
    searched_sets,
)
from retro.retrieval.neighbors import NeighborTable, open_places
from retro.retrieval.passages.search import PassageIndex
from retro.retrieval.passages.shard import ARRAYS, PassageShard
from retro.retrieval.suffixes.index import SuffixIndex, filtered_indexes
from retro.retrieval.suffixes.shard import SUFFIX_FORMAT, SuffixShard
from retro.storage import fingerprint
from retro.store.arrays import Array
from retro.store.segments import SEGMENT_FORMAT, Segment
from retro.store.token_store import TokenStore
from retro.tokenizer import open_tokenizer

T = TypeVar("T")


def _stamp_of(folder: Path) -> object:
    """Return a value that changes with every commit."""
    # Opening the file makes NFS ask its server. Times can be coarse, and the checksum comes last.
    with suppress(OSError), (folder / DATABASE_FORMAT.manifest).open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        ending = os.pread(file.fileno(), 64, max(0, status.st_size - 64))
        return status.st_ino, status.st_mtime_ns, status.st_size, ending
    return None


def _between_edits(folder: Path, read: Callable[[], T]) -> T:
    """Call `read`, and again if it failed while an edit was committed, which deletes files."""
    while True:
        stamp = _stamp_of(folder)
        try:
            return read()
        except (RetroError, OSError):
            if stamp == _stamp_of(folder):
                raise


def _indexes_by_filter(
    shards: Mapping[Path, SuffixShard], store: TokenStore
) -> Callable[[tuple[str, ...] | None], SuffixIndex]:
    return filtered_indexes(store, [shards[x.folder] for x in store.segments if x.folder in shards])


class MissingRetriever(Retriever):
    """Stands in for a custom retriever that the database was opened without."""

    def __init__(self, folder: str, name: str) -> None:
        self.message = (
            f"{folder} is searched by the retriever {name}, which is code that it does not hold; "
            f"in Python, use Database.open({folder!r}, retriever=...) with that retriever"
        )

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RetroError(self.message)

    index = search = refuse


class Snapshot:
    """The files that one revision's manifest names, mapped and ready to be searched.

    `retriever` searches in place of the one that the manifest names. An `earlier` snapshot lends
    its embedder and segments, so that following an edit costs only what the edit changed.
    """

    def __init__(
        self, folder: Path, retriever: Retriever | None = None, earlier: "Snapshot | None" = None
    ) -> None:
        self.folder, self.stamp = folder.absolute(), _stamp_of(folder)
        self.manifest = manifest = Manifest.read(folder)
        self.given_retriever = retriever
        self._named_retriever = BUILTIN.get(manifest.retriever) or MissingRetriever(
            str(folder), manifest.retriever
        )
        self.retriever = self._named_retriever if retriever is None else retriever
        with DATABASE_FORMAT.reading(folder):
            self.tokenizer = open_tokenizer(folder)
            self.embedder: Embedder | None = None
            if earlier and earlier._embedder_files == self._embedder_files:
                self.embedder = earlier.embedder
            elif DENSE in manifest.stored_indexes:
                self.embedder = Embedder(folder / EMBEDDER)
            self.stores = {name: self._open_store(name, earlier) for name in manifest.sets}
            self._shards = {name: self._open_shards(name) for name in searched_sets(manifest.sets)}
            # By their segments' folders. A database of version 2 has none until it is upgraded.
            self.passage_shards = self._open_passages(earlier)
            # By their first segments' folders. The same holds for these.
            self.suffix_shards = self._open_suffixes(earlier)
        self._places: dict[str, list[Array]] = {}
        self._join_indexes()
        for split in SPLITS:
            with suppress(RetroError):  # live search works without the tables
                self.table(split)

    def _join_indexes(self) -> None:
        self.indexes = {
            name: Index(self.stores[name], shards, self.retriever, self.embedder)
            for name, shards in self._shards.items()
        }
        self.source = next(iter(self.indexes.values()))  # where stored neighbours come from
        self.searched: Index = reduce(operator.add, self.indexes.values())  # by live search
        self._passage_indexes: dict[Index, PassageIndex] = {}
        self._suffix_indexes = lru_cache(4)(partial(_indexes_by_filter, self.suffix_shards))

    @property
    def has_passages(self) -> bool:
        """Whether every searched segment has its passages."""
        return len(self.passage_shards) == len(self.searched.store.segments)

    def passage_index(self, index: Index) -> PassageIndex:
        """Return the passages of the documents that `index` searches."""
        if index not in self._passage_indexes:
            shards = [self.passage_shards[segment.folder] for segment in index.store.segments]
            self._passage_indexes[index] = PassageIndex(index, shards)
        return self._passage_indexes[index]

    @property
    def has_suffixes(self) -> bool:
        """Whether the searched segments have their suffix index."""
        return bool(self.suffix_shards) or not self.searched.store.segments

    def suffix_index(self, store: TokenStore, prefixes: tuple[str, ...] | None) -> SuffixIndex:
        """Return the suffix index of those of the searched documents that `store` has."""
        index_under = self._suffix_indexes(store)
        return index_under(prefixes)

    @classmethod
    def open(
        cls, folder: Path, retriever: Retriever | None = None, earlier: "Snapshot | None" = None
    ) -> "Snapshot":
        """Map the revision that is in `folder` now."""
        while True:
            snapshot = _between_edits(folder, lambda: cls(folder, retriever, earlier))
            if snapshot.stamp == _stamp_of(folder):  # or an edit may have deleted its tables
                return snapshot

    @property
    def has_other_retriever(self) -> bool:
        """Whether it is searched by another retriever than found its stored neighbours."""
        given = self.given_retriever
        return given is not None and stored_name(given) != self.manifest.retriever

    @property
    def storing_retriever(self) -> Retriever:
        """The retriever that found the stored neighbours, and so must find those of an edit."""
        return self._named_retriever if self.has_other_retriever else self.retriever

    def with_removed(self, removed: Mapping[str, Sequence[int]]) -> "Snapshot":
        """Return a view in which each set lacks just the documents that `removed` lists."""
        view = copy.copy(self)
        view.stores = {
            name: x.with_segments(x.segments, removed[name]) for name, x in self.stores.items()
        }
        view._join_indexes()
        return view

    def emptied(self) -> "Snapshot":
        """Return a stand-in that maps no file, and is good only for `latest`."""
        view = copy.copy(self)
        view.stamp, view.stores, view.indexes, view._shards, view._places = object(), {}, {}, {}, {}
        view.passage_shards, view._passage_indexes, view.suffix_shards = {}, {}, {}
        vars(view).pop("_suffix_indexes", None)
        vars(view).pop("source", None)
        vars(view).pop("searched", None)
        return view

    def latest(self) -> "Snapshot":
        """Return this snapshot, or a new one if an edit has been committed since."""
        if _stamp_of(self.folder) == self.stamp:
            return self
        new = Snapshot.open(self.folder, self.given_retriever, self)
        require(
            new.tokenizer.fingerprint == self.tokenizer.fingerprint
            and new.manifest.chunk_size == self.manifest.chunk_size,
            f"{self.folder} was made again with another tokenizer or chunk size; open it again",
        )
        return new

    @property
    def _embedder_files(self) -> dict[str, str]:
        return {name: x for name, x in self.manifest.files.items() if name.startswith(EMBEDDER)}

    def _open_store(self, name: str, earlier: "Snapshot | None") -> TokenStore:
        found, mapped = self.manifest.sets[name], {}
        if earlier and name in earlier.stores:
            mapped = dict(
                zip(earlier._segment_keys(name), earlier.stores[name].segments, strict=True)
            )
        segments = [
            mapped.get((segment, digest)) or Segment(self.folder / segment)
            for segment, digest in self._segment_keys(name)
        ]
        return TokenStore(segments, self.manifest.chunk_size, self.tokenizer, found.removed)

    def _segment_keys(self, name: str) -> list[tuple[str, str]]:
        """Return a set's segments with their digests, as a rebuilt database reuses the names."""
        files, segments = self.manifest.files, self.manifest.sets[name].segments
        return [(x, files[f"{x}/{SEGMENT_FORMAT.manifest}"]) for x in segments]

    def _open_shards(self, name: str) -> list[IndexShard]:
        runs = covered_segments(self.stores[name], self.manifest.sets[name].indexes)
        return [
            IndexShard(self.folder / shard, run, self.manifest.stored_indexes)
            for shard, run in runs
        ]

    def _open_passages(self, earlier: "Snapshot | None") -> dict[Path, PassageShard]:
        segments = {x.folder: x for store in self.stores.values() for x in store.segments}
        shards = {}
        for name, folder in (self.manifest.passages or {}).items():
            segment, content = segments[self.folder / name], f"{folder}/{ARRAYS}"
            shard = None
            if earlier and earlier.manifest.files.get(content) == self.manifest.files[content]:
                shard = earlier.passage_shards.get(segment.folder)
            if shard is None or shard.segment is not segment:
                shard = PassageShard(self.folder / folder, segment)
            shards[segment.folder] = shard
        return shards

    def _open_suffixes(self, earlier: "Snapshot | None") -> dict[Path, SuffixShard]:
        shards = {}
        for name, members in (self.manifest.suffixes or {}).items():
            first, content = self.folder / members[0], f"{name}/{SUFFIX_FORMAT.manifest}"
            shard = None
            if earlier and earlier.manifest.files.get(content) == self.manifest.files[content]:
                shard = earlier.suffix_shards.get(first)
            shards[first] = shard or self.open_suffix_shard(self.folder / name, members)
        return shards

    def open_suffix_shard(self, folder: Path, members: Sequence[str]) -> SuffixShard:
        """Open the shard in `folder`, which indexes the segments that are named `members`."""
        segments = {x.folder: x for store in self.stores.values() for x in store.segments}
        run = self.stores["train"].with_segments([segments[self.folder / x] for x in members])
        return SuffixShard.open(folder, run)

    def table(self, split: str) -> NeighborTable:
        """Return a split's chunks with their stored neighbours."""
        text, source = self.stores[split], self.source.store
        if split not in self._places:
            runs = covered_segments(text, self.manifest.sets[split].neighbors)
            self._places[split] = [open_places(self.folder / name, x, source) for name, x in runs]
        return NeighborTable(text, source, self._places[split])

    def index_of(self, text: TokenStore) -> Index | None:
        """Return the index of `text`, if that is one of the searched sets."""
        return next((index for index in self.indexes.values() if index.store is text), None)

    def same_documents(self, text: TokenStore) -> Array:
        """Return each document's own number among those that give neighbours, or `ABSENT`."""
        return same_documents(text, self.source.store, is_searched=bool(self.index_of(text)))

    @property
    def fingerprint(self) -> str:
        """A digest of this very revision. Runs of version 1 store it, so it must not change."""
        manifest, contents = self.manifest, [x.fingerprints for x in self.stores.values()]
        checksum = manifest.migrated_from or manifest.checksum
        return fingerprint(contents, manifest.chunk_size, manifest.retriever, checksum)

    def info(self, searched: Index) -> dict[str, Any]:
        """Return the settings and the sizes. The totals are those of the index `searched`."""

        def counts(store: TokenStore) -> dict[str, int]:
            return {
                "documents": store.num_present,
                "tokens": store.num_tokens,
                "chunks": store.num_chunks,
            }

        dense = {}
        if self.embedder and self.searched.shards:
            largest = max(self.searched.shards, key=lambda shard: shard.store.num_chunks)
            dense = {"embedder": self.embedder.name, **largest.vectors.facts}
        return {
            **counts(searched.store),
            "chunk_size": self.manifest.chunk_size,
            "passage_words": self.manifest.passage_words,
            "vocab_size": self.tokenizer.vocab_size,
            "retriever": self.manifest.retriever,
            **dense,
            "num_neighbors": self.manifest.num_neighbors,
            "near_duplicates": self.manifest.near_duplicates,
            "revision": self.manifest.revision,
            "awaiting_compaction": sum(len(store.removed) for store in self.stores.values()),
            **{name: counts(store) for name, store in self.stores.items()},
        }


def verify(folder: Path) -> dict[str, int]:
    """Count the files and bytes checked, or raise an error that names the damaged ones."""

    def check() -> dict[str, int]:
        manifest = Manifest.read(folder)
        manifest.require_sound(folder)
        snapshot = Snapshot.open(folder)
        for split in SPLITS:
            snapshot.table(split)
        sizes = [(folder / name).stat().st_size for name in manifest.files]
        return {"files": len(sizes), "bytes": sum(sizes)}

    return _between_edits(folder, check)


@dataclass(frozen=True)
class DatabaseState:
    """What a database held at some moment, which can be told apart from what was added since.

    Until a compaction, an edit only appends documents and marks some as removed. It never renumbers
    one, nor changes its stored neighbours. Each field but the last has an entry for each set of
    documents. Nothing here depends on how the text is indexed.
    """

    segments: dict[str, int]  # how many had been written
    documents: dict[str, int]  # the removed ones too
    removed: dict[str, list[int]]
    fingerprint: str  # of those segments, and of the settings that chose their neighbours

    @classmethod
    def of(cls, snapshot: Snapshot) -> "DatabaseState":
        """Return the state that `snapshot` is in."""
        stores = snapshot.stores.items()
        segments = {name: len(store.fingerprints) for name, store in stores}
        return cls(
            segments,
            {name: store.num_documents for name, store in stores},
            {name: store.removed.tolist() for name, store in stores},
            _fingerprint(snapshot, segments),
        )

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def within(self, later: Snapshot) -> Snapshot | None:
        """Return `later` as it was in this state, or None if it has been written anew since."""
        if later.stores.keys() != self.segments.keys():
            return None
        if _fingerprint(later, self.segments) != self.fingerprint:
            return None
        removed_then = {
            name: [*self.removed[name], *range(self.documents[name], store.num_documents)]
            for name, store in later.stores.items()
        }
        return later.with_removed(removed_then)


def _fingerprint(snapshot: Snapshot, counts: dict[str, int]) -> str:
    """Return a digest of each set's first `counts` segments, and of the settings of search."""
    stores, manifest = snapshot.stores.items(), snapshot.manifest
    # The default is left out, as the fingerprints that runs have stored lack it.
    width = [] if manifest.num_neighbors == Manifest.num_neighbors else [manifest.num_neighbors]
    return fingerprint(
        {name: store.fingerprints[: counts[name]] for name, store in stores},
        manifest.chunk_size,
        manifest.retriever,
        manifest.near_duplicates,
        manifest.neighbor_maps,
        *width,
    )

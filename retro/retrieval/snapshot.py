"""One revision of a database. Its files are mapped, so it outlives their deletion."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from retro.data.segments import SEGMENT_FORMAT, Segment
from retro.data.store import TokenStore
from retro.errors import RetroError, require
from retro.retrieval.embedder import Embedder
from retro.retrieval.index import Index
from retro.retrieval.manifest import DATABASE_FORMAT, EMBEDDER, SPLITS, Manifest, searched_sets
from retro.retrieval.neighbors import NeighborTable, open_places
from retro.retrieval.part import Part
from retro.storage import fingerprint
from retro.tokenizer import open_tokenizer


def stamp_of(folder: Path) -> object:
    """A value that changes with every commit."""
    with suppress(OSError):
        status = (folder / DATABASE_FORMAT.manifest).stat()
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def covered(store: TokenStore, counts: Mapping[str, int]) -> Iterator[tuple[str, TokenStore]]:
    """Each of a set's indexes or tables, with the segments that it is for."""
    start = 0
    for name, count in counts.items():
        yield name, store.of(store.segments[start : start + count])
        start += count


class Snapshot:
    def __init__(self, folder: Path, earlier: "Snapshot | None" = None) -> None:
        """An `earlier` one lends its embedder and segments, so an edit costs what it changes."""
        self.folder, self.stamp = folder.absolute(), stamp_of(folder)
        self.manifest = manifest = Manifest.read(folder)
        with DATABASE_FORMAT.reading(folder):
            self.tokenizer = open_tokenizer(folder)
            self.embedder: Embedder | None = None
            if earlier and earlier._embedder_files == self._embedder_files:
                self.embedder = earlier.embedder
            elif manifest.retriever != "lexical":
                self.embedder = Embedder(folder / EMBEDDER)
            self.stores = {name: self._open_store(name, earlier) for name in manifest.sets}
            self.indexes = {name: self._open_index(name) for name in searched_sets(manifest.sets)}
        self.source = next(iter(self.indexes.values()))  # of stored neighbours
        self.searched: Index = reduce(operator.add, self.indexes.values())
        self._tables: dict[str, NeighborTable] = {}
        for split in SPLITS:
            with suppress(RetroError):  # searching does without them
                self.table(split)

    @classmethod
    def open(cls, folder: Path, earlier: "Snapshot | None" = None) -> "Snapshot":
        """It starts over if an edit is committed meanwhile, which may have deleted files."""
        while True:
            stamp = stamp_of(folder)
            try:
                snapshot = cls(folder, earlier)
            except RetroError:
                if stamp == stamp_of(folder):
                    raise
            else:
                if stamp == stamp_of(folder):
                    return snapshot

    def latest(self) -> "Snapshot":
        if stamp_of(self.folder) == self.stamp:
            return self
        new = Snapshot.open(self.folder, self)
        require(
            new.tokenizer.fingerprint == self.tokenizer.fingerprint
            and new.manifest.chunk_size == self.manifest.chunk_size,
            f"{self.folder} now has another tokenizer or chunk size; open it again",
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
            (mapped.get((segment, digest)) if digest else None) or Segment(self.folder / segment)
            for segment, digest in self._segment_keys(name)
        ]
        return TokenStore(segments, self.manifest.chunk_size, self.tokenizer, found.removed)

    def _segment_keys(self, name: str) -> list[tuple[str, str | None]]:
        """With their manifests' digests, as another database may have taken this one's place."""
        files, segments = self.manifest.files, self.manifest.sets[name].segments
        return [(x, files.get(f"{x}/{SEGMENT_FORMAT.manifest}")) for x in segments]

    def _open_index(self, name: str) -> Index:
        store, retriever = self.stores[name], self.manifest.retriever
        runs = covered(store, self.manifest.sets[name].indexes)
        parts = [Part(self.folder / part, run, retriever) for part, run in runs]
        return Index(store, parts, retriever, self.embedder)

    def table(self, split: str) -> NeighborTable:
        if split not in self._tables:
            text, source = self.stores[split], self.source.store
            runs = covered(text, self.manifest.sets[split].neighbors)
            parts = [open_places(self.folder / name, run, source) for name, run in runs]
            self._tables[split] = NeighborTable(text, source, parts)
        return self._tables[split]

    @property
    def fingerprint(self) -> str:
        """Runs store it, so that of a format 1 database must stay what it was."""
        manifest, contents = self.manifest, [x.fingerprints for x in self.stores.values()]
        further = [manifest.checksum] if manifest.checksum else manifest.neighbor_maps
        return fingerprint(contents, manifest.chunk_size, manifest.retriever, *further)

    def info(self, searched: Index) -> dict[str, Any]:
        def counts(store: TokenStore) -> dict[str, int]:
            return {
                "documents": store.num_present,
                "tokens": store.num_tokens,
                "chunks": store.num_chunks,
            }

        dense = {}
        if self.embedder and self.searched.parts:
            largest = max(self.searched.parts, key=lambda part: part.store.num_chunks)
            dense = {"embedder": self.embedder.name, **largest.vectors.facts}
        return {
            **counts(searched.store),
            "chunk_size": self.manifest.chunk_size,
            "vocab_size": self.tokenizer.vocab_size,
            "retriever": self.manifest.retriever,
            **dense,
            "near_duplicates": self.manifest.near_duplicates,
            "revision": self.manifest.revision,
            "awaiting_compaction": sum(len(store.removed) for store in self.stores.values()),
            **{name: counts(store) for name, store in self.stores.items()},
        }

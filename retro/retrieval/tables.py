"""What training and scoring read: suffixes, and neighbours that are stored, given or found."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from retro.corpus.corpus import Document
from retro.errors import RetroError, require
from retro.retrieval.build.builder import Builder
from retro.retrieval.build.upgrading import suffix_index
from retro.retrieval.dedup.duplicates import exclusions_for
from retro.retrieval.dedup.minhash import signatures_of
from retro.retrieval.index.builtin import stored_name
from retro.retrieval.index.retriever import Index
from retro.retrieval.neighbors import TABLE_FORMAT, NeighborTable, open_places
from retro.retrieval.snapshot import MissingRetriever, Snapshot
from retro.retrieval.suffixes.table import SuffixTable
from retro.storage import nearest_folder
from retro.store.arrays import Array
from retro.store.segments import Segment
from retro.store.spool import spooled
from retro.store.token_store import TokenStore

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GivenNeighbors:
    """The arrays of `Database.with_neighbors`, as tables."""

    places: dict[str, Array]  # for each split that has one
    fingerprint: str


@dataclass(frozen=True)
class RetrievalTable(NeighborTable):
    """A text with its neighbours, and with the look-ups of its suffixes in the same documents."""

    suffixes: SuffixTable


@dataclass(frozen=True)
class NeighborTables:
    """The source of a `RetrievalTable` for either split of a database, or for other text."""

    snapshot: Snapshot
    given: GivenNeighbors | None

    @property
    def neighbors_id(self) -> str | None:
        """What tells these neighbours from the stored ones, or None if they are those."""
        if self.given:
            return self.given.fingerprint
        snapshot = self.snapshot
        return stored_name(snapshot.retriever) if snapshot.has_other_retriever else None

    def of_split(self, split: str) -> RetrievalTable:
        """Return a split's chunks with their stored neighbours, or those that were given."""
        snapshot = self.snapshot
        text = snapshot.stores[split]
        if not (self.given and text.num_chunks):
            return self._table(text, snapshot.source.store, snapshot.table(split).arrays)
        require(
            split in self.given.places,
            f"the {split} split has no neighbours; give Database.with_neighbors `{split}` too",
        )
        return self._table(text, snapshot.source.store, [self.given.places[split]])

    def _table(
        self, text: TokenStore, source: TokenStore, arrays: Sequence[Array]
    ) -> RetrievalTable:
        snapshot = self.snapshot
        suffixes = SuffixTable(
            partial(suffix_index, snapshot, source),
            lambda: exclusions_for(text, source, snapshot.same_documents(text)),
        )
        return RetrievalTable(text, source, arrays, suffixes)

    def why_no_search(self) -> str | None:
        """Say why the splits' neighbours cannot be searched for again, or None if they can."""
        snapshot = self.snapshot
        if self.given:
            return "the neighbours were given as arrays; give Database.with_neighbors wider ones"
        if isinstance(snapshot.retriever, MissingRetriever):
            return snapshot.retriever.message
        if snapshot.manifest.neighbor_maps and not snapshot.has_other_retriever:
            return "the neighbours were imported; convert again with a wider map, or with none"
        return None

    def needs_search(self, split: str, num_neighbors: int) -> bool:
        """Return whether a model that reads `num_neighbors` needs others than `of_split` has."""
        table = self.of_split(split)
        if not (num_neighbors and table.text.num_chunks):
            return False
        has_other_retriever = self.snapshot.has_other_retriever and not self.given
        return has_other_retriever or num_neighbors > table.width

    def check_num_neighbors(self, split: str, num_neighbors: int) -> None:
        """Refuse a model that reads more neighbours than there are, if no more can be found."""
        if self.needs_search(split, num_neighbors) and (reason := self.why_no_search()):
            raise RetroError(
                f"model.num_neighbors is {num_neighbors}, and each chunk has only "
                f"{self.of_split(split).width}: {reason}"
            )

    def for_model(
        self, split: str, num_neighbors: int, folder: Path, with_additions: bool = False
    ) -> RetrievalTable:
        """Return a split's table for a model that reads `num_neighbors`, which may be 0.

        If the stored one will not do, the split is searched again into `folder`, unless an earlier
        call has done so. With `with_additions`, it will not do if it predates added documents.
        """
        snapshot, table = self.snapshot, self.of_split(split)
        if self.needs_search(split, num_neighbors):
            if not TABLE_FORMAT.is_in(folder / "neighbors"):
                self.check_num_neighbors(split, num_neighbors)
                log.info("The stored neighbours do not suit, so the %s split is searched", split)
            return self.search_again(table.text, folder, num_neighbors=num_neighbors)
        is_stale = snapshot.manifest.has_additions and table.text.num_chunks and not self.given
        if with_additions and is_stale:
            if not self.why_no_search():
                return self.search_again(table.text, folder, num_neighbors=num_neighbors)
            if isinstance(snapshot.retriever, MissingRetriever):
                log.warning("Older chunks do not read added documents: %s", self.why_no_search())
        return table

    def search_again(
        self, text: TokenStore, folder: Path, fraction: float = 1, num_neighbors: int = 0
    ) -> RetrievalTable:
        """Find the neighbours of `text` in a `fraction` of the documents that give stored ones.

        Their digests choose them, so a smaller fraction is a subset of a larger one. A table that
        `folder` holds already is kept.
        """
        snapshot, builder = self.snapshot, self._builder(folder, num_neighbors)
        source = snapshot.source
        if fraction < 1:
            store = source.store
            order = store.present[np.argsort(store.digests[store.present], kind="stable")]
            dropped = np.union1d(store.removed, order[math.ceil(fraction * len(order)) :])
            source = builder.index(store.with_segments(store.segments, dropped), source.shards)
        if not TABLE_FORMAT.is_in(folder / "neighbors"):
            same, text_index = snapshot.same_documents(text), snapshot.index_of(text)
            builder.write_neighbors("neighbors", text.stored, source, same, text_index)
        places = open_places(folder / "neighbors", text.stored, source.store, may_grow=True)
        return self._table(text, source.store, [places])

    def for_documents(
        self, documents: Iterable[Document], folder: Path, num_neighbors: int = 0
    ) -> RetrievalTable:
        """Tokenize other `documents` into `folder`, and find neighbours as for the splits."""
        source = self.index_for_other_text()
        text = self.tokenize(documents, folder)
        builder = self._builder(folder, num_neighbors)
        builder.write_neighbors("neighbors", text, source, source.store.find_same(text))
        return self.open_documents(folder)

    def open_documents(self, folder: Path) -> RetrievalTable:
        """Open what `for_documents` wrote."""
        source = self.snapshot.source.store
        text = source.with_segments(
            [Segment(path) for path in sorted(folder.glob("segments/[0-9]*"))]
        )
        return self._table(text, source, [open_places(folder / "neighbors", text, source)])

    def index_for_other_text(self) -> Index:
        """Return the index that gives neighbours to text from outside the database."""
        require(
            not self.given,
            "the arrays of Database.with_neighbors have no rows for other text; use the database "
            "without them, or one with a retro.Retriever",
        )
        source = self.snapshot.source
        if isinstance(source.retriever, MissingRetriever):
            source.retriever.refuse()
        return source

    def tokenize(self, documents: Iterable[Document], folder: Path) -> TokenStore:
        """Write `documents` into `folder` as tokens, with what near-duplicates are found by."""
        builder = self._builder(folder)
        with spooled(documents, nearest_folder(folder)) as spool:
            texts = (text for _, text in spool)
            signatures = signatures_of(texts) if builder.finds_near_duplicates else None
            return builder.tokenize(spool, np.arange(len(spool)), signatures)

    def width_for(self, num_neighbors: int) -> int:
        """Return the width of a new table: that of the stored ones, unless a model reads more."""
        return max(self.snapshot.manifest.num_neighbors, num_neighbors)

    def _builder(self, folder: Path, num_neighbors: int = 0) -> Builder:
        snapshot = self.snapshot
        manifest = dataclasses.replace(
            snapshot.manifest, num_neighbors=self.width_for(num_neighbors)
        )
        return Builder(folder, manifest, snapshot.tokenizer, snapshot.retriever, snapshot.embedder)

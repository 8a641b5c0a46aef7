"""The steps that `prepare`, `convert` and edits share: segments, indexes and neighbour tables."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from retro.corpus.documents import Document
from retro.retrieval.dedup.duplicates import exclusions_for, joined, same_documents
from retro.retrieval.index.embedder import Embedder
from retro.retrieval.index.retriever import Index, Retriever
from retro.retrieval.index.shard import IndexShard, build_shard
from retro.retrieval.manifest import SPLITS, DocumentSet, Manifest, covered_segments, searched_sets
from retro.retrieval.neighbors import IMPORTED, find_neighbors, write_table
from retro.retrieval.passages.shard import PassageShard
from retro.retrieval.suffixes.shard import TOKENS_PER_SHARD, write_suffixes
from retro.store.arrays import ABSENT, Array
from retro.store.build_group import BuildGroup
from retro.store.segments import (
    SEGMENT_BYTES,
    EncodedDocument,
    Segment,
    cut_into_segments,
    tokenized,
)
from retro.store.spool import Spool
from retro.store.token_store import TokenStore
from retro.tokenizer import Tokenizer

# An earlier index, and for each document of a new store its number there, or `ABSENT`.
Origins = tuple[Index, Array]
# A table's width, and the places [c, width, 2] for a run of chunks.
GivenNeighbors = tuple[int, Callable[[slice], Array]]

Documents = Callable[[], Iterable[Document]]


@dataclass
class Builder:
    """A writer of segments, indexes and tables into `folder`, for the revision `manifest`.

    An edit sets `tag`, which gives its folders names that no other revision has.
    """

    folder: Path
    manifest: Manifest
    tokenizer: Tokenizer
    retriever: Retriever
    embedder: Embedder | None = None
    group: BuildGroup = field(default_factory=BuildGroup)
    segment_bytes: int = SEGMENT_BYTES
    tag: str = ""  # tells an edit's names from those of another edit of the same revision
    _segments_named: int = 0
    # The documents of each new segment, by its folder, from which `write_passages` cuts passages.
    documents: dict[Path, Documents] = field(default_factory=dict)

    @property
    def finds_near_duplicates(self) -> bool:
        return self.manifest.near_duplicates == "apart"

    @property
    def suffix(self) -> str:
        """The ending of the name of each folder that is written."""
        return f"-{self.tag}-{self.manifest.revision}" if self.tag else ""

    def name(self, kind: str, name: str) -> str:
        """Return the path within the database for a new segment, index or table."""
        return f"{kind}/{name}{self.suffix}"

    def names_of(self, store: TokenStore) -> list[str]:
        """Return the paths within the database of `store`'s segments."""
        return [f"segments/{segment.folder.name}" for segment in store.segments]

    def tokenize(self, spool: Spool, documents: Array, signatures: Array | None) -> TokenStore:
        """Tokenize and store the `documents` of `spool`. Any `signatures` cover all of `spool`."""

        def encode(rows: slice) -> Iterable[EncodedDocument]:
            return tokenized(spool[documents[rows]], self.tokenizer, self.group.threads)

        def texts(rows: slice) -> Iterable[Document]:
            return spool[documents[rows]]

        sizes = spool.sizes[documents]
        return self.write_store("Tokenizing", sizes, encode, signatures, documents, texts)

    def write_store(
        self,
        title: str,
        sizes: Array,
        encoded: Callable[[slice], Iterable[EncodedDocument]],
        signatures: Array | None = None,
        signature_rows: Array | None = None,
        texts: Callable[[slice], Iterable[Document]] | None = None,
    ) -> TokenStore:
        """Write documents of about `sizes` bytes into segments.

        `encoded` and `texts` are given a slice of the documents. Without `texts`, those are decoded
        from the tokens. `signature_rows` has each document's row in `signatures`.
        """

        def write(rows: slice, folder: Path) -> None:
            kept = None
            if signatures is not None and signature_rows is not None:
                kept = signatures[signature_rows[rows]]
            Segment.write(folder, encoded(rows), self.tokenizer, kept)

        runs = cut_into_segments(sizes, self.segment_bytes)
        steps = {self._next_segment(): partial(write, rows) for rows in runs}
        self.group.share(title, steps)
        if texts:
            self.documents |= {x: partial(texts, rows) for x, rows in zip(steps, runs, strict=True)}
        return TokenStore([*map(Segment, steps)], self.manifest.chunk_size, self.tokenizer)

    def merge(self, store: TokenStore, stored: Mapping[Path, PassageShard]) -> TokenStore:
        """Copy the segments of `store` into one, whose documents keep their numbers.

        `stored` has the passages of those that this builder did not write.
        """
        folder = self._next_segment()
        parts = [self.documents.get(x.folder) or stored[x.folder].documents for x in store.segments]
        self.documents[folder] = lambda: (document for part in parts for document in part())
        write = partial(
            Segment.write,
            documents=map(store.document, range(store.num_documents)),
            tokenizer=self.tokenizer,
            signatures=joined(store.signatures) if self.finds_near_duplicates else None,
            merged=store.fingerprints,
        )
        self.group.once(folder, write)
        return store.with_segments([Segment(folder)])

    def _next_segment(self) -> Path:
        self._segments_named += 1
        return self.folder / self.name("segments", f"{self._segments_named - 1:06d}")

    def write_shard(
        self, name: str, store: TokenStore, origins: Origins | None, is_added: bool
    ) -> IndexShard:
        """Index `store` into the folder `name`, reusing any embeddings that `origins` has.

        An addition is small, so it gets the faiss index for its size and not the configured one.
        """

        def known(chunks: Array) -> tuple[Array, Array]:
            assert origins is not None
            places = store.places(chunks)
            places[:, 0] = origins[1][places[:, 0]]
            return origins[0].chunks.vectors_at(places), places[:, 0] != ABSENT

        def build_vectors(folder: Path, passages: Array) -> None:
            from retro.retrieval.index.dense import DenseBuilder

            assert self.embedder is not None
            factory = None if is_added else self.manifest.faiss_index
            reuse = known if origins else None
            DenseBuilder(store, self.embedder, factory, reuse, self.group).build(folder, passages)

        folder, kinds = self.folder / name, self.manifest.stored_indexes
        build_shard(folder, store, kinds, self.group, build_vectors)
        return IndexShard(folder, store, kinds)

    def write_passages(
        self, stores: Mapping[str, TokenStore], stored: Mapping[Path, PassageShard]
    ) -> dict[str, str]:
        """Give each searched segment its passages, and return the folders for the manifest.

        One that is in `stored` keeps them, unless it has new `documents`. Their embeddings are
        reused in either case.
        """

        def write(segment: Segment, folder: Path) -> None:
            read = self.documents.get(segment.folder) or partial(_decoded, segment, self.tokenizer)
            embed = partial(_embedded, self.embedder, stored.values()) if self.embedder else None
            PassageShard.write(folder, segment, read(), self.manifest.passage_words, embed)

        names, steps = {}, {}
        segments = (x for name in searched_sets(stores) for x in stores[name].segments)
        for number, segment in enumerate(segments):
            if segment.folder in stored and segment.folder not in self.documents:
                name = f"passages/{stored[segment.folder].folder.name}"
            else:
                name = self.name("passages", f"{number:06d}")
                steps[self.folder / name] = partial(write, segment)
            names[f"segments/{segment.folder.name}"] = name
        self.group.share("Indexing passages", dict(steps))
        return names

    def write_suffixes(
        self,
        stores: Mapping[str, TokenStore],
        sets: Mapping[str, DocumentSet],
        stored: Mapping[str, list[str]],
    ) -> dict[str, list[str]]:
        """Give the searched segments their suffix index, and return its folders for the manifest.

        Its shards follow those of the sets' other index. One that is in `stored` is kept.
        """
        folders, known = {}, {tuple(segments): name for name, segments in stored.items()}
        shards = (x for name in searched_sets(stores) for x in _shards_of(stores[name], sets[name]))
        runs = (run for shard in shards for run in _cut(shard, TOKENS_PER_SHARD))
        for number, run in enumerate(runs):
            segments = self.names_of(run)
            name = known.get(tuple(segments))
            if name is None:
                name = self.name("suffixes", f"{number:06d}")
                write_suffixes(self.folder / name, run, self.group)
            folders[name] = segments
        return folders

    def index(self, store: TokenStore, shards: list[IndexShard]) -> Index:
        """Return the search over `store`, whose segments `shards` cover."""
        return Index(store, shards, self.retriever, self.embedder)

    def write_neighbors(
        self,
        name: str,
        text: TokenStore,
        source: Index,
        same: Array,
        text_index: Index | None = None,
        known: Sequence[Array] = (),
    ) -> None:
        """Find the neighbours of `text` in `source`, and store the table in the folder `name`.

        A document reads neither its near-duplicates nor the one that `same` gives for it, which may
        be `ABSENT`. `text_index` indexes `text`. `known` has tables for its first chunks, which are
        kept.
        """
        folder, width = self.folder / name, self.manifest.num_neighbors
        exclusions = exclusions_for(text, source.store, same)
        find_neighbors(folder, text, source, width, exclusions, self.group, text_index, known)

    def finish(
        self,
        stores: Mapping[str, TokenStore],
        origins: Mapping[str, Origins] | None = None,
        given: Mapping[str, GivenNeighbors] | None = None,
    ) -> Manifest:
        """Index all the database's sets, give the splits neighbours, and return the manifest."""
        sets = {name: DocumentSet(self.names_of(store)) for name, store in stores.items()}
        indexes = {}
        for name in searched_sets(stores):
            store, shards = stores[name], []
            if store.segments:
                folder = self.name("indexes", name)
                shards.append(
                    self.write_shard(folder, store, (origins or {}).get(name), is_added=False)
                )
                sets[name].indexes[folder] = len(store.segments)
            indexes[name] = self.index(store, shards)
        source = next(iter(indexes.values()))
        for split in SPLITS:
            if not stores[split].segments:
                continue
            text, folder = stores[split], self.name("neighbors", split)
            sets[split].neighbors[folder] = len(text.segments)
            if given:
                width, find = given[split]
                table_folder = self.folder / folder
                write_table(table_folder, text, source.store, find, width, IMPORTED, self.group)
            else:
                same = same_documents(text, source.store, is_searched=split in indexes)
                self.write_neighbors(folder, text, source, same, indexes.get(split))
        return dataclasses.replace(self.manifest, sets=sets)

    def complete(self, manifest: Manifest, stores: Mapping[str, TokenStore]) -> Manifest:
        """Write a new database's passages and suffix index, and return its `manifest` with them."""
        passages = self.write_passages(stores, {})
        suffixes = self.write_suffixes(stores, manifest.sets, {})
        return dataclasses.replace(manifest, passages=passages, suffixes=suffixes)


def _shards_of(store: TokenStore, found: DocumentSet) -> Iterator[TokenStore]:
    return (run for _, run in covered_segments(store, found.indexes))


def _cut(store: TokenStore, tokens: int) -> Iterator[TokenStore]:
    """Cut `store` into runs of segments that have about so many `tokens`."""
    sizes = np.array([len(segment.tokens) for segment in store.segments])
    return (store.with_segments(store.segments[run]) for run in cut_into_segments(sizes, tokens))


def _decoded(segment: Segment, tokenizer: Tokenizer) -> Iterator[Document]:
    """Yield the documents of a segment whose text is known only as tokens."""
    bounds = itertools.pairwise(segment.offsets.tolist())
    for name, (start, end) in zip(segment.read_ids(), bounds, strict=True):
        yield Document(name, tokenizer.decode(segment.tokens[start:end]))


def _embedded(
    embedder: Embedder, stored: Iterable[PassageShard], texts: Sequence[str], digests: Array
) -> Array:
    """Return the vectors [texts, width] of passages, embedding only those that `stored` lack."""
    vectors, is_new = np.zeros((len(texts), embedder.width), np.float16), np.ones(len(texts), bool)
    distinct, rows = np.unique(digests, return_inverse=True)
    for shard in stored:
        _, ours, theirs = np.intersect1d(distinct, shard.digests, return_indices=True)
        if len(ours) and shard.vectors is not None:
            vectors[ours], is_new[ours] = shard.vectors[theirs], False
    text_of = dict(zip(rows.tolist(), texts, strict=True))
    if new := np.flatnonzero(is_new[: len(distinct)]).tolist():
        vectors[new] = embedder.embed([text_of[row] for row in new], "passage")
    return vectors[rows]

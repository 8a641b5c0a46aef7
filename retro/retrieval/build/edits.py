"""Adding, removing and compacting. An edit writes new files, and then a manifest to name them."""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from retro.corpus.corpus import Corpus, Document
from retro.corpus.syncing import SyncedCorpus
from retro.errors import RetroError, require
from retro.retrieval.build.builder import Builder
from retro.retrieval.build.matching import Matches
from retro.retrieval.dedup import duplicates, minhash
from retro.retrieval.index.shard import IndexShard
from retro.retrieval.manifest import ADDED, EXCLUDED, SPLITS, DocumentSet, Manifest
from retro.retrieval.passages.search import StoredDocuments
from retro.retrieval.passages.shard import PassageShard
from retro.retrieval.snapshot import MissingRetriever, Snapshot
from retro.storage import clear_dead_claim, delete, is_leased_elsewhere, lock_domain, locked
from retro.store.arrays import ABSENT, Array, map_array, numbers_in, release
from retro.store.segments import EncodedDocument
from retro.store.spool import Spool, spooled
from retro.store.token_store import TokenStore

log = logging.getLogger(__name__)

# An addition is merged with the one before if that is tiny or no larger, up to a limit. So shards
# stay few, and a token is copied only a few times.
TOKENS_TO_ABSORB = 1 << 14
_MOST_TOKENS_TO_MERGE = 1 << 20
MOST_ADDITIONS = 4096  # segments. Each is nine mappings, of which Linux allows a process 65,530


@contextmanager
def editing(snapshot: Snapshot, needs_passages: bool = True) -> Iterator["Edit"]:
    """Lock the database, and yield an `Edit` of the state that earlier edits have left.

    One of version 2 is first upgraded. Passages may take long to embed, so a caller that wants only
    the suffix index can do without them.
    """
    folder = snapshot.folder
    with locked(folder, waits=True):
        clear_dead_claim(folder)
        snapshot = snapshot.latest()
        snapshot.manifest.require_checksum(folder)  # which the edit would sign anew
        snapshot.manifest.sweep(folder)
        manifest = snapshot.manifest
        if manifest.suffixes is None or (needs_passages and manifest.passages is None):
            with _tidied(Edit(snapshot)) as upgrade:
                upgrade.add_indexes(needs_passages)
            snapshot = snapshot.latest()
        with _tidied(Edit(snapshot)) as edit:
            yield edit


@contextmanager
def _tidied(edit: "Edit") -> Iterator["Edit"]:
    try:
        yield edit
    except (RetroError, OSError):
        if not edit.is_committed:  # another edit may have swept its files away
            edit.old.manifest.require_current(edit.old.folder)
        raise
    finally:
        edit.tidy()


class Edit:
    """One change to the database `old`. `stores` and `sets` are those of the next revision."""

    def __init__(self, old: Snapshot) -> None:
        self.old, self.stores, self.sets = old, dict(old.stores), dict(old.manifest.sets)
        manifest = dataclasses.replace(
            old.manifest, revision=old.manifest.revision + 1, inputs=None, migrated_from=None
        )
        self.builder = Builder(
            old.folder, manifest, old.tokenizer, old.storing_retriever, old.embedder
        )
        self.is_committed = False

    def _begin(self, tag: str) -> None:
        """Choose the names to write under, and clear what a killed edit has left there."""
        self.builder.tag = f"{tag}-{lock_domain(self.old.folder)}"
        self.tidy()

    def _require_retriever(self) -> None:
        """Refuse an edit that will have to search, before it does any work."""
        if isinstance(self.builder.retriever, MissingRetriever):
            self.builder.retriever.refuse()

    def tidy(self) -> None:
        """Delete what this edit has written in vain, and what earlier revisions have left."""
        folder, suffix = self.old.folder, self.builder.suffix
        manifest = Manifest.read(folder)
        manifest.sweep(folder)
        if suffix:
            delete(*(path for path in manifest.unused(folder) if suffix in path.name))

    def _commit(self, manifest: Manifest | None = None, with_passages: bool = True) -> None:
        old, builder = self.old, self.builder
        manifest = manifest or builder.manifest
        if with_passages:
            passages = builder.write_passages(self.stores, old.passage_shards)
            manifest = dataclasses.replace(manifest, passages=passages)
        suffixes = builder.write_suffixes(self.stores, self.sets, old.manifest.suffixes or {})
        dataclasses.replace(manifest, sets=self.sets, suffixes=suffixes).commit(old.folder)
        self.is_committed = True

    def add_indexes(self, with_passages: bool) -> None:
        """Upgrade a database of version 2. It stays the same revision, so that runs resume."""
        kind, manifest = "passage" if with_passages else "suffix", self.old.manifest
        log.info("Adding a %s index to %s, which is done once", kind, self.old.folder)
        self._begin("upgrade")
        origin = manifest.migrated_from or manifest.checksum
        self._commit(dataclasses.replace(manifest, migrated_from=origin), with_passages)

    @property
    def _stored(self) -> StoredDocuments:
        return self.old.passage_index(self.old.searched)

    def _mark_removed(self, name: str, documents: Array) -> None:
        store = self.stores[name]
        removed = np.union1d(store.removed, documents[documents != ABSENT]).tolist()
        self.stores[name] = store.with_segments(store.segments, removed)
        self.sets[name] = dataclasses.replace(self.sets[name], removed=removed)

    def remove(self, ids: Sequence[str]) -> dict[str, int]:
        """Mark the documents `ids` as removed, or none if one is unknown."""
        found = {name: store.find_ids(ids) for name, store in self.stores.items()}
        unknown = np.flatnonzero(np.all([x == ABSENT for x in found.values()], axis=0))
        if len(unknown):
            raise RetroError(
                f"{self.old.folder} has no document {ids[unknown[0]]!r}, so nothing was removed; "
                "`Database.ids` lists those that it has"
            )
        for name, documents in found.items():
            self._mark_removed(name, documents)
        if ids:
            self._commit()
        return {"removed": len(set(ids))}

    def add(self, documents: Iterable[Document], replace: bool = False) -> dict[str, int]:
        """Add `documents`, and return how many were added, replaced, unchanged and excluded."""
        if isinstance(documents, Corpus):  # or its lines would replace those piped in before
            suffix = f"-{self.builder.manifest.revision}"
            documents = dataclasses.replace(documents, pipe_suffix=suffix)
        counts = self._add(documents, replace)
        del counts["removed"]
        return counts

    def sync(self, corpus: Corpus, given: Collection[str], replace: bool) -> dict[str, int]:
        """Add `corpus`, and remove the documents that came from its paths and are there no more.

        `given` names the options of `corpus` that the user has chosen.
        """
        sources = self._stored.sources
        known = {source for number in self._stored.store.present if (source := sources[number])}
        return self._add(SyncedCorpus.of(corpus, given, known), replace)

    def _add(self, documents: Iterable[Document], replace: bool) -> dict[str, int]:
        self._require_retriever()
        require(
            sum(found.added_segments for found in self.sets.values()) < MOST_ADDITIONS,
            f"{self.old.folder} has had {MOST_ADDITIONS:,} large additions since it was written "
            "whole; run `Database.compact` first",
        )
        with spooled(documents, self.old.folder) as spool:
            return self._add_spool(spool, Matches(spool, self._stored, documents, replace))

    def _add_spool(self, spool: Spool, matches: Matches) -> dict[str, int]:
        searched, known, is_unchanged = self.old.searched.store, matches.known, matches.is_unchanged
        is_known = known != ABSENT
        signatures, is_excluded = None, np.zeros_like(is_known)
        has_exclusions = EXCLUDED in self.old.manifest.files
        if self.builder.finds_near_duplicates or has_exclusions:
            signatures = minhash.signatures_of(text for _, text in spool)
            if has_exclusions:
                excluded = map_array(self.old.folder / EXCLUDED)
                is_excluded = duplicates.resemble(signatures, excluded) & ~is_unchanged
        is_new = ~is_unchanged & ~is_excluded

        lost = matches.lost()
        self._remove_searched(lost)
        is_ours = is_unchanged & ~matches.is_held_elsewhere
        is_revised = self._revise(spool[is_ours], known[is_ours])
        if is_new.any() or is_revised:
            self._begin(spool.fingerprint[:8])
        if is_new.any():
            new_signatures = None
            if signatures is not None and self.builder.finds_near_duplicates:
                new_signatures = signatures[is_new]
            self._insert(spool[is_new], new_signatures, known[is_new])
        if is_new.any() or len(lost) or is_revised:
            self._commit()

        _log_documents("Removed what its files no longer have:", searched, lost)
        _log_documents("Replaced", searched, known[is_new & is_known])
        _log_documents("Kept the earlier text of", searched, known[is_excluded & is_known])
        return {
            "added": int((is_new & ~is_known).sum()),
            "replaced": int((is_new & is_known).sum()),
            "removed": len(lost),
            "unchanged": int(is_unchanged.sum()),
            "excluded": int(is_excluded.sum()),
        }

    def _revise(self, spool: Spool, documents: Array) -> bool:
        """Give `documents`, whose tokens stay, the details and files that they have in `spool`.

        Return whether any differs. Text is compared too, as an upgrade has only decoded it.
        """
        rows: dict[PassageShard, dict[int, int]] = {}
        for row, (new, document) in enumerate(zip(spool, documents.tolist(), strict=True)):
            if not (new.source or new.details):  # as with text that is given in Python
                continue
            shard, number = self._stored.locate(document)
            old = self._stored.sources[document], shard.details(number), shard.texts[number]
            if old != (new.source, new.details, new.text):
                rows.setdefault(shard, {})[number] = row
        for shard, changed in rows.items():
            self.builder.documents[shard.segment.folder] = partial(_revised, shard, spool, changed)
        return bool(rows)

    def _remove_searched(self, documents: Array) -> None:
        """Remove documents by their numbers in the searched store, which spans several sets."""
        first = 0
        for name in self.old.indexes:
            end = first + self.old.stores[name].num_documents
            self._mark_removed(name, documents[(documents >= first) & (documents < end)] - first)
            first = end

    def _insert(self, spool: Spool, signatures: Array | None, replaced: Array) -> None:
        """Store and index new documents, and find their neighbours.

        `replaced` has, for each of them, a document of the searched store or `ABSENT`.
        """
        old, builder = self.old, self.builder
        self._remove_searched(replaced)
        order, is_held_out = self._arrange(signatures, replaced)
        source = old.source
        for name, old_index in old.indexes.items():  # the source of neighbours comes first
            is_source = old_index is old.source
            documents = order[is_held_out[order] != is_source]
            shards = old_index.shards
            if len(documents):
                shards = self._extend(name, builder.tokenize(spool, documents, signatures))
            if is_source:
                source = builder.index(self.stores[name], shards)
            if not len(documents) or name not in SPLITS:
                continue
            text = shards[-1].store
            same = np.full(text.num_documents, ABSENT)
            if is_source:  # whose last documents these are
                same = np.arange(-text.num_documents, 0) + source.store.num_documents
            # Merged documents keep their neighbours, as a stopped run will go on with them.
            known = old.table(name).arrays[len(shards) - 1 :]
            folder, text_index = builder.name("neighbors", name), builder.index(text, shards[-1:])
            builder.write_neighbors(folder, text, source, same, text_index, known)

    def _arrange(self, signatures: Array | None, replaced: Array) -> tuple[Array, Array]:
        """Return an order for the new documents, and whether each is to be held out.

        One goes where its near-duplicates are, or else where the one that it replaces was.
        """
        searched, order = self.old.searched.store, np.arange(len(replaced))
        first_held_out = self.old.source.store.num_documents
        was_held_out = replaced >= first_held_out
        if signatures is None:
            return order, was_held_out
        ours, new = duplicates.relate(searched.signatures, signatures, removed=searched.removed)
        is_near_training = np.isin(new, ours[:first_held_out])
        is_held_out = np.isin(new, ours[first_held_out:])
        is_held_out |= np.isin(new, new[was_held_out]) & ~is_near_training
        return duplicates.sort_by_group(new, order), is_held_out

    def _extend(self, name: str, new: TokenStore) -> list[IndexShard]:
        """Append `new` to a set and index it. Return the set's shards, of which the last has it."""
        found, index, store = self.sets[name], self.old.indexes[name], self.stores[name]
        shards, text = list(index.shards), new
        while len(shards) > found.built_shards and _absorbs(text, shards[-1].store):
            text = shards.pop().store + text
        earlier = store.segments[: len(store.segments) + len(new.segments) - len(text.segments)]
        if text is not new:
            text = self.builder.merge(text, self.old.passage_shards)
        origins = np.arange(-text.num_documents, 0) + store.num_documents + new.num_documents
        origins[origins >= store.num_documents] = ABSENT
        folder = self.builder.name("indexes", ADDED + name)
        shard = self.builder.write_shard(folder, text, (index, origins), is_added=True)

        indexes = _first(found.indexes, len(shards)) | {folder: len(text.segments)}
        neighbors = _first(found.neighbors, len(shards))
        if name in SPLITS:
            neighbors[self.builder.name("neighbors", name)] = len(text.segments)
        self.stores[name] = store = store.with_segments(earlier + text.segments, store.removed)
        self.sets[name] = DocumentSet(
            self.builder.names_of(store), indexes, neighbors, found.removed
        )
        return [*shards, shard]

    def compact(self) -> dict[str, int]:
        """Write the database again without what was removed, and find all neighbours anew."""
        old, builder = self.old, self.builder
        erased = sum(len(store.removed) for store in old.stores.values())
        counts = {"erased": erased, "merged": sum(map(self._count_added, old.stores))}
        if is_leased_elsewhere(old.folder):
            log.warning(
                "Another host is training or scoring on %s, so its old files stay on disk; "
                "compact it again afterwards",
                old.folder,
            )
        self._begin("compact")
        if not erased and not old.manifest.has_additions:
            if old.manifest.unused(old.folder):  # a killed edit's, which the next revision sweeps
                self._commit()
            return counts
        self._require_retriever()
        old.manifest.require_sound(old.folder)  # or damage would get new checksums
        kept, stores = {}, {}
        for name, store in old.stores.items():
            documents, signatures = store.present, None
            if builder.finds_near_duplicates:
                signatures = duplicates.joined(store.signatures)
                labels = minhash.group_labels(signatures[documents])
                documents = documents[np.argsort(labels, kind="stable")]
            kept[name], sizes = documents, 2 * store.lengths[documents]
            copy = partial(_copied, store, documents)
            texts = None
            if name in old.indexes:
                texts = partial(_texts, old.passage_index(old.indexes[name]), documents)
            stores[name] = builder.write_store("Copying", sizes, copy, signatures, documents, texts)
        origins = {name: (index, kept[name]) for name, index in old.indexes.items()}
        given = None
        if old.manifest.neighbor_maps:  # imported neighbours are kept, not searched for
            given = {x: (old.table(x).width, partial(_renumbered, old, x)) for x in SPLITS}
        self.stores, self.sets = stores, builder.finish(stores, origins, given).sets
        self._commit()
        return counts

    def _count_added(self, name: str) -> int:
        """Count the documents that a set has gained since it was built or compacted."""
        store = self.stores[name]
        first = store.first_document[len(store.segments) - self.sets[name].added_segments]
        return int((store.present >= first).sum())


def _log_documents(action: str, store: TokenStore, documents: Array) -> None:
    if len(documents):
        examples = ", ".join(repr(store.document_id(x)) for x in documents[:3])
        log.info("%s %s%s", action, examples, " and others" if len(documents) > 3 else "")


def _absorbs(new: TokenStore, last: TokenStore) -> bool:
    """Return whether the addition `new` is to be merged with the `last` one."""
    is_small = last.num_tokens <= max(TOKENS_TO_ABSORB, new.num_tokens)
    return is_small and last.num_tokens + new.num_tokens <= _MOST_TOKENS_TO_MERGE


def _first(folders: dict[str, int], count: int) -> dict[str, int]:
    return dict(list(folders.items())[:count])


def _copied(store: TokenStore, documents: Array, rows: slice) -> Iterator[EncodedDocument]:
    release(*(segment.tokens for segment in store.segments))
    return map(store.document, documents[rows].tolist())


def _texts(stored: StoredDocuments, documents: Array, rows: slice) -> Iterator[Document]:
    return stored.documents(documents[rows].tolist())


def _revised(shard: PassageShard, spool: Spool, rows: dict[int, int]) -> Iterator[Document]:
    """Yield the documents of `shard`, taking those that `rows` has a row for from `spool`."""
    for number, document in enumerate(shard.documents()):
        yield from spool[rows[number] : rows[number] + 1] if number in rows else [document]


def _renumbered(old: Snapshot, split: str, chunks: slice) -> Array:
    """Return the stored neighbours of `chunks`, by the documents' numbers after compaction."""
    table = old.table(split)
    places = table.places_for(numbers_in(chunks))
    places[..., 0] -= np.searchsorted(table.source.removed, places[..., 0]).astype(np.int32)
    return places

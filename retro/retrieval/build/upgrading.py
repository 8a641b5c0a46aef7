"""Giving a snapshot of a database of version 2 the passages and the suffix index that it lacks."""

import logging
from pathlib import Path

from retro.retrieval.build.builder import Builder
from retro.retrieval.build.edits import editing
from retro.retrieval.passages.shard import PassageShard
from retro.retrieval.snapshot import Snapshot
from retro.retrieval.suffixes.index import SuffixIndex
from retro.retrieval.suffixes.shard import SuffixShard
from retro.storage import scratch_folder
from retro.store.token_store import TokenStore

log = logging.getLogger(__name__)


def add_passages(snapshot: Snapshot) -> None:
    """Fill `snapshot.passage_shards`, by upgrading its database or else in a temporary folder."""
    shards, upgraded = snapshot.passage_shards, _upgraded(snapshot, needs_passages=True)
    for segment in snapshot.searched.store.segments:
        shard = upgraded.passage_shards.get(segment.folder) if upgraded else None
        if shard is not None and shard.segment.fingerprints == segment.fingerprints:
            shards[segment.folder] = shard
    if snapshot.has_passages:
        return
    with scratch_folder() as folder:  # whose files stay mapped after it is deleted
        names = _builder(snapshot, folder).write_passages(snapshot.stores, {})
        for segment, name in zip(snapshot.searched.store.segments, names.values(), strict=True):
            shards[segment.folder] = PassageShard(folder / name, segment)


def suffix_index(
    snapshot: Snapshot, store: TokenStore, prefixes: tuple[str, ...] | None = None
) -> SuffixIndex:
    """Return `snapshot.suffix_index`, after adding that in the same way if need be."""
    if not snapshot.has_suffixes:
        snapshot.suffix_shards.update(_added_suffixes(snapshot))
    return snapshot.suffix_index(store, prefixes)


def _added_suffixes(snapshot: Snapshot) -> dict[Path, SuffixShard]:
    upgraded = _upgraded(snapshot, needs_passages=False)
    if upgraded and upgraded.fingerprint == snapshot.fingerprint:
        return upgraded.suffix_shards
    with scratch_folder() as folder:
        builder = _builder(snapshot, folder)
        names = builder.write_suffixes(snapshot.stores, snapshot.manifest.sets, {})
        return {
            snapshot.folder / members[0]: snapshot.open_suffix_shard(folder / name, members)
            for name, members in names.items()
        }


def _upgraded(snapshot: Snapshot, needs_passages: bool) -> Snapshot | None:
    """Return the latest revision once it is upgraded, or None if the database cannot be written."""
    try:
        with editing(snapshot, needs_passages) as edit:
            return edit.old
    except OSError as error:
        log.warning(
            "%s has no %s index and cannot be written (%s), so this process builds one for "
            "itself; to keep one, run retro db upgrade as its owner, or on a copy",
            snapshot.folder,
            "passage" if needs_passages else "suffix",
            error.strerror,
        )
        return None


def _builder(snapshot: Snapshot, folder: Path) -> Builder:
    return Builder(
        folder, snapshot.manifest, snapshot.tokenizer, snapshot.retriever, snapshot.embedder
    )

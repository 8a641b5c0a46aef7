"""Giving passages to a snapshot of a database of version 2, which stored none."""

import logging

from retro.retrieval.build.builder import Builder
from retro.retrieval.build.edits import editing
from retro.retrieval.passages.shard import PassageShard
from retro.retrieval.snapshot import Snapshot
from retro.storage import scratch_folder

log = logging.getLogger(__name__)


def add_passages(snapshot: Snapshot) -> None:
    """Fill `snapshot.passage_shards`, by upgrading its database or else in a temporary folder."""
    shards = snapshot.passage_shards
    try:
        with editing(snapshot) as edit:
            upgraded = edit.old.passage_shards
    except OSError as error:
        log.warning(
            "%s has no passage index and cannot be written (%s), so this process builds one for "
            "itself; to keep one, run retro db upgrade as its owner, or on a copy",
            snapshot.folder,
            error.strerror,
        )
        upgraded = {}
    for segment in snapshot.searched.store.segments:
        shard = upgraded.get(segment.folder)
        if shard is not None and shard.segment.fingerprints == segment.fingerprints:
            shards[segment.folder] = shard
    if snapshot.has_passages:
        return
    with scratch_folder() as folder:  # whose files stay mapped after it is deleted
        manifest, embedder = snapshot.manifest, snapshot.embedder
        builder = Builder(folder, manifest, snapshot.tokenizer, snapshot.retriever, embedder)
        names = builder.write_passages(snapshot.stores, {})
        for segment, name in zip(snapshot.searched.store.segments, names.values(), strict=True):
            shards[segment.folder] = PassageShard(folder / name, segment)

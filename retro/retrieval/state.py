"""What a database held at some moment, which can be told apart again from what was added since.

Until a compaction, an edit only appends documents and marks some as removed. It never renumbers
one, nor changes its stored neighbours.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from retro.retrieval.snapshot import Snapshot
from retro.storage import fingerprint


@dataclass(frozen=True)
class DatabaseState:
    """Each field but the last is by set. Nothing here depends on how the text is indexed."""

    segments: dict[str, int]  # how many had been written
    documents: dict[str, int]  # the removed ones too
    removed: dict[str, list[int]]
    fingerprint: str  # of those segments, and of the settings that chose their neighbours

    @classmethod
    def of(cls, snapshot: Snapshot) -> "DatabaseState":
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
        hidden = {
            name: [*self.removed[name], *range(self.documents[name], store.num_documents)]
            for name, store in later.stores.items()
        }
        return later.with_removed(hidden)


def _fingerprint(snapshot: Snapshot, counts: dict[str, int]) -> str:
    stores, manifest = snapshot.stores.items(), snapshot.manifest
    return fingerprint(
        {name: store.fingerprints[: counts[name]] for name, store in stores},
        manifest.chunk_size,
        manifest.retriever,
        manifest.near_duplicates,
        manifest.neighbor_maps,
    )

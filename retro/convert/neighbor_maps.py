"""Reading NeMo's neighbour maps: for each training chunk, chunks of the retrieval database."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from retro.convert.token_files import MAP_MAGIC, IndexFile, TokenFile
from retro.errors import require
from retro.storage import fingerprint
from retro.store.arrays import ABSENT, Array


@dataclass(frozen=True)
class NeighborMap:
    """One file, which may be a shard: `rows` [chunks, K] begin with the training chunk `first`."""

    path: Path
    first: int
    rows: Array

    @classmethod
    def open(cls, path: Path) -> "NeighborMap":
        index = IndexFile(path)
        require(
            index.magic == MAP_MAGIC,
            f"{path} has the wrong magic number; give `neighbors` NeMo's neighbour maps (KNNRETM)",
        )
        width, count, first = index.header("<QQQQ")
        index.check(width and count, "it lists no neighbours")
        return cls(path, first, index.array("<i8", count * width).reshape(count, width))

    @property
    def end(self) -> int:
        return self.first + len(self.rows)

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.first, self.rows.shape, hashlib.sha256(self.rows.data).digest())


class NeighborMaps:
    """The shards of a map from the chunks of `text` to those of `source`, in any order."""

    def __init__(self, paths: Sequence[Path], text: TokenFile, source: TokenFile) -> None:
        self.shards = sorted(map(NeighborMap.open, paths), key=lambda shard: shard.first)
        self.width = max(shard.rows.shape[1] for shard in self.shards)
        self.unmapped = len(text.chunk_pointers)  # chunks that no shard covers
        furthest: NeighborMap | None = None  # the shard that ends last, of those so far
        for shard in self.shards:
            require(
                shard.end <= len(text.chunk_pointers),
                f"{shard.path} points past its data: it has rows up to chunk {shard.end - 1}, and "
                f"{text.prefix} has {len(text.chunk_pointers)} chunks; check `train_data`",
            )
            highest = shard.rows.max()
            require(
                highest < len(source.chunk_pointers),
                f"{shard.path} points past its data: it names chunk {highest}, and {source.prefix} "
                f"has {len(source.chunk_pointers)}; give the database that the map was built from",
            )
            shared = 0
            if furthest and furthest.end > shard.first:
                shared = min(furthest.end, shard.end) - shard.first
                earlier = furthest.rows[shard.first - furthest.first :]
                require(
                    np.array_equal(earlier[:shared], shard.rows[:shared]),
                    f"{furthest.path} and {shard.path} give one chunk different neighbours; give "
                    "the shards of one map",
                )
            self.unmapped -= len(shard.rows) - shared
            if furthest is None or shard.end > furthest.end:
                furthest = shard

    def neighbors(self, chunks: Array) -> Array:
        """Return the neighbours [c, width] of `chunks` [c], which are negative for none."""
        found = np.full((len(chunks), self.width), ABSENT, dtype=np.int64)
        for shard in self.shards:
            covered = (chunks >= shard.first) & (chunks < shard.end)
            found[covered, : shard.rows.shape[1]] = shard.rows[chunks[covered] - shard.first]
        return found

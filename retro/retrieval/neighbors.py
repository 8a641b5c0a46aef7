"""Neighbour tables, which join the chunks of any token store to places in a database."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from retro.data.store import ABSENT, Array, TokenStore, map_array
from retro.errors import require
from retro.progress import progress
from retro.retrieval.lexical import LexicalIndex
from retro.storage import Format

TABLE_FORMAT = Format("neighbour table", "neighbors.json", 1, made_by="retro prepare")
TABLE_WIDTH = 10
_TOKENS_PER_SEARCH = 1 << 15
_SEARCHES_IN_FLIGHT = 256


def _inputs(text: TokenStore, source: TokenStore) -> dict[str, object]:
    return {
        "chunk_size": text.chunk_size,
        "text": [segment.fingerprint for segment in text.segments],
        "source": [segment.fingerprint for segment in source.segments],
    }


@dataclass(frozen=True)
class NeighborTable:
    """For each chunk of `text`, the places [chunks, width, 2] of its neighbours in `source`."""

    text: TokenStore
    source: TokenStore
    places: Array

    @classmethod
    def build(cls, folder: Path, text: TokenStore, index: LexicalIndex) -> "NeighborTable":
        """Search `index` for every chunk of `text`, leaving out the chunk's own document."""
        source = index.store
        own = np.arange(text.num_documents) if text is source else source.find(text)

        def search(chunks: Array) -> Array:
            places = text.places(chunks)
            queries = text.read(places, text.chunk_size)
            found, _ = index.search(queries, TABLE_WIDTH, exclude=own[places[:, 0]])
            return source.places(found)

        return cls.write(folder, text, source, search, TABLE_WIDTH, "lexical")

    @classmethod
    def write(
        cls,
        folder: Path,
        text: TokenStore,
        source: TokenStore,
        find: Callable[[Array], Array],
        width: int,
        retriever: str,
    ) -> "NeighborTable":
        """Store the places [c, width, 2] that `find` gives for the numbers [c] of chunks."""
        folder.mkdir(parents=True)
        shape = (text.num_chunks, width, 2)
        with (
            (folder / "places.npy").open("wb") as file,
            ThreadPoolExecutor(os.cpu_count()) as pool,
            progress("Finding neighbours", total=shape[0], unit=" chunks") as bar,
        ):
            header = {"descr": "<i4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            batches = text.chunk_batches(_TOKENS_PER_SEARCH)
            while some := list(itertools.islice(batches, _SEARCHES_IN_FLIGHT)):
                for places in pool.map(find, some):
                    file.write(places.astype("<i4").tobytes())
                    bar.update(len(places))
        TABLE_FORMAT.write(folder, {"retriever": retriever, **_inputs(text, source)})
        return cls.open(folder, text, source)

    @classmethod
    def open(cls, folder: Path, text: TokenStore, source: TokenStore) -> "NeighborTable":
        manifest = TABLE_FORMAT.read(folder)
        with TABLE_FORMAT.reading(folder):
            require(
                all(manifest[key] == value for key, value in _inputs(text, source).items()),
                f"{folder} was made for other tokens or chunks; run retro prepare again",
            )
            return cls(text, source, map_array(folder / "places.npy"))

    @property
    def width(self) -> int:
        return int(self.places.shape[1])

    def neighbors(self, chunks: Array, count: int) -> Array:
        """The nearest neighbours of `chunks` [...] with their continuations: [..., count, 2m]."""
        return self._read(chunks, self.places[chunks.clip(0, len(self.places) - 1), :count])

    def random_neighbors(self, chunks: Array, count: int) -> Array:
        """As `neighbors`, but unrelated passages. A chunk gets the same ones in any batch."""
        numbers = (chunks[..., None] * self.width + np.arange(count) + 1).astype(np.uint64)
        scrambled = (numbers * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(16)
        picks = scrambled.astype(np.int64) % self.source.num_chunks
        return self._read(chunks, self.source.places(picks))

    def _read(self, chunks: Array, places: Array) -> Array:
        exists = (chunks >= 0) & (chunks < self.text.num_chunks)
        places = np.where(exists[..., None, None], places, ABSENT)
        return self.source.read(places, 2 * self.source.chunk_size)

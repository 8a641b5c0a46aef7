"""Neighbour tables, which join the chunks of any token store to places in a database."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from retro.config import RetroConfig
from retro.errors import require
from retro.retrieval.dedup.duplicates import Exclusions
from retro.retrieval.index.retriever import Index
from retro.storage import Format
from retro.store.arrays import ABSENT, Array, batches, map_array, numbers_in
from retro.store.build_group import BuildGroup
from retro.store.token_store import TokenStore

TABLE_FORMAT = Format("neighbour table", "neighbors.json", 1, made_by="`retro.prepare`")
TABLE_WIDTH = 10
IMPORTED = "imported"  # the retriever of a table that another project found
_TOKENS_PER_STEP = 1 << 17
_TOKENS_PER_SEARCH = 1 << 13


def require_stored_neighbors(config: RetroConfig) -> None:
    """Refuse a model that reads more neighbours than `retro prepare` stores."""
    require(
        not config.retrieves or config.num_neighbors <= TABLE_WIDTH,
        f"model.num_neighbors is {config.num_neighbors}; it must be at most the {TABLE_WIDTH} that "
        "`retro.prepare` stores for each chunk",
    )


def find_neighbors(
    folder: Path,
    text: TokenStore,
    index: Index,
    exclusions: Exclusions,
    group: BuildGroup,
    vectors_at: Callable[[Array], Array] | None = None,
    known: Sequence[Array] = (),
) -> None:
    """Search `index` for every chunk of `text`. `vectors_at` has its places' stored embeddings.

    `known` has tables that cover its first chunks, which are kept.
    """
    reuses = index.embedder and index.embedder.is_symmetric
    kept = np.concatenate([np.zeros((0, TABLE_WIDTH, 2), np.int32), *known])

    def find(chunks: slice) -> Array:
        if chunks.stop <= len(kept):
            return kept[chunks]
        new = slice(max(chunks.start, len(kept)), chunks.stop)
        return np.concatenate([kept[chunks], search(new)])

    def search(chunks: slice) -> Array:
        places, queries = text.places(numbers_in(chunks)), text.scan(chunks, text.chunk_size)
        found = [
            index.search(
                queries[rows],
                TABLE_WIDTH,
                vectors=vectors_at(places[rows]) if vectors_at and reuses else None,
                excluded=exclusions.of(places[rows, 0]),
            )[0]
            for rows in batches(len(queries), _TOKENS_PER_SEARCH // text.chunk_size)
        ]
        return np.concatenate(found)

    threads = 1 if index.embedder else group.threads  # PyTorch and faiss have their own
    write_table(folder, text, index.store, find, TABLE_WIDTH, index.retriever, group, threads)


def write_table(
    folder: Path,
    text: TokenStore,
    source: TokenStore,
    find: Callable[[slice], Array],
    width: int,
    retriever: str,
    group: BuildGroup,
    threads: int = 1,
) -> None:
    """Store the places [c, width, 2] that `find` gives for a run of chunks."""
    shape, step = (text.num_chunks, width, 2), _TOKENS_PER_STEP // text.chunk_size
    group.array("Finding neighbours", folder / "places.npy", find, shape, np.int32, step, threads)
    if group.is_leader:
        inputs = {"text": text.fingerprints, "source": source.fingerprints}
        TABLE_FORMAT.write(
            folder, {"retriever": retriever, "chunk_size": text.chunk_size, **inputs}
        )
    group.barrier()


def open_places(folder: Path, text: TokenStore, source: TokenStore) -> Array:
    """`source` may have gained segments since."""
    manifest = TABLE_FORMAT.read(folder)
    with TABLE_FORMAT.reading(folder):
        searched = source.fingerprints[: len(manifest["source"])]
        require(
            [manifest[key] for key in ("chunk_size", "text", "source")]
            == [text.chunk_size, text.fingerprints, searched],
            f"{folder} was made for other tokens or chunks; run `retro.prepare` again",
        )
        return map_array(folder / "places.npy")


@dataclass(frozen=True)
class NeighborTable:
    """For each chunk of `text`, the places of its neighbours in `source`."""

    text: TokenStore
    source: TokenStore
    blocks: Sequence[Array]  # [chunks, width, 2], which together cover `text.stored`

    @property
    def width(self) -> int:
        return int(self.blocks[0].shape[1]) if self.blocks else TABLE_WIDTH

    @cached_property
    def places(self) -> Array:
        """All of them, [chunks, width, 2]. After an edit, this is a copy."""
        if len(self.blocks) == 1 and not len(self.text.removed) + len(self.source.removed):
            return self.blocks[0]
        return self.places_for(np.arange(self.text.num_chunks))

    @property
    def has_neighbors(self) -> bool:
        steps = self.text.chunk_batches(_TOKENS_PER_SEARCH)
        return any((self.places_for(chunks) != ABSENT).any() for chunks in steps)

    def places_for(self, chunks: Array) -> Array:
        """[..., width, 2], best first. Those in removed documents give way to the later ones."""
        rows = self.text.stored.chunks_at(self.text.places(chunks))
        places = np.full((*chunks.shape, self.width, 2), ABSENT, np.int32)
        for block in self.blocks:
            inside = (rows >= 0) & (rows < len(block))
            places[inside] = block[rows[inside]]
            rows = rows - len(block)
        if not len(self.source.removed):
            return places
        is_gone = self.source.lengths[places[..., 0]] == 0
        places[is_gone] = ABSENT
        order = np.argsort(is_gone, axis=-1, kind="stable")
        return np.take_along_axis(places, order[..., None], axis=-2)

    def neighbors(self, chunks: Array, count: int) -> Array:
        """The nearest neighbours of `chunks` [...] with their continuations: [..., count, 2m]."""
        return self.source.read(self.places_for(chunks)[..., :count, :], 2 * self.text.chunk_size)

    def random_neighbors(self, chunks: Array, count: int) -> Array:
        """As `neighbors`, but unrelated passages. A chunk gets the same ones in any batch."""
        numbers = (chunks[..., None] * self.width + np.arange(count) + 1).astype(np.uint64)
        scrambled = (numbers * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(16)
        picks = scrambled.astype(np.int64) % max(1, self.source.num_chunks)
        exists = (chunks >= 0) & (chunks < self.text.num_chunks)
        places = self.source.places(np.where(exists[..., None], picks, ABSENT))
        return self.source.read(places, 2 * self.text.chunk_size)

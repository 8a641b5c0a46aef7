"""Neighbour tables, which join the chunks of any token store to places in a database."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from retro.config import RetroConfig
from retro.config.database import MAX_NEIGHBORS
from retro.errors import RetroError, require
from retro.retrieval.dedup.duplicates import Exclusions
from retro.retrieval.index.builtin import stored_name
from retro.retrieval.index.kernels import Ranking
from retro.retrieval.index.retriever import Index, checked_chunk_numbers
from retro.storage import Format
from retro.store.arrays import ABSENT, Array, batches, map_array, numbers_in
from retro.store.build_group import BuildGroup
from retro.store.token_store import TokenStore

log = logging.getLogger(__name__)

TABLE_FORMAT = Format("neighbour table", "neighbors.json", 1, made_by="`retro.prepare`")
IMPORTED = "imported"  # the retriever of a table that another project found
_TOKENS_PER_STEP = 1 << 17
_TOKENS_PER_SEARCH = 1 << 13


def neighbors_read_by(config: RetroConfig) -> int:
    """Return how many neighbours a model reads for each chunk, which is 0 without retrieval."""
    return config.num_neighbors if config.reads_neighbors else 0


def find_neighbors(
    folder: Path,
    text: TokenStore,
    index: Index,
    width: int,
    exclusions: Exclusions,
    group: BuildGroup,
    text_index: Index | None = None,
    known: Sequence[Array] = (),
) -> None:
    """Search `index` for `width` neighbours of every chunk of `text`, and store the table.

    `text_index` indexes `text` itself, and so may have its embeddings. `known` has tables for its
    first chunks, which are kept.
    """
    kept = np.concatenate([np.zeros((0, width, 2), np.int32), *known])

    def find(chunks: slice) -> Array:
        if chunks.stop <= len(kept):
            return kept[chunks]
        new = slice(max(chunks.start, len(kept)), chunks.stop)
        return np.concatenate([kept[chunks], search(new)])

    def search(chunks: slice) -> Array:
        places, queries = text.places(numbers_in(chunks)), text.scan(chunks, text.chunk_size)
        found = []
        for rows in batches(len(queries), _TOKENS_PER_SEARCH // text.chunk_size):
            excluded, vectors = exclusions.for_documents(places[rows, 0]), None
            if text_index and index.embedder and index.embedder.is_symmetric:
                vectors = text_index.chunks.vectors_at(places[rows])
            found.append(index.search(queries[rows], width, excluded=excluded, vectors=vectors)[0])
        return np.concatenate(found)

    # An embedder and faiss have threads of their own.
    threads = group.threads if index.retriever.is_thread_safe and not index.embedder else 1
    name = stored_name(index.retriever)
    write_table(folder, text, index.store, find, width, name, group, threads)


def given_places(
    numbers: ArrayLike, name: str, text: TokenStore, index: Index, exclusions: Exclusions
) -> Array:
    """Return a table for `text.stored` of the caller's chunk `numbers` [chunks, k] in `index`.

    As in any search, excluded chunks and copies are dropped, and the later ones move up.
    """
    remedy = f"give an integer array [{text.num_chunks}, k], with a row for each chunk of the split"
    try:
        numbers = np.asarray(numbers)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RetroError(f"NumPy cannot read `{name}` as an array; {remedy}") from error
    require(
        numbers.ndim == 2 and len(numbers) == text.num_chunks and numbers.shape[1],
        f"`{name}` has the shape {list(numbers.shape)}; {remedy}",
    )
    width, num_dropped = numbers.shape[1], 0
    table = np.full((text.stored.num_chunks, width, 2), ABSENT, np.int32)
    for chunks in text.chunk_batches(_TOKENS_PER_STEP):
        given = checked_chunk_numbers(numbers[chunks], index.store.num_chunks, f"`{name}` has")
        places, ranking = text.places(chunks), Ranking.empty(len(chunks), width)
        scores = np.tile(-np.arange(width, dtype=np.float64), (len(chunks), 1))
        index.chunks.enter(ranking, given, scores, exclusions.for_documents(places[:, 0]))
        table[text.stored.chunks_at(places)] = index.store.stored.places(ranking.chunks)
        num_dropped += int((given != ABSENT).sum() - (ranking.chunks != ABSENT).sum())
    if num_dropped:
        log.warning(
            "Dropped %s of the %s neighbours in `%s`: they are in the chunk's own document or a "
            "near-duplicate, or repeat a better passage",
            f"{num_dropped:,}",
            f"{numbers.size:,}",
            name,
        )
    return table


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
    """Store a table for `text`. `find` gives the places [c, width, 2] for a run of its chunks."""
    shape, step = (text.num_chunks, width, 2), _TOKENS_PER_STEP // text.chunk_size
    group.array("Finding neighbours", folder / "places.npy", find, shape, np.int32, step, threads)
    if group.is_leader:
        inputs = {"text": text.fingerprints, "source": source.fingerprints}
        TABLE_FORMAT.write(
            folder, {"retriever": retriever, "chunk_size": text.chunk_size, **inputs}
        )
    group.barrier()


def open_places(
    folder: Path, text: TokenStore, source: TokenStore, may_grow: bool = False
) -> Array:
    """Map the table in `folder`, which must have been made for `text` and `source`.

    `source` may have gained segments since, and with `may_grow` so may `text`.
    """
    manifest = TABLE_FORMAT.read(folder)
    with TABLE_FORMAT.reading(folder):
        searched = source.fingerprints[: len(manifest["source"])]
        covered = text.fingerprints[: len(manifest["text"])] if may_grow else text.fingerprints
        require(
            [manifest[key] for key in ("chunk_size", "text", "source")]
            == [text.chunk_size, covered, searched],
            f"{folder} was made for other tokens or chunks; run `retro.prepare` again",
        )
        return map_array(folder / "places.npy")


@dataclass(frozen=True)
class NeighborTable:
    """The neighbours of each chunk of `text`, as places (document, token offset) in `source`."""

    text: TokenStore
    source: TokenStore
    arrays: Sequence[Array]  # [chunks, width, 2], which together cover `text.stored`

    @property
    def width(self) -> int:
        """How many neighbours each chunk has room for. A table of no chunks suits any model."""
        return int(self.arrays[0].shape[1]) if self.arrays else MAX_NEIGHBORS

    @cached_property
    def places(self) -> Array:
        """The whole table [chunks, width, 2]. After an edit, this is a copy."""
        if len(self.arrays) == 1 and not (len(self.text.removed) or len(self.source.removed)):
            return self.arrays[0]
        return self.places_for(np.arange(self.text.num_chunks))

    @property
    def has_neighbors(self) -> bool:
        """Whether any chunk has a neighbour."""
        steps = self.text.chunk_batches(_TOKENS_PER_SEARCH)
        return any((self.places_for(chunks) != ABSENT).any() for chunks in steps)

    def places_for(self, chunks: Array) -> Array:
        """Return the places [..., width, 2] of the neighbours of `chunks` [...], best first.

        Neighbours in removed documents are dropped, and the later ones move up.
        """
        rows = self.text.stored.chunks_at(self.text.places(chunks))
        places = np.full((*chunks.shape, self.width, 2), ABSENT, np.int32)
        for array in self.arrays:
            inside = (rows >= 0) & (rows < len(array))
            places[inside] = array[rows[inside]]
            rows = rows - len(array)
        if not len(self.source.removed):
            return places
        is_gone = self.source.lengths[places[..., 0]] == 0
        places[is_gone] = ABSENT
        order = np.argsort(is_gone, axis=-1, kind="stable")
        return np.take_along_axis(places, order[..., None], axis=-2)

    def neighbors(self, chunks: Array, count: int) -> Array:
        """Return the tokens [..., count, 2m] of the best neighbours of `chunks` [...]."""
        return self.source.read(self.places_for(chunks)[..., :count, :], 2 * self.text.chunk_size)

    def random_places(self, chunks: Array, count: int) -> Array:
        """Return unrelated places [..., count, 2]. A chunk gets the same ones in any batch."""
        numbers = (chunks[..., None] * self.width + np.arange(count) + 1).astype(np.uint64)
        scrambled = (numbers * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(16)
        picks = scrambled.astype(np.int64) % max(1, self.source.num_chunks)
        exists = (chunks >= 0) & (chunks < self.text.num_chunks)
        return self.source.places(np.where(exists[..., None], picks, ABSENT))

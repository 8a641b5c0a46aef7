"""A shard of an index: the files for searching a run of segments."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from retro.retrieval.index.postings import LEXICAL_FORMAT, Postings, build_postings
from retro.store.arrays import Array, map_array
from retro.store.build_group import BuildGroup
from retro.store.token_store import TokenStore

if TYPE_CHECKING:
    from retro.retrieval.index.dense import Vectors

LEXICAL, DENSE = "lexical", "dense"  # the kinds of stored index, and their folders
_PASSAGES = "passages.npy"
_TOKENS_PER_STEP = 1 << 19


class IndexShard:
    """The index files of the `kinds` "lexical" and "dense" for a run of segments.

    Its chunks are numbered as in `store`, which counts removed documents too.
    """

    postings: Postings
    vectors: "Vectors"

    def __init__(self, folder: Path, store: TokenStore, kinds: Collection[str]) -> None:
        self.store, self.kinds = store, kinds
        if LEXICAL in kinds:
            self.postings = Postings(folder / LEXICAL, store)
        if DENSE in kinds:
            from retro.retrieval.index.dense import Vectors  # whose libraries are slow to import

            self.vectors = Vectors(folder / DENSE, store)
        with LEXICAL_FORMAT.reading(folder):
            self.passages = map_array(folder / _PASSAGES)  # a hash of each chunk and the next


def build_shard(
    folder: Path,
    store: TokenStore,
    kinds: Collection[str],
    group: BuildGroup,
    build_vectors: Callable[[Path, Array], None],
) -> None:
    """Write an `IndexShard`. `build_vectors` is given its folder, and the passages' hashes."""
    compute, step = partial(_hash_passages, store), _TOKENS_PER_STEP // store.chunk_size
    passages = group.array(
        "Hashing", folder / _PASSAGES, compute, (store.num_chunks,), np.uint32, step, group.threads
    )
    if LEXICAL in kinds:
        build_postings(folder / LEXICAL, store, group)
    if DENSE in kinds:
        build_vectors(folder / DENSE, passages)


def _hash_passages(store: TokenStore, chunks: slice) -> Array:
    """Return a 32-bit hash of each of `chunks` together with its continuation."""
    tokens = store.scan(chunks, 2 * store.chunk_size).view(np.uint64)
    powers = np.full(tokens.shape[1], 0x9E3779B97F4A7C15, np.uint64).cumprod()
    return (tokens @ powers >> 32).astype(np.uint32)

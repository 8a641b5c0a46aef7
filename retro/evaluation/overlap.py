"""How much of each chunk already stands in its nearest training chunks."""

import numpy as np

from retro.data.arrays import ABSENT, Array
from retro.retrieval.neighbors import NeighborTable

_TOKENS_PER_PASS = 1 << 15


def longest_shared_runs(chunks: Array, neighbors: Array) -> Array:
    """The longest run of tokens that `chunks` [c, m] share with any of `neighbors` [c, r, l]."""
    runs = np.zeros((*neighbors.shape[:2], neighbors.shape[2] + 1), dtype=np.int16)
    longest = np.zeros(len(chunks), dtype=np.int16)
    for tokens in chunks.T[:, :, None, None]:
        runs[..., 1:] = (runs[..., :-1] + 1) * ((neighbors == tokens) & (tokens != ABSENT))
        longest = np.maximum(longest, runs.max(axis=(1, 2)))
    return longest


def chunk_overlaps(table: NeighborTable) -> Array:
    """For each chunk, its longest run shared with any of its stored neighbours, over m."""
    store = table.text
    runs = [
        longest_shared_runs(
            store.read(store.places(chunks), store.chunk_size), table.neighbors(chunks, table.width)
        )
        for chunks in store.chunk_batches(_TOKENS_PER_PASS)
    ]
    overlaps: Array = np.concatenate(runs) / store.chunk_size
    return overlaps

"""How much of each chunk already stands in its nearest training chunks."""

from typing import Any

import numpy as np

from retro.data.arrays import ABSENT, Array
from retro.retrieval.neighbors import NeighborTable

_TOKENS_PER_PASS = 1 << 15
_EXAMPLES = 5
_WARNED_FRACTION = 0.01


def longest_shared_runs(chunks: Array, neighbors: Array) -> Array:
    """The longest run of tokens that `chunks` [c, m] share with any of `neighbors` [c, r, l]."""
    runs = np.zeros((*neighbors.shape[:2], neighbors.shape[2] + 1), dtype=np.int16)
    longest = np.zeros(len(chunks), dtype=np.int16)
    for tokens in chunks.T[:, :, None, None]:
        runs[..., 1:] = (runs[..., :-1] + 1) * ((neighbors == tokens) & (tokens != ABSENT))
        longest = np.maximum(longest, runs.max(axis=(1, 2)))
    return longest


def chunk_overlaps(table: NeighborTable) -> Array:
    """For each chunk, its longest run shared with any of its stored neighbours, over its length.

    Over m, a document's short last chunk would pass for new text even if it were a copy.
    """
    store, overlaps = table.text, []
    for chunks in store.chunk_batches(_TOKENS_PER_PASS):
        tokens = store.read(store.places(chunks), store.chunk_size)
        runs = longest_shared_runs(tokens, table.neighbors(chunks, table.width))
        overlaps.append(runs / (tokens != ABSENT).sum(axis=1))
    return np.concatenate(overlaps)


def leakage(table: NeighborTable, overlaps: Array) -> dict[str, Any]:
    """The documents that the training text has as they are, or for the most part, longest first."""
    text, source = table.text, table.source
    documents, offsets = text.places(np.flatnonzero(overlaps == 1)).T
    lengths = (text.lengths[documents] - offsets).clip(max=text.chunk_size)
    copied = np.bincount(documents, lengths, minlength=text.num_documents)
    is_known = np.isin(text.digests, source.digests[source.present])
    leaked = np.flatnonzero((2 * copied > text.lengths) | (is_known & (text.lengths > 0)))
    longest = leaked[np.argsort(-text.lengths[leaked], kind="stable")[:_EXAMPLES]]
    return {
        "documents": len(leaked),
        "token_fraction": float(text.lengths[leaked].sum() / text.num_tokens),
        "examples": [text.document_id(document) for document in longest],
    }


def leakage_warnings(found: dict[str, Any]) -> list[str]:
    if found["token_fraction"] < _WARNED_FRACTION:
        return []
    return [
        f"Possible leakage: {found['token_fraction']:.0%} of the scored text is in documents that "
        f"the database's training split holds whole or for the most part ({found['documents']:,}, "
        f"such as {found['examples'][0]!r}). Judge the model by the chunks with little overlap, or "
        "keep the text out with retro prepare --exclude."
    ]

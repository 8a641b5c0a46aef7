"""How much of each chunk already stands in its nearest training chunks."""

from typing import Any

import numpy as np

from retro.retrieval.dedup.duplicates import joined, relate
from retro.retrieval.neighbors import NeighborTable
from retro.store.arrays import ABSENT, Array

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

    Over m, a document's short last chunk would pass for new text even if it were a copy. Those of
    a document that the training text holds all have 1, as the search for neighbours hides it.
    """
    store, is_known, overlaps = table.text, _known_documents(table), []
    for chunks in store.chunk_batches(_TOKENS_PER_PASS):
        places = store.places(chunks)
        tokens = store.read(places, store.chunk_size)
        runs = longest_shared_runs(tokens, table.neighbors(chunks, table.width))
        overlaps.append(np.where(is_known[places[:, 0]], 1, runs / (tokens != ABSENT).sum(axis=1)))
    return np.concatenate(overlaps)


def _known_documents(table: NeighborTable) -> Array:
    """Whether the training text has each document, or a near-duplicate of it."""
    text, source = table.text, table.source
    is_known = np.isin(text.digests, source.digests[source.present])
    if text.signatures and source.signatures:
        theirs, own = relate(source.signatures, joined(text.signatures), removed=source.removed)
        is_known |= np.isin(own, theirs)
    return is_known


def leakage(table: NeighborTable, overlaps: Array) -> dict[str, Any]:
    """The documents that the training text has as they are, or for the most part, longest first."""
    text = table.text
    documents, offsets = text.places(np.flatnonzero(overlaps == 1)).T
    lengths = (text.lengths[documents] - offsets).clip(max=text.chunk_size)
    copied = np.bincount(documents, lengths, minlength=text.num_documents)
    leaked = np.flatnonzero(2 * copied > text.lengths)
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
        "exclude the text when you prepare the database."
    ]

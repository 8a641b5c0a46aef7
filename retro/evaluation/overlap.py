"""How much of the scored text overlaps the training text, and whether that is leakage."""

from typing import Any

import numpy as np

from retro.retrieval.dedup.duplicates import joined, relate
from retro.retrieval.suffixes.index import suffixes_of
from retro.retrieval.suffixes.sorting import MAX_SUFFIX
from retro.retrieval.tables import RetrievalTable
from retro.store.arrays import ABSENT, Array

_TOKENS_PER_PASS = 1 << 15
_EXAMPLES = 5
_WARNED_FRACTION = 0.01


def longest_shared_runs(chunks: Array, neighbors: Array) -> Array:
    """Return the longest run of tokens that each chunk shares with any of its neighbours.

    `chunks` is [c, m], `neighbors` is [c, r, l], and the result is [c].
    """
    runs = np.zeros((*neighbors.shape[:2], neighbors.shape[2] + 1), dtype=np.int16)
    longest = np.zeros(len(chunks), dtype=np.int16)
    for tokens in chunks.T[:, :, None, None]:
        # Each entry is the length of the run that ends with this token and that neighbour token.
        matches = (neighbors == tokens) & (tokens != ABSENT)
        runs[..., 1:] = np.where(matches, runs[..., :-1] + 1, 0)
        longest = np.maximum(longest, runs.max(axis=(1, 2)))
    return longest


def longest_suffix_matches(table: RetrievalTable, chunks: Array, documents: Array) -> Array:
    """Return the longest run [c] of each of `chunks` [c, m] that the suffix index holds.

    Where the longest matches that it knows overlap at every token, they count as one run.
    """
    documents = np.broadcast_to(documents[:, None], chunks.shape)
    lengths = table.suffixes.count_longest(suffixes_of(chunks), chunks, documents, 1)[..., 0]
    for position in range(MAX_SUFFIX, chunks.shape[1]):
        goes_on = lengths[:, position] == MAX_SUFFIX
        lengths[goes_on, position] = (lengths[goes_on, position - 1] + 1).clip(MAX_SUFFIX)
    return lengths.max(axis=1)


def chunk_overlaps(table: RetrievalTable) -> Array:
    """Return the share of each chunk that its longest run in a neighbour or a suffix match covers.

    The share is of the chunk's own length, or a document's short last chunk would pass for new
    text. If the training text holds a document, all its chunks get 1, since the search for
    neighbours hides that copy.
    """
    store, is_known = table.text, _known_documents(table)
    overlaps = []
    for chunks in store.chunk_batches(_TOKENS_PER_PASS):
        places = store.places(chunks)
        tokens = store.read(places, store.chunk_size)
        runs = longest_shared_runs(tokens, table.neighbors(chunks, table.width))
        runs = np.maximum(runs, longest_suffix_matches(table, tokens, places[:, 0]))
        lengths = (tokens != ABSENT).sum(axis=1)
        overlaps.append(np.where(is_known[places[:, 0]], 1, runs / lengths))
    return np.concatenate(overlaps)


def _known_documents(table: RetrievalTable) -> Array:
    """Return whether the training text holds each document, or a near-duplicate of it."""
    text, source = table.text, table.source
    is_known = np.isin(text.digests, source.digests[source.present])
    if text.signatures and source.signatures:
        train_labels, labels = relate(
            source.signatures, joined(text.signatures), removed=source.removed
        )
        is_known |= np.isin(labels, train_labels)
    return is_known


def leakage(table: RetrievalTable, overlaps: Array) -> dict[str, Any]:
    """Count the documents that the training text holds for the most part, and name the longest."""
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
    """Return a warning if what `leakage` found is enough to matter."""
    if found["token_fraction"] < _WARNED_FRACTION:
        return []
    return [
        f"Possible leakage: {found['token_fraction']:.0%} of the scored text is in documents that "
        f"the database's training split holds whole or for the most part ({found['documents']:,}, "
        f"such as {found['examples'][0]!r}). Judge the model by the chunks with little overlap, or "
        "exclude the text when you prepare the database."
    ]

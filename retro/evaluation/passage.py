"""A stretch of scored text that shows what retrieval did, token by token."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from retro.data.arrays import ABSENT, Array
from retro.evaluation.scores import Scores
from retro.tokenizer import Tokenizer

PERCENTILE = 90  # the very best stretch is usually a licence header
_SHOWN_TOKENS = 96
_SHOWN_NEIGHBORS = 2


@dataclass(frozen=True)
class Piece:
    text: str
    value: float


@dataclass(frozen=True)
class ShownChunk:
    pieces: list[Piece]  # valued by the nats that retrieval saved
    neighbors: list[tuple[str, list[Piece]]]  # by document; 1 for a token pair the chunk has too


@dataclass(frozen=True)
class ShownPassage:
    document: str
    chunks: list[ShownChunk]


def telling_passage(scores: Scores) -> ShownPassage:
    """Consecutive chunks of one document, each with the neighbours read while predicting it."""
    store = scores.table.text
    gains = scores.losses["off"] - scores.losses["retrieval"]
    documents = store.places(np.arange(store.num_chunks))[:, 0]
    count = min(max(2, _SHOWN_TOKENS // store.chunk_size), int(np.diff(store.first_chunk).max()))
    totals = np.convolve(gains.sum(axis=1), np.ones(count), mode="valid")
    starts = np.flatnonzero(documents[: len(totals)] == documents[count - 1 :])
    start = starts[np.argsort(totals[starts])[len(starts) * PERCENTILE // 100]]
    chunks = [
        ShownChunk(
            list(_pieces(store.tokenizer, scores.tokens[chunk], gains[chunk])),
            _neighbors_read(scores, chunk),
        )
        for chunk in range(start, start + count)
    ]
    return ShownPassage(store.document_id(documents[start]), chunks)


def _neighbors_read(scores: Scores, chunk: int) -> list[tuple[str, list[Piece]]]:
    """The best neighbours of the chunk before, which are those that `chunk` is predicted from."""
    starts_document = not scores.is_scored[chunk, 0]
    if starts_document or chunk % scores.chunks_per_window == 0:
        return []
    table, count = scores.table, min(scores.num_neighbors, _SHOWN_NEIGHBORS)
    text = [scores.tokens[chunk - 1, -1], *scores.tokens[chunk]]
    pairs = set(itertools.pairwise(text))
    shown = []
    found = table.neighbors(np.array(chunk - 1), count)
    for (document, _), tokens in zip(table.places_for(np.array(chunk - 1)), found, strict=False):
        if document != ABSENT:
            shared = np.array([False, *(pair in pairs for pair in itertools.pairwise(tokens))])
            pieces = _pieces(table.text.tokenizer, tokens, shared)
            shown.append((table.source.document_id(document), list(pieces)))
    return shown


def _pieces(tokenizer: Tokenizer, tokens: Array, values: Array) -> Iterator[Piece]:
    """Each token's text and value. Tokens that share one character's bytes are joined."""
    start, shown = 0, ""
    for end in range(1, len(tokens) + 1):
        text = tokenizer.decode(tokens[:end])
        if not text.endswith("\ufffd") or end == len(tokens):
            yield Piece(text[len(shown) :], float(values[start:end].sum()))
            start, shown = end, text

"""Reranking passages with a cross-encoder, which reads each together with the query."""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

from retro.errors import RetroError
from retro.retrieval.index.embedder import load_model
from retro.retrieval.passages.passage import Passage

RERANKED = 10  # passages, or as many as are asked for if that is more
_BATCH_SIZE = 2  # as passages differ in length, and padding is computed too
_lock = threading.Lock()


class RerankerError(RetroError):
    """The cross-encoder could not be loaded."""


def reranked(model: str, query: str, passages: Sequence[Passage]) -> list[Passage]:
    """Return `passages` with the scores of the cross-encoder `model`, best first."""
    pairs = [(query, passage.text) for passage in passages]
    with _lock:
        encoder = _cross_encoder(model)
        if not pairs:  # only now, so that a wrong name is refused whatever was found
            return []
        batch_size = _BATCH_SIZE if encoder.device.type == "cpu" else RERANKED
        scores = encoder.predict(pairs, batch_size=batch_size, show_progress_bar=False)
    scored = zip(passages, scores, strict=True)
    passages = [dataclasses.replace(passage, score=float(score)) for passage, score in scored]
    return sorted(passages, key=lambda passage: -passage.score)


@functools.lru_cache(maxsize=2)
def _cross_encoder(name: str) -> Any:
    try:
        return load_model("CrossEncoder", name, "reranker")
    except RetroError as error:
        raise RerankerError(*error.args) from error

"""Scoring the same tokens with their neighbours, with random ones, and with none."""

import math
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch

from retro.data.store import ABSENT, Array
from retro.errors import require
from retro.evaluation.overlap import chunk_overlaps
from retro.model.retro import RetroModel
from retro.progress import progress
from retro.retrieval.neighbors import NeighborTable
from retro.retrieval.sequences import Condition, Sequences

CONDITIONS: tuple[Condition, ...] = get_args(Condition)
ALPHAS = (0.125, 0.25, 0.5, 0.75, 1.0)
_TOKENS_PER_BATCH = 2048


@dataclass(frozen=True)
class Scores:
    """Results for each token of a table's text, all laid out as [chunks, m].

    A document's first token has no context and is not scored, and neither are its bytes counted.
    """

    table: NeighborTable
    num_neighbors: int
    chunks_per_window: int
    tokens: Array
    is_scored: Array
    losses: dict[Condition, Array]  # in nats

    def summary(self) -> dict[str, Any]:
        """The figures that `retro eval --json` prints."""
        byte_lengths = np.array(self.table.text.tokenizer.byte_lengths())
        chunk_bytes = (byte_lengths[self.tokens] * self.is_scored).sum(axis=1)
        chunk_losses = {name: x.sum(axis=1, dtype=np.float64) for name, x in self.losses.items()}
        count, overlaps = int(self.is_scored.sum()), chunk_overlaps(self.table)

        def bits_per_byte(condition: Condition, kept: Array) -> float | None:
            size = chunk_bytes[kept].sum()
            return float(chunk_losses[condition][kept].sum() / math.log(2) / size) if size else None

        def overall(condition: Condition) -> dict[str, float | None]:
            loss = float(chunk_losses[condition].sum() / count)
            return {
                "loss": loss,
                "perplexity": math.exp(min(loss, 700)),
                "bits_per_byte": bits_per_byte(condition, overlaps <= 1),
            }

        return {
            **{condition: overall(condition) for condition in CONDITIONS},
            "by_overlap": [
                {
                    "alpha": alpha,
                    "chunk_fraction": float((overlaps <= alpha).mean()),
                    **{name: bits_per_byte(name, overlaps <= alpha) for name in CONDITIONS},
                }
                for alpha in ALPHAS
            ],
            "documents": self.table.text.num_documents,
            "tokens": count,
            "bytes": int(chunk_bytes.sum()),
        }


def score(model: RetroModel, table: NeighborTable) -> Scores:
    """Score `table`'s text in consecutive windows of the length that `model` was trained on."""
    store, config = table.text, model.config
    tokens = store.read(store.places(np.arange(store.num_chunks)), store.chunk_size)
    is_scored = tokens != ABSENT
    is_scored[store.first_chunk[:-1], 0] = False
    require(
        is_scored.any(),
        "the database's validation split is empty; give a corpus to score with --data",
    )
    chunks_per_window = max(1, config.sequence_length // store.chunk_size)
    sequences = Sequences(table, chunks_per_window * store.chunk_size, config)
    conditions = CONDITIONS if config.retrieves else CONDITIONS[-1:]
    losses = {condition: _token_losses(model, sequences, condition) for condition in conditions}
    # For a model that does not retrieve, the conditions are all the same.
    losses = {condition: losses.get(condition, losses["off"]) for condition in CONDITIONS}
    return Scores(table, config.num_neighbors, chunks_per_window, tokens, is_scored, losses)


@torch.inference_mode()
def _token_losses(model: RetroModel, sequences: Sequences, condition: Condition) -> Array:
    batch_size = max(1, _TOKENS_PER_BATCH // sequences.length)
    numbers = np.arange(len(sequences))
    # A position's loss is that of the token after it, so the first token's comes first.
    losses = [np.zeros(1, dtype=np.float32)]
    for start in progress(f"Scoring ({condition})", numbers[::batch_size], unit="batch"):
        arrays = sequences.read(numbers[start : start + batch_size], condition)
        inputs = {name: torch.from_numpy(x).to(model.device) for name, x in arrays.items()}
        losses.append(model(**inputs, return_logits=False).token_losses.flatten().cpu().numpy())
    store = sequences.table.text
    return np.concatenate(losses)[: store.num_chunks * store.chunk_size].reshape(
        -1, store.chunk_size
    )

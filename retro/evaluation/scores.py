"""Scoring the same tokens with their neighbours, with random ones, and with none."""

import math
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch

from retro.data.arrays import ABSENT, Array
from retro.errors import require
from retro.evaluation.overlap import chunk_overlaps
from retro.model.retro import RetroModel
from retro.parallel.collectives import all_sum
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
                "perplexity": perplexity(loss),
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
            "documents": self.table.text.num_present,
            "tokens": count,
            "bytes": int(chunk_bytes.sum()),
        }


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # which stays finite


def require_text(table: NeighborTable) -> None:
    require(
        (table.text.lengths > 1).any(),
        "the database's validation split is empty; give a corpus to score with --data",
    )


def score(model: RetroModel, table: NeighborTable) -> Scores:
    """Score `table`'s text in consecutive windows of the length that `model` was trained on.

    The model's data-parallel ranks share the windows, and all get the whole result.
    """
    require_text(table)
    store, config = table.text, model.config
    tokens = store.read(store.places(np.arange(store.num_chunks)), store.chunk_size)
    is_scored = tokens != ABSENT
    is_scored[store.first_chunk[store.present], 0] = False
    chunks_per_window = max(1, config.sequence_length // store.chunk_size)
    sequences = Sequences(table, chunks_per_window * store.chunk_size, config)
    conditions = CONDITIONS if config.retrieves else CONDITIONS[-1:]
    losses = dict(zip(conditions, _token_losses(model, sequences, conditions), strict=True))
    # For a model that does not retrieve, the conditions are all the same.
    losses = {condition: losses.get(condition, losses["off"]) for condition in CONDITIONS}
    return Scores(table, config.num_neighbors, chunks_per_window, tokens, is_scored, losses)


@torch.inference_mode()
def _token_losses(
    model: RetroModel, sequences: Sequences, conditions: tuple[Condition, ...]
) -> Array:
    """[conditions, chunks, m]"""
    batch_size = max(1, _TOKENS_PER_BATCH // sequences.length)
    numbers, groups = np.arange(len(sequences)), model.groups
    own_starts = numbers[::batch_size][groups.data.rank :: groups.data.size]
    losses = torch.zeros(len(conditions), len(sequences), sequences.length, device=model.device)
    is_quiet = groups.data.rank or groups.tensor.rank
    for start in own_starts if is_quiet else progress("Scoring", own_starts, unit="batch"):
        batch = slice(start, start + batch_size)
        losses[:, batch] = losses_under(
            model, [sequences.read(numbers[batch], x) for x in conditions]
        )
    # A position's loss is that of the token after it, so the first token's comes first.
    by_token = np.pad(all_sum(losses, groups.data).flatten(1).cpu().numpy(), ((0, 0), (1, 0)))
    store = sequences.table.text
    by_token = by_token[:, : store.num_chunks * store.chunk_size]
    return by_token.reshape(len(conditions), -1, store.chunk_size)


def losses_under(model: RetroModel, batches: list[dict[str, Array]]) -> torch.Tensor:
    """The token losses [batches, b, n] of `batches` that differ only in their neighbours."""
    inputs = [
        {name: torch.from_numpy(x).to(model.device) for name, x in b.items()} for b in batches
    ]
    alternatives = [batch.pop("neighbor_ids", None) for batch in inputs]
    return torch.stack(list(model.token_losses_under(alternatives, **inputs[0])))

"""Scoring the same tokens with their neighbours, with random ones, and with none."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, get_args

import numpy as np
import torch

from retro.data.arrays import ABSENT, Array
from retro.data.store import TokenStore
from retro.errors import require
from retro.evaluation.windows import sliding_windows
from retro.model.retro import RetroModel
from retro.parallel.collectives import all_sum
from retro.progress import progress
from retro.retrieval.neighbors import NeighborTable
from retro.retrieval.sequences import Condition, Sequences

CONDITIONS: tuple[Condition, ...] = get_args(Condition)
_TOKENS_PER_BATCH = 2048


class Reading(NamedTuple):
    """What a model is given beside the text."""

    table: NeighborTable
    condition: Condition
    num_neighbors: int


@dataclass(frozen=True)
class Scores:
    """Results for each token of a table's text, all laid out as [chunks, m].

    A document's first token has no context and is not scored, and neither are its bytes counted.
    """

    table: NeighborTable
    num_neighbors: int
    sequence_length: int
    stride: int
    losses: dict[str, Array]  # in nats, under each condition and any further reading
    lacks_context: Array  # [chunks]: those scored at the very start of a window

    @cached_property
    def tokens(self) -> Array:
        store = self.table.text
        return store.read(self._places, store.chunk_size)

    @cached_property
    def is_scored(self) -> Array:
        is_scored: Array = self.tokens != ABSENT
        is_scored[self._places[:, 1] == 0, 0] = False
        return is_scored

    @property
    def documents(self) -> Array:
        """Each chunk's."""
        return self._places[:, 0]

    @cached_property
    def _places(self) -> Array:
        return self.table.text.places(np.arange(self.table.text.num_chunks))


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # which stays finite


def require_text(table: NeighborTable) -> None:
    require(
        (table.text.lengths > 1).any(),
        "the database's validation split is empty; give a corpus to score with --data",
    )


def score(
    model: RetroModel,
    table: NeighborTable,
    stride: int | None = None,
    further: Mapping[str, Reading] | None = None,
    conditions: Sequence[Condition] = CONDITIONS,
) -> Scores:
    """Score each of `table`'s documents in windows of the length that `model` was trained on.

    They advance by `stride` tokens, or by half their length. The model's data-parallel ranks share
    them, and all get the whole result.
    """
    require_text(table)
    store, config, size = table.text, model.config, table.text.chunk_size
    length = max(1, config.sequence_length // size)
    step = min(length, stride // size) if stride else max(1, length // 2)
    windows = _windows_of(store, length, step)
    readings: dict[str, Reading] = {x: Reading(table, x, config.num_neighbors) for x in conditions}
    readings |= further or {}
    # For a model that does not retrieve, they are all the same.
    different = list(readings.values())[: None if config.retrieves else 1]
    found = _token_losses(model, windows, different)
    losses = {name: found[number % len(found)] for number, name in enumerate(readings)}
    lacks_context = np.zeros(store.num_chunks, bool)
    lacks_context[windows[windows[:, 0] == windows[:, 1], 0]] = True
    return Scores(table, config.num_neighbors, length * size, step * size, losses, lacks_context)


def _windows_of(store: TokenStore, length: int, stride: int) -> Array:
    """[windows, 3] in chunks, longest first, so that a batch has little padding."""
    inputs = -(-(store.lengths - 1).clip(min=0) // store.chunk_size)  # no last token is one
    each = (
        [first + edge for edge in window]
        for first, count in zip(store.first_chunk.tolist(), inputs.tolist(), strict=False)
        for window in sliding_windows(0, count, length, stride)
    )
    windows: Array = np.fromiter(each, np.dtype((np.int64, 3)))
    return windows[np.argsort(windows[:, 0] - windows[:, 2], kind="stable")]


def _batches(windows: Array, chunk_size: int) -> Iterator[Array]:
    while len(windows):
        count = max(1, _TOKENS_PER_BATCH // chunk_size // (windows[0, 2] - windows[0, 0]))
        yield windows[:count]
        windows = windows[count:]


@torch.inference_mode()
def _token_losses(model: RetroModel, windows: Array, readings: list[Reading]) -> Array:
    """[readings, chunks, m]"""
    store, groups, size = readings[0].table.text, model.groups, readings[0].table.text.chunk_size
    readers = [
        (Sequences(table, size, dataclasses.replace(model.config, num_neighbors=count)), condition)
        for table, condition, count in readings
    ]
    own = list(_batches(windows, size))[groups.data.rank :: groups.data.size]
    losses = torch.zeros(len(readings), store.num_chunks, size, device=model.device)
    is_quiet = groups.data.rank or groups.tensor.rank
    for batch in own if is_quiet else progress("Scoring", own, unit="batch"):
        start, scored, end = batch.T[..., None]
        chunks = start + np.arange((end - start).max())
        chunks[chunks >= end] = ABSENT
        found = losses_under(model, [reader.read_chunks(chunks, x) for reader, x in readers])
        counts = chunks >= scored
        losses[:, chunks[counts]] = found.float().unflatten(2, (-1, size))[:, counts]
    # A position's loss is that of the token after it.
    by_position = all_sum(losses, groups.data).cpu().numpy()
    return np.roll(by_position.reshape(len(readings), -1), 1, axis=1).reshape(by_position.shape)


def losses_under(model: RetroModel, batches: list[dict[str, Array]]) -> torch.Tensor:
    """The token losses [batches, b, n] of `batches` that differ only in their neighbours."""
    inputs = [{name: torch.from_numpy(x) for name, x in batch.items()} for batch in batches]
    alternatives = [batch.pop("neighbor_ids", None) for batch in inputs]
    return torch.stack(list(model.token_losses_under(alternatives, **inputs[0])))

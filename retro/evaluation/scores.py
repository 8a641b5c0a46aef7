"""Scoring the same tokens with their neighbours, with random ones, and with none."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, get_args

import numpy as np
import torch

from retro.config import IGNORED, RetroConfig
from retro.datasets.packed import Condition, PackedDataset
from retro.errors import require
from retro.model.retro import RetroModel
from retro.parallel.collectives import raw_all_reduce
from retro.progress import progress
from retro.retrieval.tables import RetrievalTable
from retro.store.arrays import ABSENT, Array

CONDITIONS: tuple[Condition, ...] = get_args(Condition)
_TOKENS_PER_BATCH = 2048
_LARGEST_LOSS = 700  # whose perplexity is still a finite number


class Window(NamedTuple):
    """A span that the model reads. What comes before `scored` is only context."""

    start: int
    scored: int
    end: int


def sliding_windows(
    first: int, stop: int, length: int, stride: int, unit: int = 1
) -> Iterator[Window]:
    """Yield windows of at most `length` that score the positions from `first` to `stop`.

    Each starts at a multiple of `unit`, which divides `length` and `stride`, and as early as it
    can. Only one that starts at 0 scores more than `stride` positions.
    """
    while first < stop:
        end = min(stop, max(length, (first + stride) // unit * unit))
        yield Window(max(0, -((length - end) // unit) * unit), first, end)
        first = end


class Variant(NamedTuple):
    """A choice of the neighbours with which a text is scored."""

    table: RetrievalTable
    condition: Condition
    num_neighbors: int


@dataclass(frozen=True)
class Scores:
    """Results for each token of a table's text, all laid out as [chunks, m].

    A document's first token is scored only by a model that puts a `bos_id` before it. Otherwise it
    has no context, and its bytes are not counted either.
    """

    table: RetrievalTable
    config: RetroConfig
    precision: str
    sequence_length: int
    stride: int
    losses: dict[str, Array]  # in nats, under each condition and any further reading
    lacks_context: Array  # [chunks]: those scored at the very start of a window or document
    context_starts: Array  # [chunks]: the offset at which the window that scored it begins
    has_first_tokens: bool

    @cached_property
    def tokens(self) -> Array:
        """The text [chunks, m], with `ABSENT` after a document's end."""
        store = self.table.text
        return store.read(self._places, store.chunk_size)

    @cached_property
    def is_scored(self) -> Array:
        """Whether each of `tokens` has a loss."""
        is_scored: Array = self.tokens != ABSENT
        is_scored[self._places[:, 1] == 0, 0] = self.has_first_tokens
        return is_scored

    def without_first_tokens(self) -> "Scores":
        """Return the scores of the tokens that any model predicts."""
        fewer = dataclasses.replace(self, has_first_tokens=False)
        losses = {name: x * fewer.is_scored for name, x in self.losses.items()}
        return dataclasses.replace(fewer, losses=losses)

    @property
    def documents(self) -> Array:
        """The number of each chunk's document."""
        return self._places[:, 0]

    @cached_property
    def _places(self) -> Array:
        return self.table.text.places(np.arange(self.table.text.num_chunks))


def require_finite(loss: float, model: RetroModel, name: str) -> None:
    """Refuse a mean `loss` that has no finite perplexity."""
    remedy = "check its weights, as its training may have diverged"
    if model.precision in ("fp16", "bf16"):
        remedy = f"try a precision of 32, or {remedy}"
    require(
        abs(loss) <= _LARGEST_LOSS,
        f"the scores of {name} are not finite in {model.precision}; {remedy}",
    )


def require_text(table: RetrievalTable) -> None:
    """Refuse a table that has no token to score."""
    require(
        (table.text.lengths > 1).any(),
        "the database's validation split is empty; give a corpus to score with `data`",
    )


def score(
    model: RetroModel,
    table: RetrievalTable,
    stride: int | None = None,
    further: Mapping[str, Variant] | None = None,
    conditions: Sequence[Condition] = CONDITIONS,
    name: str = "the model",
) -> Scores:
    """Score each of `table`'s documents in windows of the length that `model` was trained on.

    They advance by `stride` tokens, or by half their length. The model's data-parallel ranks share
    them, and all get the whole result. An error calls the model by its `name`.
    """
    require_text(table)
    config, size = model.config, table.text.chunk_size
    length = max(1, config.sequence_length // size)
    step = min(length, stride // size) if stride else max(1, length // 2)
    text = PackedDataset(table, length * size, config)
    windows = _windows_of(text, step)
    variants: dict[str, Variant] = {x: Variant(table, x, config.num_neighbors) for x in conditions}
    variants |= further or {}
    different = list(variants.values())
    if not config.retrieves:  # so they all give the same losses
        different = different[:1]

    offsets = text.places(np.arange(text.first_packed_chunk[-1]))[:, 1]
    found = _token_losses(model, text, windows, different)[:, offsets >= 0]
    lacks_context = offsets == 0
    lacks_context[windows[windows[:, 0] == windows[:, 1], 0]] = True
    context_starts = np.zeros_like(offsets)
    for start, scored, end in windows.tolist():
        context_starts[scored:end] = max(0, offsets[start])
    scores = Scores(
        table,
        config,
        model.precision,
        sequence_length=length * size,
        stride=step * size,
        losses={key: found[number % len(found)] for number, key in enumerate(variants)},
        lacks_context=lacks_context[offsets >= 0],
        context_starts=context_starts[offsets >= 0],
        has_first_tokens=bool(text.num_leads),
    )
    worst = found.sum(axis=(1, 2), dtype=np.float64).max()
    require_finite(worst / scores.is_scored.sum(), model, name)
    return scores


def _windows_of(text: PackedDataset, stride: int) -> Array:
    """Return the windows [w, 3] in slots, longest first, so that a batch has little padding."""
    store, limit = text.table.text, text.config.max_length
    size = store.chunk_size
    # A document whose tokens fit is read in one pass, though its lead's padding makes that longer.
    has_room = text.num_leads and (limit is None or text.length + size <= limit)

    def windows_in(first: int, tokens: int) -> Iterator[list[int]]:
        slots = text.num_leads + -(-(tokens - 1) // size)  # the last token is no input
        length = slots if has_room and tokens <= text.length else text.length // size
        for window in sliding_windows(0, slots, length, min(stride, length)):
            yield [first + edge for edge in window]

    documents = zip(text.first_packed_chunk.tolist(), store.lengths.tolist(), strict=False)
    each = (x for first, tokens in documents if tokens for x in windows_in(first, tokens))
    windows: Array = np.fromiter(each, np.dtype((np.int64, 3)))
    return windows[np.argsort(windows[:, 0] - windows[:, 2], kind="stable")]


def _batches(windows: Array, chunk_size: int) -> Iterator[Array]:
    """Yield runs of `windows`, which are longest first, that hold a bounded number of tokens."""
    while len(windows):
        count = max(1, _TOKENS_PER_BATCH // chunk_size // (windows[0, 2] - windows[0, 0]))
        yield windows[:count]
        windows = windows[count:]


@torch.inference_mode()
def _token_losses(
    model: RetroModel, text: PackedDataset, windows: Array, variants: list[Variant]
) -> Array:
    """Return each token's loss, as [readings, slots, m]."""
    groups, size = model.groups, text.table.text.chunk_size
    readers = []
    for table, condition, count in variants:
        config = dataclasses.replace(model.config, num_neighbors=count)
        readers.append((PackedDataset(table, size, config), condition))
    local_batches = list(_batches(windows, size))[groups.data.rank :: groups.data.size]
    losses = torch.zeros(len(variants), int(text.first_packed_chunk[-1]), size, device=model.device)
    is_quiet = groups.data.rank or groups.tensor.rank
    shown = local_batches if is_quiet else progress("Scoring", local_batches, unit="batch")
    for batch in shown:
        start, scored, end = batch.T[..., None]
        slots = start + np.arange((end - start).max())
        slots[slots >= end] = ABSENT
        places, counts = text.places(slots), slots >= scored
        inputs = [reader.read_places(places, x) for reader, x in readers]
        is_context = ~counts.repeat(size, axis=1)
        for each in inputs:
            each["targets"][is_context] = IGNORED
        found = losses_under(model, inputs)
        losses[:, slots[counts]] = found.float().unflatten(2, (-1, size))[:, counts]
    # A position's loss is that of the token after it.
    by_position = raw_all_reduce(losses, groups.data).cpu().numpy()
    return np.roll(by_position.reshape(len(variants), -1), 1, axis=1).reshape(by_position.shape)


def losses_under(model: RetroModel, batches: list[dict[str, Array]]) -> torch.Tensor:
    """Return the token losses [batches, b, n] of `batches` that differ only in what they read."""
    inputs = [{name: torch.from_numpy(x) for name, x in batch.items()} for batch in batches]
    alternatives = [(x.pop("neighbor_ids", None), x.pop("suffix_matches", None)) for x in inputs]
    return torch.stack(list(model.token_losses_under(alternatives, **inputs[0])))

"""How many passes a run makes over each corpus of a blend."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from retro.config import DataConfig, RetroConfig, RunConfig
from retro.config.blend import names_of, quotas_of, shares_of
from retro.corpus.corpus import Corpus
from retro.corpus.read_log import ReadLog
from retro.datasets.blend.corpora import Blend
from retro.datasets.blend.order import counts_before
from retro.datasets.packed import count_sequences
from retro.retrieval.database import Database
from retro.retrieval.tables import NeighborTables
from retro.storage import scratch_folder

_MOST_BYTES_TO_COUNT = 1 << 24  # of all the corpora that a plan tokenizes, on disk


@dataclass(frozen=True)
class CorpusPasses:
    """What a run takes from one corpus. A figure that is not known is None."""

    name: str
    share: float
    sequences: int | None  # that it has to train on
    drawn: int | None  # sequences, in the whole run
    passes: float | None
    steps_per_pass: float | None

    def __str__(self) -> str:
        start = f"{self.name}: {100 * self.share:.4g}% of the blend"
        if self.passes is not None:
            return f"{start}, {_rounded(self.passes)} passes over its {self.sequences:,} sequences"
        if self.steps_per_pass is not None:
            steps = _rounded(self.steps_per_pass)
            return f"{start}, one pass over its {self.sequences:,} sequences every {steps} steps"
        if self.drawn is not None:
            start += f", {self.drawn:,} sequences"
        return f"{start}; training counts the passes once it has tokenized the text"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def count_passes(
    config: DataConfig, lengths: Sequence[int | None], steps: int | None
) -> list[CorpusPasses]:
    """Return what `steps` steps take from the corpora, which have `lengths` sequences."""
    assert config.blend
    batch_size, counts = config.global_batch_size, None
    if steps is not None:
        counts = counts_before(quotas_of(config.blend), steps * batch_size)
    found = []
    corpora = zip(names_of(config.blend), shares_of(config.blend), lengths, strict=True)
    for number, (name, share, length) in enumerate(corpora):
        drawn = counts[number] if counts else None
        passes = drawn / length if length and drawn is not None else None
        steps_per_pass = length / (share * batch_size) if length else None
        found.append(CorpusPasses(name, share, length, drawn, passes, steps_per_pass))
    return found


def planned_steps(
    config: DataConfig, lengths: Sequence[int | None], limits: Mapping[str, Any]
) -> int | None:
    """Return the steps that Lightning's `max_steps` and `max_epochs` in `limits` allow, if known.

    An epoch of a blend has as many sequences as its corpora have together.
    """
    given = limits.get("max_steps"), limits.get("max_epochs")
    steps, epochs = (x if isinstance(x, int) and x > 0 else 0 for x in given)
    if not epochs:
        return steps or None
    if None in lengths:
        return None
    in_epochs = epochs * -(-sum(filter(None, lengths)) // config.global_batch_size)
    return min(steps or in_epochs, in_epochs)


def plan_passes(blend: Blend, config: RunConfig, database: Database | None) -> list[CorpusPasses]:
    """Return what a run would take from each corpus, as far as that is quick to find out."""
    lengths: list[int | None] = [None] * len(blend.entries)
    if database:
        lengths = _cheap_lengths(blend, database.tables, config.model)
    steps = None if config.minutes else planned_steps(config.data, lengths, config.trainer)
    return count_passes(config.data, lengths, steps)


def _cheap_lengths(blend: Blend, tables: NeighborTables, model: RetroConfig) -> list[int | None]:
    """Count each corpus's training sequences, or give None for one that is too large to read now.

    A corpus that shares documents with one of those may yet hold out a few others.
    """
    sizes = {number: _bytes_on_disk(corpus) for number, corpus in blend.corpora.items()}
    by_size = sorted(sizes, key=sizes.__getitem__)
    fits = np.cumsum([sizes[number] for number in by_size]) <= _MOST_BYTES_TO_COUNT
    small = {number: blend.corpora[number] for number in sorted(by_size[: fits.sum()])}
    lengths: list[int | None] = [None] * len(blend.entries)
    for number in set(range(len(lengths))) - blend.corpora.keys():
        lengths[number] = count_sequences(tables.snapshot.stores["train"], model)
    with scratch_folder() as folder, replace(blend, corpora=small).read(folder) as text:
        for number, documents in text.split(tables).items():
            store = tables.tokenize(text.spools[number][documents["train"]], folder / str(number))
            lengths[number] = count_sequences(store, model)
    return lengths


def _bytes_on_disk(corpus: Corpus) -> int:
    """Add up the files' sizes, and stop once past the limit. A pipe counts as past it."""
    size = 0
    for file in corpus.files(ReadLog()):
        size += _MOST_BYTES_TO_COUNT + 1 if file.is_pipe else os.path.getsize(file.path)
        if size > _MOST_BYTES_TO_COUNT:
            break
    return size

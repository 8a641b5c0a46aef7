"""Batches in an order that follows from the seed and the step alone.

So a run resumes where it stopped, and every layout sees the same global batches.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.config import DataConfig
from retro.config.blend import names_of, shares_of
from retro.datasets.blend.dataset import BlendedDataset, BlendedShuffle
from retro.datasets.examples import ExampleDataset
from retro.datasets.packed import Condition, PackedDataset
from retro.datasets.shuffle import Shuffle, permutation
from retro.errors import RetroError, require
from retro.parallel.groups import Group
from retro.store.arrays import Array
from retro.store.build_group import count_cores

Inputs = dict[str, Tensor]  # the arguments of `RetroModel.forward`
Sequences = PackedDataset | BlendedDataset | ExampleDataset

_MOST_WORKERS = 6
_ARGUMENTS = ("input_ids", "targets", "neighbor_ids", "suffix_matches", "document_ids")
_EXPECTED = (
    "a dict of tensors: input_ids, targets, and any neighbor_ids, suffix_matches and document_ids"
)


class MicroBatch(NamedTuple):
    """The inputs of one forward pass, and what its dropout and its loss's scale follow from."""

    inputs: Inputs
    number: int  # its first sequence's position in the stream, from the start of training
    step_targets: int  # how many targets count in the whole global batch


class BlendBatch(NamedTuple):
    """A validation batch from each corpus of a blend that has one left, by the corpus's name."""

    batches: dict[str, dict[Condition, list[Inputs]]]
    shares: dict[str, float]


@dataclass(frozen=True)
class _Batches:
    sequences: Sequences
    config: DataConfig
    group: Group

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.sequences) // self.config.global_batch_size)

    def _stream_positions(self, step: int) -> Array:
        """Return a step's positions in the stream of sequences, as [ranks, micro-batches, size]."""
        size, count = self.config.micro_batches(self.group.size)
        batch_size = self.config.global_batch_size
        return np.arange(step * batch_size, (step + 1) * batch_size).reshape(-1, count, size)

    def _read(
        self, indices: Array, condition: Condition, is_random: Array | bool = False
    ) -> Inputs:
        arrays = self.sequences.read(indices, condition, is_random)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


@dataclass(frozen=True)
class TrainingBatches(_Batches):
    """This rank's micro-batches, from the step `next_step()` to the end of its epoch."""

    seed: int
    next_step: Callable[[], int]
    device: torch.device

    def __len__(self) -> int:
        return self.steps_per_epoch * self.config.micro_batches(self.group.size)[1]

    def __iter__(self) -> Iterator[MicroBatch]:
        workers = self.config.num_workers
        if workers is None:  # a CPU has no core to spare
            workers = 0 if self.device.type == "cpu" else self._gpu_workers()
        if workers:
            return _prefetched(self._jobs(), workers)
        return (job() for job in self._jobs())

    def _gpu_workers(self) -> int:
        """Return as many threads as keep a GPU fed. Look-ups take most of a batch's time."""
        if not self.sequences.config.suffix_head:
            return 2
        return min(_MOST_WORKERS, max(2, count_cores() // max(1, torch.cuda.device_count()) - 1))

    def _jobs(self) -> Iterator[Callable[[], MicroBatch]]:
        """Yield a function that makes each micro-batch, so that a thread can call it."""
        first = self.next_step()
        for step in range(first, (first // self.steps_per_epoch + 1) * self.steps_per_epoch):
            positions = self._stream_positions(step)
            indices = self._shuffle.at(positions)
            step_targets = self.sequences.count_targets(indices.ravel())
            rank = self.group.rank
            for own_indices, own_positions in zip(indices[rank], positions[rank], strict=True):
                yield partial(self._make, own_indices, own_positions, step_targets)

    def _make(self, indices: Array, positions: Array, step_targets: int) -> MicroBatch:
        inputs = self._read(indices, "retrieval", self._dropped_chunks(positions))
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):  # or a worker would start CUDA on the first GPU
                inputs = {name: x.pin_memory() for name, x in inputs.items()}
        return MicroBatch(inputs, int(positions[0]), step_targets)

    def _dropped_chunks(self, positions: Array) -> Array | bool:
        """Choose the chunks [b, k] that get random neighbours, in the sequences at `positions`."""
        model = self.sequences.config
        if not (self.config.neighbor_dropout and model.retrieves):
            return False
        chunks = self.config.sequence_length // model.chunk_size
        generators = (np.random.default_rng([self.seed, x, 1]) for x in positions.tolist())
        return np.stack([x.random(chunks) for x in generators]) < self.config.neighbor_dropout

    @cached_property
    def _shuffle(self) -> Shuffle | BlendedShuffle:
        if isinstance(self.sequences, BlendedDataset):
            return BlendedShuffle(self.sequences, self.seed)
        return Shuffle(len(self.sequences), self.seed)


def _prefetched(jobs: Iterator[Callable[[], MicroBatch]], workers: int) -> Iterator[MicroBatch]:
    """Yield the results of `jobs` in their order, while `workers` make the next ones.

    They are threads, as NumPy does the work. Processes would not share the open database, and the
    SIGTERM that asks a job to save and stop would kill them in the middle of a step.
    """
    pool, started = ThreadPoolExecutor(workers, "batches"), deque[Future[MicroBatch]]()
    try:
        for job in jobs:
            started.append(pool.submit(job))
            if len(started) > 2 * workers:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class ValidationBatches(_Batches):
    """This rank's share of each global batch, as micro-batches under each condition.

    The order is shuffled once and for all, so that the first few batches are a fair sample.
    """

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[dict[Condition, list[Inputs]]]:
        size = len(self.sequences)
        order = np.append(permutation(size, 0, 0), size)  # the last stands for padding
        conditions: list[Condition] = ["retrieval"]
        if self.sequences.config.retrieves:
            conditions.append("random")
        for step in range(len(self)):
            local = order.take(self._stream_positions(step)[self.group.rank], mode="clip")
            yield {
                condition: [self._read(indices, condition) for indices in local]
                for condition in conditions
            }


class BlendValidationBatches:
    """The `ValidationBatches` of a blend's corpora side by side, so a limit holds for each."""

    def __init__(self, corpora: Sequence[PackedDataset], config: DataConfig, group: Group) -> None:
        assert config.blend
        names = names_of(config.blend)
        self._shares = dict(zip(names, shares_of(config.blend), strict=True))
        self._loaders = {
            name: ValidationBatches(corpus, config, group)
            for name, corpus in zip(names, corpora, strict=True)
        }

    def __len__(self) -> int:
        return max(map(len, self._loaders.values()))

    def __iter__(self) -> Iterator[BlendBatch]:
        iterators = {name: iter(loader) for name, loader in self._loaders.items()}
        for step in range(len(self)):
            names = [name for name, loader in self._loaders.items() if step < len(loader)]
            yield BlendBatch({name: next(iterators[name]) for name in names}, self._shares)


def plain_inputs(batch: object) -> Inputs:
    """Check a batch whose loss is wanted, and return its tensors."""
    if not isinstance(batch, Mapping):
        raise RetroError(f"a batch is a {type(batch).__name__}; give {_EXPECTED}")
    # A step needs no logits, whatever `forward` would be asked for.
    inputs = {name: x for name, x in batch.items() if x is not None and name != "return_logits"}
    for name, value in inputs.items():
        require(name in _ARGUMENTS, f"a batch has the key {name!r}; give {_EXPECTED}")
        kind = type(value).__name__
        require(isinstance(value, Tensor), f"a batch's {name} is a {kind}; give {_EXPECTED}")
    for name in ("input_ids", "targets"):
        require(name in inputs, f"a batch has no {name}; give {_EXPECTED}")
    shapes = [list(inputs[name].shape) for name in ("input_ids", "targets")]
    require(shapes[0] == shapes[1], f"targets has shape {shapes[1]}; give input_ids' {shapes[0]}")
    return inputs

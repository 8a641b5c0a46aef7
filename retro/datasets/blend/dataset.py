"""Model inputs from several corpora, and the stream in which training reads them."""

from collections.abc import Iterator, Sequence

import numpy as np

from retro.datasets.blend.order import corpora_at
from retro.datasets.packed import Condition, PackedDataset
from retro.datasets.shuffle import Shuffle
from retro.store.arrays import Array


class BlendedDataset:
    """The sequences of all `corpora`, numbered one corpus after another."""

    def __init__(self, corpora: Sequence[PackedDataset], quotas: tuple[int, ...]) -> None:
        self.corpora, self.quotas, self.config = corpora, quotas, corpora[0].config
        self.starts = np.cumsum([0, *map(len, corpora)])  # of each corpus, and then the total

    def __len__(self) -> int:
        return int(self.starts[-1])

    def count_targets(self, numbers: Array) -> int:
        """Count the targets in the sequences `numbers`, without reading them."""
        return sum(corpus.count_targets(own) for corpus, _, own in self._by_corpus(numbers))

    def read(
        self, numbers: Array, condition: Condition = "retrieval", is_random: Array | bool = False
    ) -> dict[str, Array]:
        """Return what `PackedDataset.read` does, with each row from its own corpus."""
        batch: dict[str, Array] = {}
        for corpus, rows, own in self._by_corpus(numbers):
            marked = is_random if isinstance(is_random, bool) else is_random[rows]
            for name, array in corpus.read(own, condition, marked).items():
                if name not in batch:
                    batch[name] = np.empty((len(numbers), *array.shape[1:]), array.dtype)
                batch[name][rows] = array
        return batch

    def _by_corpus(self, numbers: Array) -> Iterator[tuple[PackedDataset, Array, Array]]:
        """Yield each corpus that has any of `numbers`, which those are, and its own for them."""
        owners = np.searchsorted(self.starts, numbers, side="right") - 1
        for owner in np.unique(owners).tolist():
            rows = owners == owner
            yield self.corpora[owner], rows, numbers[rows] - self.starts[owner]


class BlendedShuffle:
    """An endless stream of a blend's sequences, in which each corpus makes its own passes."""

    def __init__(self, blend: BlendedDataset, seed: int) -> None:
        self._blend = blend
        self._shuffles = [Shuffle(len(x), seed, number) for number, x in enumerate(blend.corpora)]

    def at(self, positions: Array) -> Array:
        """Return the numbers of the sequences at `positions` in the stream."""
        owners, turns = corpora_at(self._blend.quotas, positions)
        numbers = self._blend.starts[owners]
        for owner in np.unique(owners).tolist():
            numbers[owners == owner] += self._shuffles[owner].at(turns[owners == owner])
        return numbers

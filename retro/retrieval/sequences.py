"""Model inputs cut from a neighbour table."""

from dataclasses import dataclass

import numpy as np

from retro.config import IGNORED
from retro.data.store import ABSENT, Array
from retro.retrieval.neighbors import NeighborTable



@dataclass(frozen=True)
class Sequences:
    """A table's chunks in order, `length` tokens at a time.

    Documents are packed, each padded to the end of its last chunk. Every token of a document but
    its first is a target exactly once.
    """

    table: NeighborTable
    length: int
    pad_id: int

    def __len__(self) -> int:
        return -(-self.table.text.num_chunks // self._chunks_each)

    @property
    def _chunks_each(self) -> int:
        return self.length // self.table.text.chunk_size

    def _chunks(self, numbers: Array) -> Array:
        return numbers[:, None] * self._chunks_each + np.arange(self._chunks_each)

    def _padded(self, tokens: Array) -> Array:
        return np.where(tokens == ABSENT, self.pad_id, tokens)

    def text(self, numbers: Array) -> tuple[Array, Array]:
        """The inputs and the targets of the sequences `numbers` [b], both [b, length]."""
        store = self.table.text
        tokens = store.read(store.places(self._chunks(numbers)), store.chunk_size + 1)
        inputs, targets = (x.reshape(-1, self.length) for x in (tokens[..., :-1], tokens[..., 1:]))
        return self._padded(inputs), np.where(targets == ABSENT, IGNORED, targets)

    def neighbors(self, numbers: Array, count: int, random: bool = False) -> Array:
        """Their chunks' neighbours, or unrelated passages: [b, length / m, count, 2m]."""
        read = self.table.random_neighbors if random else self.table.neighbors
        return self._padded(read(self._chunks(numbers), count))

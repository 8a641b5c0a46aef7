"""Model inputs cut from a neighbour table."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from retro.config import IGNORED, RetroConfig
from retro.data.arrays import ABSENT, Array
from retro.errors import require
from retro.retrieval.neighbors import NeighborTable

Condition = Literal["retrieval", "random", "off"]


@dataclass(frozen=True)
class Sequences:
    """A table's chunks in order, `length` tokens at a time, as a model with `config` reads them.

    Documents are packed, each padded to the end of its last chunk. Every token of a document but
    its first is a target exactly once. A number past the last sequence gives one of padding.
    """

    table: NeighborTable
    length: int
    config: RetroConfig

    def __post_init__(self) -> None:
        reads = self.config.retrieves and self.table.text.num_chunks
        require(
            not reads or self.config.num_neighbors <= self.table.width,
            f"model.num_neighbors is {self.config.num_neighbors}; it must be at most the "
            f"{self.table.width} that the database stores for each chunk",
        )

    def __len__(self) -> int:
        return -(-self.table.text.num_chunks // self._chunks_each)

    @property
    def _chunks_each(self) -> int:
        return self.length // self.table.text.chunk_size

    def _chunks(self, numbers: Array) -> Array:
        return numbers[:, None] * self._chunks_each + np.arange(self._chunks_each)

    def count_targets(self, numbers: Array) -> int:
        store = self.table.text
        documents, offsets = store.places(self._chunks(numbers)).reshape(-1, 2).T
        targets = (store.lengths[documents] - offsets - 1).clip(max=store.chunk_size)
        return int(targets[documents != ABSENT].sum())

    def read(self, numbers: Array, condition: Condition = "retrieval") -> dict[str, Array]:
        """The arguments of `RetroModel.forward` for the sequences `numbers` [b]."""
        return self.read_chunks(self._chunks(numbers), condition)

    def read_chunks(self, chunks: Array, condition: Condition) -> dict[str, Array]:
        """The same for sequences of any `chunks` [b, k], where `ABSENT` is one of padding."""
        store = self.table.text
        places = store.places(chunks)
        tokens = store.read(places, store.chunk_size + 1)
        inputs, targets = (x.reshape(len(chunks), -1) for x in (tokens[..., :-1], tokens[..., 1:]))
        batch = {
            "input_ids": self._padded(inputs),
            "targets": np.where(targets == ABSENT, IGNORED, targets),
            "document_ids": places[..., 0].repeat(store.chunk_size, axis=1),
        }
        if self.config.retrieves and condition != "off":
            read = self.table.random_neighbors if condition == "random" else self.table.neighbors
            batch["neighbor_ids"] = self._padded(read(chunks, self.config.num_neighbors))
        return batch

    def _padded(self, tokens: Array) -> Array:
        return np.where(tokens == ABSENT, self.config.pad_id, tokens)

"""Model inputs made from examples, of which only some tokens are targets."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from retro.config import IGNORED, RetroConfig
from retro.datasets.packed import Condition, chunks_read_by
from retro.retrieval.database import Database
from retro.retrieval.passages.passage import Passage
from retro.retrieval.prompts import neighbor_ids, suffixes_for
from retro.retrieval.suffixes.index import SuffixIndex
from retro.store.arrays import Array
from retro.tokenizer import Tokenizer


class Example(NamedTuple):
    """One sequence, and any whole passages that it reads in place of a database."""

    tokens: Array
    is_target: Array  # for each token, whether the model learns to write it
    contexts: list[Passage] | None


class ExampleDataset(ABC):
    """Sequences of one example each."""

    config: RetroConfig
    tokenizer: Tokenizer
    database: Database | None
    takes_db_tokenizer = True  # or else the model's own encodes the database's text
    length: int | None = None  # of every batch; by default that of its longest example

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def example(self, number: int) -> Example: ...

    @abstractmethod
    def neighbors(self, number: int, condition: Condition) -> list[list[Passage]]:
        """Return the neighbours of each complete chunk of an example's input."""

    @abstractmethod
    def suffix_index(self, number: int, condition: Condition) -> SuffixIndex:
        """Return where an example's suffixes are looked up."""

    @abstractmethod
    def require_fit(self, length: int, limit_name: str, remedy: str) -> None:
        """Refuse any example that has more than `length` input tokens."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of the data, which a run must keep."""

    def use_database(self, database: Database) -> None:
        """Go on with another state of the database."""
        self.database = database

    def count_targets(self, numbers: Array) -> int:
        """Count the targets in the examples `numbers`."""
        return sum(int(self.example(number).is_target.sum()) for number in numbers.tolist())

    def read(
        self, numbers: Array, condition: Condition = "retrieval", is_random: Array | bool = False
    ) -> dict[str, Array]:
        """Return the arguments of `RetroModel.forward` for the examples `numbers` [b].

        The chunks that `is_random` [b, any] marks are read as under the condition "random".
        """
        config, examples = self.config, [self.example(number) for number in numbers.tolist()]
        longest = max(1, *(len(example.tokens) - 1 for example in examples))
        if config.reads_neighbors:
            longest = max(longest, config.chunk_size)
        inputs = np.full((len(examples), self.length or longest), config.pad_id, dtype=np.int64)
        targets = np.full_like(inputs, IGNORED)
        for row, (tokens, is_target, _) in enumerate(examples):
            inputs[row, : len(tokens) - 1] = tokens[:-1]
            targets[row, : len(tokens) - 1] = np.where(is_target, tokens, IGNORED)[1:]
        batch = {"input_ids": inputs, "targets": targets, "document_ids": np.zeros_like(inputs)}
        if condition == "off":
            return batch
        retrieved = self._retrieved(numbers, inputs, condition)
        if np.any(is_random):
            chunks = {
                "neighbor_ids": np.arange(inputs.shape[1] // config.chunk_size),
                "suffix_matches": chunks_read_by(inputs.shape[1], config.chunk_size),
            }
            for name, unrelated in self._retrieved(numbers, inputs, "random").items():
                is_marked = np.asarray(is_random)[:, chunks[name]]
                retrieved[name][is_marked] = unrelated[is_marked]
        return batch | retrieved

    def _retrieved(self, numbers: Array, inputs: Array, condition: Condition) -> dict[str, Array]:
        config, retrieved = self.config, {}
        if config.reads_neighbors:
            chunks = inputs.shape[1] // config.chunk_size
            rows = (self.neighbors(number, condition) for number in numbers.tolist())
            padded = [row + [[]] * (chunks - len(row)) for row in rows]
            retrieved["neighbor_ids"] = np.stack([neighbor_ids(config, row) for row in padded])
        if config.suffix_head:
            indexes = (self.suffix_index(number, condition) for number in numbers.tolist())
            found = map(SuffixIndex.look_up, indexes, suffixes_for(config, inputs))
            retrieved["suffix_matches"] = np.stack([x.matches for x in found])
        return retrieved

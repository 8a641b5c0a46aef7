"""Model inputs cut from a neighbour table."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from retro.config import IGNORED, RetroConfig
from retro.errors import require
from retro.retrieval.neighbors import neighbors_read_by
from retro.retrieval.prompts import suffixes_for
from retro.retrieval.suffixes.index import MATCH_SHAPE, SuffixIndex
from retro.retrieval.tables import RetrievalTable
from retro.store.arrays import ABSENT, Array
from retro.store.token_store import TokenStore

Condition = Literal["retrieval", "random", "off"]


def chunks_read_by(length: int, chunk_size: int) -> Array:
    """Return the chunk whose neighbours each position reads. Those before any get the first."""
    return ((np.arange(length) + 1) // chunk_size - 1).clip(0)


def count_sequences(text: TokenStore, config: RetroConfig) -> int:
    """Count the sequences that `text` is packed into for a model, without needing neighbours."""
    chunks = int(_first_packed_chunks(text, config)[-1])
    return -(-chunks // (config.sequence_length // text.chunk_size))


def _first_packed_chunks(text: TokenStore, config: RetroConfig) -> Array:
    if config.bos_id is None:
        return text.first_chunk
    return text.first_chunk + np.concatenate([[0], np.cumsum(text.lengths > 0)])


@dataclass(frozen=True)
class PackedDataset:
    """A table's chunks in order, `length` tokens at a time, as a model with `config` reads them.

    Documents are packed, each padded to the end of its last chunk. Every token of a document but
    its first is a target exactly once. A number past the last sequence gives one of padding.

    For a model with a `bos_id`, a *lead* chunk stands before each document: padding and then that
    token, as in an aligned prompt. So the text's chunks still meet their stored neighbours, and
    the first token is a target too. A sequence that starts inside a document has `bos_id` in
    place of its first token. Chunks are numbered here as they are packed, leads included.
    """

    table: RetrievalTable
    length: int
    config: RetroConfig

    def __post_init__(self) -> None:
        require(
            neighbors_read_by(self.config) <= self.table.width,
            f"model.num_neighbors is {self.config.num_neighbors}, and each chunk has only "
            f"{self.table.width}; use `retro.prepare(num_neighbors={self.config.num_neighbors})`",
        )
        if self.config.suffix_head:
            self.table.suffixes.open()

    @property
    def num_leads(self) -> int:
        """The number of lead chunks before each document: 0 or 1."""
        return int(self.config.bos_id is not None)

    @cached_property
    def first_packed_chunk(self) -> Array:
        """Each document's first chunk, and then the number of all chunks."""
        return _first_packed_chunks(self.table.text, self.config)

    def __len__(self) -> int:
        return -(-int(self.first_packed_chunk[-1]) // self._chunks_each)

    @property
    def _chunks_each(self) -> int:
        return self.length // self.table.text.chunk_size

    def _chunks(self, numbers: Array) -> Array:
        return numbers[:, None] * self._chunks_each + np.arange(self._chunks_each)

    def places(self, chunks: Array) -> Array:
        """Return where `chunks` [...] start, as [..., 2]. A lead starts a chunk before its text."""
        documents = np.searchsorted(self.first_packed_chunk, chunks, side="right") - 1
        offsets = (
            chunks - self.first_packed_chunk[documents] - self.num_leads
        ) * self.table.text.chunk_size
        exists = (chunks >= 0) & (chunks < self.first_packed_chunk[-1])
        return np.where(exists[..., None], np.stack([documents, offsets], axis=-1), ABSENT)

    def count_targets(self, numbers: Array) -> int:
        """Count the targets in the sequences `numbers`, without reading them."""
        store, places = self.table.text, self.places(self._chunks(numbers))
        documents, offsets = places[places[..., 0] != ABSENT].T
        targets = (store.lengths[documents] - offsets - 1).clip(max=store.chunk_size)
        return int(np.where(offsets < 0, 1, targets).sum())

    def read(
        self, numbers: Array, condition: Condition = "retrieval", is_random: Array | bool = False
    ) -> dict[str, Array]:
        """Return the arguments of `RetroModel.forward` for the sequences `numbers` [b].

        The chunks that `is_random` [b, k] marks are read as under the condition "random".
        """
        return self.read_places(self.places(self._chunks(numbers)), condition, is_random)

    def read_places(
        self, places: Array, condition: Condition, is_random: Array | bool = False
    ) -> dict[str, Array]:
        """Return `forward`'s arguments for sequences of `places` [b, k, 2]. `ABSENT` pads."""
        store, documents = self.table.text, places[..., 0]
        is_lead = (documents != ABSENT) & (places[..., 1] < 0)
        tokens = store.read(places, store.chunk_size + 1)
        tokens[is_lead, :-1] = ABSENT
        inputs, targets = tokens[..., :-1].copy(), tokens[..., 1:]
        if self.config.bos_id is not None:
            inputs[is_lead, -1] = self.config.bos_id
            inputs[inputs[:, 0, 0] != ABSENT, 0, 0] = self.config.bos_id
        batch = {
            "input_ids": self._padded(inputs).reshape(len(places), -1),
            "targets": np.where(targets == ABSENT, IGNORED, targets).reshape(len(places), -1),
            "document_ids": documents.repeat(store.chunk_size, axis=1),
        }
        if self.config.retrieves and condition != "off":
            is_random = np.full(documents.shape, condition == "random") | is_random
            chunks = np.where(is_lead, ABSENT, store.chunks_at(places))
            batch |= self._retrieved(inputs, documents, chunks, is_random)
        return batch

    def _retrieved(
        self, inputs: Array, documents: Array, chunks: Array, is_random: Array
    ) -> dict[str, Array]:
        """Return what the tokens `inputs` [b, k, m] read, of `chunks` [b, k] in `documents`."""
        config, retrieved = self.config, {}
        unrelated = self._random_neighbors(chunks[is_random], documents[is_random])
        if config.reads_neighbors:
            real = np.where(is_random, ABSENT, chunks)
            neighbors = self.table.neighbors(real, config.num_neighbors)
            neighbors[is_random] = unrelated
            retrieved["neighbor_ids"] = self._padded(neighbors)
        if config.suffix_head:
            retrieved["suffix_matches"] = self._matches(inputs, documents, is_random, unrelated)
        return retrieved

    def _random_neighbors(self, chunks: Array, documents: Array) -> Array:
        """Return unrelated passages [c, r, 2m] for `chunks` [c] in `documents`."""
        table = self.table
        places = table.random_places(chunks, self.config.num_neighbors)
        if self.config.suffix_head:  # which would find the answers in a chance pick of its own text
            for picks, document in zip(places, documents.tolist(), strict=True):
                picks[~table.suffixes.may_read(document, picks[:, 0])] = ABSENT
        return table.source.read(places, 2 * table.text.chunk_size)

    def _matches(self, inputs: Array, owners: Array, is_random: Array, unrelated: Array) -> Array:
        """Look up `inputs` [b, k, m], in the database or in the random neighbours being read."""
        size = inputs.shape[-1]
        tokens, documents = inputs.reshape(len(inputs), -1), owners.repeat(size, axis=1)
        suffixes = suffixes_for(self.config, tokens, documents)
        chunk_read = chunks_read_by(tokens.shape[1], size)
        is_real = ~is_random[:, chunk_read]
        matches = np.zeros((*tokens.shape, *MATCH_SHAPE), np.int32)
        matches[is_real] = self.table.suffixes.matches(suffixes[is_real], documents[is_real])
        for (row, chunk), passages in zip(np.argwhere(is_random), unrelated, strict=True):
            reading = row, (chunk_read == chunk) & (documents[row] == owners[row, chunk])
            index = SuffixIndex.of_texts(passages, self.config.vocab_size)
            matches[reading] = index.look_up(suffixes[reading]).matches
        return matches

    def _padded(self, tokens: Array) -> Array:
        return np.where(tokens == ABSENT, self.config.pad_id, tokens)

"""Model inputs made from prompts with their completions."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from retro.config import IGNORED, RetroConfig
from retro.corpus.pairs import Pair
from retro.datasets.packed import Condition
from retro.errors import RetroError, require
from retro.retrieval.database import Database, Passage
from retro.retrieval.prompts import aligned, given_passages, neighbor_ids, search_passages, with_bos
from retro.store.arrays import Array
from retro.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class EncodedPair(NamedTuple):
    """A prompt with its completion, as tokens, and any passages that it was given."""

    tokens: Array  # the aligned prompt, the completion, and end-of-text
    prompt_length: int
    contexts: list[Passage] | None


class PairDataset:
    """Sequences of one pair each, with the neighbours that `Engine` gives it under `align`.

    Only the completion and its end-of-text token are targets.
    """

    def __init__(
        self,
        pairs: Sequence[Pair],
        config: RetroConfig,
        tokenizer: Tokenizer | None,
        database: Database | None,
    ) -> None:
        if database:
            tokenizer = database.tokenizer.with_chat_from(tokenizer)
        if tokenizer is None:
            raise RetroError("the model has no tokenizer; give `db`, which has one")
        self.pairs, self.config, self.tokenizer, self.database = pairs, config, tokenizer, database
        if not config.retrieves and any(pair.contexts for pair in pairs):
            log.warning("This model cannot read the pairs' contexts; `retro.retrofit` adds that")
        if database and config.retrieves and any(pair.contexts is None for pair in pairs):
            database.tables.index_for_other_text()  # refuses one that cannot be searched for them
        self.encoded = [self._encode(pair) for pair in pairs]
        self.length: int | None = None  # of every batch; by default that of its longest pair

    def _encode(self, pair: Pair) -> EncodedPair:
        config, encode = self.config, self.tokenizer.encode_prompt
        require(
            pair.contexts is not None or self.database or not config.retrieves,
            f"{pair.location} has no contexts, and there is no database to search; give `db`",
        )
        text, joined = encode(pair.prompt), encode(pair.prompt + pair.completion)
        # Alone, a completion may gain a leading space. Joined, it may merge with the prompt.
        completion = joined[len(text) :] if joined[: len(text)] == text else encode(pair.completion)
        prompt = with_bos(config, text) or [config.eos_id]
        require(prompt[0] >= 0, f"{pair.location} has an empty prompt; fill it in")
        contexts = None
        if pair.contexts is not None and config.retrieves:
            texts = [self.tokenizer.encode(context) for context in pair.contexts]
            contexts = given_passages(config, self.tokenizer, texts, prompt)
        prompt = aligned(config, prompt)
        tokens = prompt + completion
        if config.eos_id >= 0:
            tokens.append(config.eos_id)
        return EncodedPair(np.array(tokens, np.int32), len(prompt), contexts)

    def require_fit(self, length: int, limit_name: str, remedy: str) -> None:
        """Refuse any pair that has more than `length` input tokens."""
        for pair, encoded in zip(self.pairs, self.encoded, strict=True):
            require(
                len(encoded.tokens) - 1 <= length,
                f"{pair.location} takes {len(encoded.tokens) - 1} tokens, and {limit_name} is "
                f"{length}; {remedy}",
            )

    def __len__(self) -> int:
        return len(self.encoded)

    @property
    def has_passages(self) -> bool:
        """Whether the model is given a passage to read for any pair."""
        rows = (self._passages(number, "retrieval") for number in range(len(self)))
        return self.config.retrieves and any(map(any, rows))

    def count_targets(self, numbers: Array) -> int:
        """Count the targets in the pairs `numbers`."""
        return sum(len(self.encoded[n].tokens) - self.encoded[n].prompt_length for n in numbers)

    def read(self, numbers: Array, condition: Condition = "retrieval") -> dict[str, Array]:
        """Return the arguments of `RetroModel.forward` for the pairs `numbers` [b]."""
        config, pairs = self.config, [self.encoded[number] for number in numbers]
        longest = max(1, *(len(pair.tokens) - 1 for pair in pairs))
        if config.retrieves:
            longest = max(longest, config.chunk_size)
        inputs = np.full((len(pairs), self.length or longest), config.pad_id, dtype=np.int64)
        targets = np.full_like(inputs, IGNORED)
        for row, (tokens, start, _) in enumerate(pairs):
            inputs[row, : len(tokens) - 1] = tokens[:-1]
            targets[row, start - 1 : len(tokens) - 1] = tokens[start:]
        batch = {"input_ids": inputs, "targets": targets, "document_ids": np.zeros_like(inputs)}
        if config.retrieves and condition != "off":
            chunks = inputs.shape[1] // config.chunk_size
            rows = (self._passages(number, condition) for number in numbers)
            padded = [row + [[]] * (chunks - len(row)) for row in rows]
            batch["neighbor_ids"] = np.stack([neighbor_ids(config, row) for row in padded])
        return batch

    def _passages(self, number: int, condition: Condition) -> list[list[Passage]]:
        """Return the neighbours of each complete chunk of a pair's input."""
        tokens, _, contexts = self.encoded[number]
        size = self.config.chunk_size
        count = (len(tokens) - 1) // size
        if condition == "random":
            contexts = self.unrelated_passages(number)
        if contexts is not None:
            return [contexts] * count
        assert self.database is not None
        chunks = tokens[: count * size].reshape(count, size).tolist()
        return search_passages(self.config, self.database, chunks)

    def unrelated_passages(self, number: int) -> list[Passage]:
        """Return the passages of the prompt half the file away. A lone pair has none."""
        other = (number + len(self) // 2) % len(self)
        if other == number:
            return []
        last_chunk = self.encoded[other].prompt_length // self.config.chunk_size - 1
        return self._passages(other, "retrieval")[last_chunk]

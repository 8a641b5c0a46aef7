"""Model inputs made from prompts with their completions."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from retro.config import RetroConfig
from retro.corpus.pairs import Pair
from retro.datasets.examples import Example, ExampleDataset
from retro.datasets.packed import Condition
from retro.errors import RetroError, require
from retro.retrieval.database import Database
from retro.retrieval.passages.passage import Passage
from retro.retrieval.prompts import (
    aligned,
    as_context,
    given_passages,
    index_contexts,
    search_passages,
    with_bos,
)
from retro.retrieval.suffixes.index import SuffixIndex
from retro.storage import fingerprint
from retro.store.arrays import Array
from retro.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class EncodedPair(NamedTuple):
    """A prompt with its completion, as tokens, and any passages that it was given."""

    tokens: Array  # the aligned prompt, the completion, and end-of-text
    prompt_length: int
    contexts: list[Passage] | None
    neighbors: list[Passage] | None  # which are cut from those


class PairDataset(ExampleDataset):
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
        if database and config.reads_neighbors and any(pair.contexts is None for pair in pairs):
            database.tables.index_for_other_text()  # refuses one that cannot be searched for them
        self.encoded = [self._encode(pair) for pair in pairs]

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
        contexts = neighbors = None
        if pair.contexts is not None and config.retrieves:
            contexts = [as_context(n, x, self.tokenizer) for n, x in enumerate(pair.contexts, 1)]
            neighbors = given_passages(config, self.tokenizer, contexts, prompt)
        prompt = aligned(config, prompt)
        tokens = prompt + completion
        if config.eos_id >= 0:
            tokens.append(config.eos_id)
        return EncodedPair(np.array(tokens, np.int32), len(prompt), contexts, neighbors)

    def require_fit(self, length: int, limit_name: str, remedy: str) -> None:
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
        if self.config.suffix_head and any(x.contexts is None for x in self.encoded):
            return True
        rows = (self.neighbors(number, "retrieval") for number in range(len(self)))
        return self.config.retrieves and any(map(any, rows))

    def example(self, number: int) -> Example:
        tokens, prompt_length, contexts, _ = self.encoded[number]
        return Example(tokens, np.arange(len(tokens)) >= prompt_length, contexts)

    @property
    def fingerprint(self) -> str:
        return fingerprint(*((x.prompt, x.completion, x.contexts) for x in self.pairs))

    def neighbors(self, number: int, condition: Condition) -> list[list[Passage]]:
        tokens, _, _, given = self.encoded[number]
        size = self.config.chunk_size
        count = (len(tokens) - 1) // size
        if condition == "random":
            given = self.unrelated_passages(number)
        if given is not None:
            return [given] * count
        assert self.database is not None
        chunks = tokens[: count * size].reshape(count, size).tolist()
        return search_passages(self.config, self.database, chunks)

    def suffix_index(self, number: int, condition: Condition) -> SuffixIndex:
        contexts = self.encoded[number].contexts
        if condition == "random":
            contexts = self.unrelated_passages(number)
        if contexts is not None:
            return index_contexts(self.config, contexts)
        assert self.database is not None
        return self.database.suffix_index()

    def unrelated_passages(self, number: int) -> list[Passage]:
        """Return the passages of the prompt half the file away. A lone pair has none."""
        other = (number + len(self) // 2) % len(self)
        if other == number:
            return []
        if not self.config.reads_neighbors:  # so nothing was searched for that prompt
            tokens = self.encoded[other].tokens.tolist()
            text = [token for token in tokens if token != self.config.pad_id]
            return self.encoded[other].neighbors or [as_context(1, text, self.tokenizer)]
        last_chunk = self.encoded[other].prompt_length // self.config.chunk_size - 1
        return self.neighbors(other, "retrieval")[last_chunk]

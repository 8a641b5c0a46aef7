"""Checking what a caller asks for, and turning it into a `Prompt`."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

from retro.config import RetroConfig
from retro.errors import RetroError, require
from retro.model.inputs import check_length
from retro.retrieval.database import Database, Passage, Prefixes
from retro.retrieval.prompts import aligned, begun, given_passages
from retro.tokenizer import Tokenizer

Text = str | Iterable[int]
Contexts = Iterable[Text | Passage] | None


@dataclass(frozen=True)
class Prompt:
    """Checked, and ready to run."""

    tokens: list[int]
    num_added_tokens: (
        int  # of them, the padding and beginning-of-text token that the caller did not give
    )
    contexts: list[Passage] | None  # what every chunk reads, in place of a search
    document_prefixes: tuple[str, ...] | None
    retrieves: bool  # whether retrieval is on


@dataclass(frozen=True)
class InputProcessor:
    config: RetroConfig
    tokenizer: Tokenizer | None
    db: Database | None

    def process(
        self, prompt: Text, align: bool | None, contexts: Contexts, prefixes: Prefixes
    ) -> Prompt:
        config, given = self.config, self.encode(prompt, "prompt")
        tokens = (begun(config, given) if isinstance(prompt, str) else given) or [config.eos_id]
        passages = None if contexts is None else self._passages(contexts, tokens)
        searches = passages is None and self.db is not None and config.retrieves
        if prefixes is not None:
            require(
                searches,
                "document prefixes filter a search, which needs a database, a model that "
                "retrieves, and no contexts",
            )
        if align or (align is None and passages):
            tokens = aligned(config, tokens)
        check_length(config, "a prompt", len(tokens))
        allowed = self.db.checked_prefixes(prefixes) if self.db else None
        return Prompt(
            tokens, len(tokens) - len(given), passages, allowed, searches or bool(passages)
        )

    def _passages(self, contexts: Iterable[Text | Passage], prompt: list[int]) -> list[Passage]:
        listed = [contexts] if isinstance(contexts, str) else list(contexts)
        require(
            self.config.retrieves or not listed,
            "this model cannot read contexts; `retro.retrofit` adds that",
        )
        texts = (x.token_ids if isinstance(x, Passage) else x for x in listed)
        encoded = [self.encode(text, "context") for text in texts]
        return given_passages(self.config, self.tokenizer, encoded, prompt)

    def encode(self, text: Text, kind: str) -> list[int]:
        config, tokens = self.config, self._ids(text, kind)
        require(
            all(0 <= token < config.vocab_size or token == config.pad_id for token in tokens),
            f"a {kind} has ids outside the vocabulary; use 0 to {config.vocab_size - 1}",
        )
        return tokens

    def _ids(self, text: Text, kind: str) -> list[int]:
        if not isinstance(text, str):
            try:
                return [operator.index(token) for token in text]
            except TypeError:
                raise RetroError(
                    f"give a list of {kind}s, each a string or a list of ids"
                ) from None
        if self.tokenizer is None:
            raise RetroError(f"the model has no tokenizer; give a database, or {kind}s as ids")
        try:
            text.encode()
        except UnicodeError:
            raise RetroError(f"a {kind} is not valid Unicode; convert it to UTF-8") from None
        # Whoever writes a raw prompt may render a chat template into it. A context is only text.
        encode = self.tokenizer.encode_prompt if kind == "prompt" else self.tokenizer.encode
        return encode(text)

"""Checking what a caller asks for, and turning it into a `Prompt`."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from retro.config import RetroConfig
from retro.errors import RetroError, require
from retro.model.inputs import check_length
from retro.retrieval.database import Database, Prefixes
from retro.retrieval.passages.passage import Passage
from retro.retrieval.prompts import aligned, as_context, given_passages, index_contexts, with_bos
from retro.retrieval.suffixes.index import SuffixIndex
from retro.tokenizer import Tokenizer
from retro.tokenizer.thinking import Thinking

Text = str | Iterable[int]
Contexts = Iterable[Text | Passage] | None
_Kind = Literal["prompt", "context"]


@dataclass(frozen=True)
class Prompt:
    """A prompt that is checked and tokenized, with where its neighbours are to come from."""

    tokens: list[int]
    num_added_tokens: int  # the padding and beginning-of-text token before the caller's own
    uses_database: bool  # false if contexts take its place. Even a plain model drafts from it
    searches: bool  # whether the model reads what is found there
    document_prefixes: tuple[str, ...] | None  # limits that search
    contexts: list[Passage] | None  # what every chunk reads, in place of a search
    context_index: SuffixIndex | None  # the whole contexts, for a suffix head
    # A chat's prompt also says how to read the reply.
    thinking: Thinking = Thinking.NEVER
    end_of_turn: int | None = None  # ends the reply, as the model's own end tokens do

    @property
    def num_given_tokens(self) -> int:
        """The caller's own tokens, which usage and metrics count."""
        return len(self.tokens) - self.num_added_tokens

    @property
    def retrieves(self) -> bool:
        """Whether the model is given any passages, searched for or given."""
        return self.searches or bool(self.contexts)


@dataclass(frozen=True)
class InputProcessor:
    """Turns text or token ids into prompts for one model and database."""

    model_config: RetroConfig
    tokenizer: Tokenizer | None
    db: Database | None
    reads_db_tokens: bool = True  # or else the model can be given only the database's text

    @property
    def can_search(self) -> bool:
        """Whether the model can read the neighbours that the database finds for its chunks."""
        return self.db is not None and self.model_config.retrieves and self.reads_db_tokens

    def process(
        self, prompt: Text, align: bool | None, contexts: Contexts, prefixes: Prefixes
    ) -> Prompt:
        """Tokenize and check one prompt. `Engine.generate` explains the options."""
        config = self.model_config
        tokens = given_tokens = self.encode(prompt, "prompt")
        if isinstance(prompt, str):
            tokens = with_bos(config, tokens)
        if not tokens:
            tokens = [config.eos_id]  # the model needs some token to start from

        passages, whole = None, []
        if contexts is not None:
            whole = self._contexts(contexts)
            passages = given_passages(config, self.tokenizer, whole, tokens)
        uses_database = passages is None and self.db is not None
        searches = uses_database and config.retrieves
        require(
            self.can_search or not searches,
            "the database has another tokenizer or chunk size than the model, which can be asked "
            "about it but cannot continue text with it; prepare it with the model's `tokenizer`",
        )
        require(
            prefixes is None or uses_database,
            "document prefixes filter a search, which needs a database and no contexts",
        )
        if align is None:
            is_short = isinstance(prompt, str) and bool(prompt) and len(tokens) < config.chunk_size
            align = bool(passages) or (searches and is_short)
        if align:
            tokens = aligned(config, tokens)
        check_length(config, "a prompt", len(tokens))
        return Prompt(
            tokens,
            num_added_tokens=len(tokens) - len(given_tokens),
            uses_database=uses_database,
            searches=searches,
            document_prefixes=self.db.checked_prefixes(prefixes) if self.db else None,
            contexts=passages,
            context_index=self.index_of(whole),
        )

    def index_of(self, contexts: Sequence[Passage]) -> SuffixIndex | None:
        """Return what a suffix head reads of `contexts`, which have this model's ids."""
        if not (contexts and self.model_config.suffix_head):
            return None
        return index_contexts(self.model_config, contexts)

    def encode(self, text: Text, kind: _Kind) -> list[int]:
        """Return the checked ids of a prompt or a context, with no token added."""
        config = self.model_config
        tokens = self._tokenize(text, kind) if isinstance(text, str) else _as_ids(text, kind)
        require(
            all(0 <= token < config.vocab_size or token == config.pad_id for token in tokens),
            f"a {kind} has ids outside the vocabulary; use 0 to {config.vocab_size - 1}",
        )
        return tokens

    def context(self, number: int, given: Text | Passage) -> Passage:
        """Return a context as a passage with this model's ids, which are checked."""
        if isinstance(given, str):
            return Passage(f"context {number}", given, self.encode(given, "context"), 0.0)
        ids_or_passage = given if isinstance(given, Passage) else self.encode(given, "context")
        passage = as_context(number, ids_or_passage, self.tokenizer)
        self.encode(passage.token_ids, "context")
        return passage

    def _contexts(self, contexts: Iterable[Text | Passage]) -> list[Passage]:
        contexts = [contexts] if isinstance(contexts, str | Passage) else list(contexts)
        require(
            self.model_config.retrieves or not contexts,
            "this model cannot read contexts; `retro.retrofit` adds that",
        )
        return [self.context(number, x) for number, x in enumerate(contexts, start=1)]

    def _tokenize(self, text: str, kind: _Kind) -> list[int]:
        if self.tokenizer is None:
            raise RetroError(f"the model has no tokenizer; give a database, or {kind}s as ids")
        try:
            text.encode()
        except UnicodeError:
            raise RetroError(f"a {kind} is not valid Unicode; convert it to UTF-8") from None
        # A prompt may hold a rendered chat template, with special tokens. A context is only text.
        if kind == "prompt":
            return self.tokenizer.encode_prompt(text)
        return self.tokenizer.encode(text)


def _as_ids(tokens: Iterable[int], kind: _Kind) -> list[int]:
    try:
        return [operator.index(token) for token in tokens]
    except TypeError:
        raise RetroError(f"give a list of {kind}s, each a string or a list of ids") from None

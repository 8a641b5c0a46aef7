"""Model inputs made from questions, in the form in which `Engine.chat` asks them."""

import datetime
import logging
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from retro.answering.form import MOST_POINTED_TURNS, QuestionForm, assistant
from retro.answering.matching import DO_NOT_KNOW, holds_answer
from retro.answering.query import Query
from retro.config import DatabaseConfig, RetroConfig
from retro.corpus.questions import Question
from retro.datasets.examples import Example, ExampleDataset
from retro.datasets.packed import Condition
from retro.errors import RetroError, require
from retro.progress import progress
from retro.retrieval.database import Database
from retro.retrieval.passages.cutting import cut_passages
from retro.retrieval.passages.passage import Passage
from retro.retrieval.prompts import as_context, index_contexts, leading_neighbors
from retro.retrieval.suffixes.index import SuffixIndex
from retro.storage import fingerprint
from retro.tokenizer import Tokenizer
from retro.tokenizer.template import Message

log = logging.getLogger(__name__)

_SEARCHED = 5  # passages, among which a question without a context looks for its answer
_CHARACTERS_PER_TOKEN = 3  # or more, in most text
_CHARACTERS_PER_TURN = 256  # of a template's tokens and a relevant sentence
_EXTRA_PASSAGE_EVERY = 8  # examples. So even a model that is given one passage meets distractors
_REMEMBERED_EXAMPLES = 1 << 12
# For a template that writes the date, so that a run has the same tokens on any later day.
_TODAY = datetime.date(2026, 1, 15)


class _Conversation(NamedTuple):
    """Questions that are asked in turn about the same passages."""

    questions: list[Question]
    passages: tuple[str, ...]  # those that hold the answers, where any are known


class QuestionDataset(ExampleDataset):
    """Conversations about a passage that holds their answers, among retrieved distractors.

    Only the replies are targets. Questions about one passage are turns of one conversation, as
    reading the passage is most of the work.
    """

    def __init__(
        self,
        questions: Sequence[Question],
        config: RetroConfig,
        tokenizer: Tokenizer | None,
        database: Database | None,
    ) -> None:
        self.takes_db_tokenizer = tokenizer is None
        if database and tokenizer is None:
            tokenizer = database.tokenizer
        if tokenizer is None:
            raise RetroError("the model has no tokenizer; give `db`, which has one")
        for question in questions:
            require(
                database or question.contexts is not None,
                f"{question.location} has no context, and there is nothing to search; give `db`",
            )
        self.questions, self.config, self.tokenizer = questions, config, tokenizer
        self.database = database
        self._form = QuestionForm(config, tokenizer, _TODAY)
        self._example = lru_cache(_REMEMBERED_EXAMPLES)(self._encode)

    def __len__(self) -> int:
        return len(self._conversations)

    def example(self, number: int) -> Example:
        return self._example(number)

    def neighbors(self, number: int, condition: Condition) -> list[list[Passage]]:
        count = (len(self.example(number).tokens) - 1) // self.config.chunk_size
        passages = self._read_by(number, condition)
        return [leading_neighbors(self.config, self.tokenizer, passages)] * count

    def suffix_index(self, number: int, condition: Condition) -> SuffixIndex:
        return index_contexts(self.config, self._read_by(number, condition))

    def _read_by(self, number: int, condition: Condition) -> list[Passage]:
        other = (number + len(self) // 2) % len(self) if condition == "random" else number
        return self.example(other).contexts or []

    def require_fit(self, length: int, limit_name: str, remedy: str) -> None:
        # Passages are cut to fit. A token holds a byte or more, so short questions need no count.
        form = self._form
        for question in self.questions:
            reply = _reply_to(question)
            texts = [reply, *(message["content"] for message in question.messages)]
            if len(texts) > 2 or sum(len(text.encode()) for text in texts) > length // 2:
                count = len(form.prompt(question.messages, []) + form.reply(reply)) - 1
                message = f"{question.location} takes {count} tokens, and {limit_name} is {length}"
                require(count <= length, f"{message}; {remedy}")

    @property
    def fingerprint(self) -> str:
        return fingerprint("questions", *(question[1:] for question in self.questions))

    def use_database(self, database: Database) -> None:
        self.database = database
        vars(self).pop("_conversations", None)
        self._example.cache_clear()

    @cached_property
    def _conversations(self) -> list[_Conversation]:
        size = self.database.info()["passage_words"] if self.database else None
        parts = lru_cache(64)(lambda text: _parts(text, size or DatabaseConfig.passage_words))
        conversations: list[_Conversation] = []
        open_ones: dict[tuple[str, ...], _Conversation] = {}
        num_unfound = 0
        for question in progress("Finding passages", self.questions, unit=" questions"):
            if question.contexts is None:
                candidates = self._search(question, _SEARCHED)
            else:
                candidates = [part for text in question.contexts for part in parts(text)]
            holding = [text for text in candidates if holds_answer(text, question.answers)]
            num_unfound += not holding and bool(question.answers)
            given = candidates[: self._form.default_k] if question.contexts else []
            passages = tuple(holding[:1] or given)
            can_share = passages and len(question.messages) == 1 and self._form.keeps_history
            if (
                can_share
                and passages in open_ones
                and self._has_room(open_ones[passages], question)
            ):
                open_ones[passages].questions.append(question)
                continue
            conversations.append(_Conversation([question], passages))
            if can_share:
                open_ones[passages] = conversations[-1]
        if 2 * num_unfound > len(self.questions):
            message = "For %d of %d questions, no passage has the answer's very words"
            log.warning(message, num_unfound, len(self.questions))
        return conversations

    def _has_room(self, conversation: _Conversation, question: Question) -> bool:
        """Return whether one more turn is likely to fit in half of the sequence."""
        turns = [*conversation.questions, question]
        characters = sum(
            len(x.messages[0]["content"] + _reply_to(x)) + _CHARACTERS_PER_TURN for x in turns
        )
        room = _CHARACTERS_PER_TOKEN * self.config.sequence_length // 2
        return len(turns) <= MOST_POINTED_TURNS and characters <= room

    def _search(self, question: Question, k: int) -> list[str]:
        if self.database is None:
            return []
        query = Query.of(question.messages)
        found = self.database.passage_index().search(query.text, k, None, query.conversation)
        return [passage.text for passage in found]

    def _passages(self, number: int, rng: np.random.Generator) -> list[Passage]:
        """Return a conversation's own passages and the distractors that fit, in a random order."""
        (first, *_), own = self._conversations[number]
        count = self._form.default_k + (number % _EXTRA_PASSAGE_EVERY == _EXTRA_PASSAGE_EVERY - 1)
        found = []
        if len(own) < count and first.contexts != ():
            found = self._search(first, count + 1)
        others = [text for text in found if not own or not holds_answer(text, first.answers)]
        texts = list(dict.fromkeys([*own, *others]))[:count]
        passages = [Passage("", text, [], 0.0) for text in texts]
        answer_tokens = len(self._form.reply(_reply_to(first)))
        passages = self._form.fitting(
            first.messages, passages, self.config.sequence_length, answer_tokens
        )
        return [passages[n] for n in rng.permutation(len(passages))] if own else passages

    def _encode(self, number: int) -> Example:
        form, rng = self._form, np.random.default_rng(number)
        passages = self._passages(number, rng)
        questions = self._conversations[number].questions
        length = self.config.sequence_length + 1
        if (
            len(form.prompt(questions[0].messages, passages) + form.reply(_reply_to(questions[0])))
            > length
        ):
            passages = []  # the conversation alone fills the sequence
        messages: list[Message] = []
        tokens: list[int] = []
        is_target: list[bool] = []
        for question in questions:
            messages += question.messages
            prompt, reply = form.prompt(messages, passages), form.reply(_reply_to(question))
            if prompt[: len(tokens)] != tokens or len(prompt + reply) > length:
                break
            is_target += [False] * (len(prompt) - len(tokens)) + [True] * len(reply)
            tokens = prompt + reply
            messages.append(assistant(_reply_to(question)))
        contexts = [as_context(0, x, self.tokenizer) for x in passages if self.config.retrieves]
        return Example(np.array(tokens, np.int32), np.array(is_target, bool), contexts)


def _reply_to(question: Question) -> str:
    return question.answers[0] if question.answers else DO_NOT_KNOW


def _parts(context: str, words: int) -> list[str]:
    """Cut a context as a database would."""
    return [context[start:end] for start, end, _ in cut_passages(context, words)]

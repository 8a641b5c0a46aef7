"""From a conversation to a prompt with passages, and from the model's reply to an `Answer`."""

import dataclasses
import numbers
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from retro.answering.form import THINKING_TOKENS, QuestionForm, user
from retro.answering.query import Query
from retro.answering.support import Rarity, citations_for, quoted, rarity_in
from retro.corpus.records import is_unicode
from retro.errors import require
from retro.inference.input_processor import InputProcessor, Prompt
from retro.inference.request import Completion
from retro.inference.sampler import SamplingParams
from retro.retrieval.database import Prefixes
from retro.retrieval.passages.passage import Passage
from retro.retrieval.prompts import leading_neighbors
from retro.terminal import escaped_line
from retro.tokenizer.template import Message

GREEDY = SamplingParams(temperature=0, max_new_tokens=256)


@dataclass(frozen=True)
class Answer:
    """A model's reply to a question. Printing it gives the text, and then the citations.

    In a stream, each holds only the new text and thinking, and only the last has citations.
    """

    text: str
    passages: list[Passage]  # all that the model read, best first
    citations: list[Passage]  # those that support it, each with its `support`; or none
    finish_reason: str | None  # "stop" or "length"; None while a stream goes on
    thinking: str = ""  # what the model wrote before its answer, and which `text` leaves out

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return {
            "text": self.text,
            "thinking": self.thinking,
            "passages": [passage.to_dict() for passage in self.passages],
            "citations": [citation.to_dict() for citation in self.citations],
            "finish_reason": self.finish_reason,
        }

    @property
    def ended_in_thinking(self) -> bool:
        """Whether the reply is over, and has thinking but no answer."""
        return bool(self.finish_reason and self.thinking and not self.text)

    @property
    def footnote(self) -> str:
        """The citations with their supporting words, or else why there are none."""
        if self.ended_in_thinking and self.finish_reason == "length":
            return (
                "No answer: the limit of tokens ran out while the model was thinking. "
                "Raise the limit, or switch thinking off."
            )
        if self.ended_in_thinking:
            return "No answer: the model stopped without one. Ask again, or switch thinking off."
        lines = []
        if self.finish_reason == "length":
            lines.append("The answer was cut off at its limit of tokens.")
        if not self.passages:
            lines.append("Unsupported: nothing was found in the documents, or none were searched.")
        elif not self.citations:
            places = "; ".join(passage.place for passage in self.passages)
            lines.append(f"Unsupported: no passage supports this answer. It read {places}.")
        for number, citation in enumerate(self.citations, start=1):
            url = citation.metadata.get("url")
            lines += [f"[{number}] {citation.place}" + (f" ({url})" if url else "")]
            lines += [f'    "{quoted(citation)}"']
        return "\n".join(map(escaped_line, lines))

    def __str__(self) -> str:
        return f"{self.text}\n\n{self.footnote}"


@dataclass(frozen=True)
class Reading:
    """A prompt that holds passages, with what is needed to check the reply against them."""

    prompt: Prompt
    passages: list[Passage]
    query: Query
    rarity: Rarity
    opening: str = ""  # with which the reply starts, and which is no part of the answer

    def citations(self, reply: str) -> list[Passage]:
        """Return the passages that support `reply`."""
        return citations_for(self.query.text, reply, self.passages, self.rarity)

    def answer(self, part: Completion, earlier_text: str = "") -> Answer:
        """Return the answer in a whole reply, or in the `part` that follows its `earlier_text`."""
        text = part.text if earlier_text else part.text.removeprefix(self.opening)
        citations = self.citations(earlier_text + part.text) if part.finish_reason else []
        return Answer(text, self.passages, citations, part.finish_reason, part.thinking)

    def answer_in_parts(
        self, parts: Generator[Completion, None, None]
    ) -> Generator[Answer, None, None]:
        """Yield an answer for each of a reply's `parts`, whose texts add up to `answer`'s."""
        reply = ""
        with closing(parts):
            for part in parts:
                yield self.answer(part, reply)
                reply += part.text


@dataclass(frozen=True)
class Asker:
    """Turns conversations into prompts for one model, which must fit in `max_length` tokens."""

    processor: InputProcessor
    form: QuestionForm
    max_length: int

    def search(
        self, query: Query, k: int | None, rerank: bool | str, prefixes: Prefixes
    ) -> list[Passage]:
        """Return the best `k` passages for a question. None is the model's own number."""
        is_count = isinstance(k, numbers.Integral) and k >= 0
        require(k is None or is_count, f"k is {k!r}; give a number of passages, or 0 for none")
        db = self.processor.db
        if db is None or k == 0:
            require(not rerank, "`rerank` orders a search, which needs a database and k above 0")
            return []
        return db.search(
            query.text,
            k or self.form.default_k,
            rerank=rerank,
            document_prefixes=prefixes,
            conversation=query.conversation,
        )

    def read(
        self,
        messages: Sequence[Message],
        query: Query,
        passages: Sequence[Passage],
        searches: bool,
        prefixes: Prefixes = None,
        align: bool | None = None,
        think: bool | None = None,
    ) -> Reading:
        """Put as many of `passages` as fit into a prompt. A RETRO also reads them as neighbours.

        Without any, a RETRO searches for each chunk if `searches`, as it does for other text.
        """
        processor, config = self.processor, self.form.config
        length = min(self.max_length, config.trained_length)
        fitting = self.form.fitting(messages, passages, length, think=think)
        tokens = self.form.prompt(messages, fitting, think)
        if searches and not fitting and processor.can_search:
            prompt = processor.process(tokens, align is not False, None, prefixes)
        else:
            require(prefixes is None or processor.db, "document prefixes need a database")
            prompt = processor.process(tokens, bool(align), [], None)
            contexts = [processor.context(0, x) for x in fitting if config.retrieves]
            neighbors = leading_neighbors(config, self.form.tokenizer, contexts)
            index = processor.index_of(contexts)
            prompt = dataclasses.replace(prompt, contexts=neighbors, context_index=index)
        rarity = rarity_in(processor.db if fitting else None, prefixes)
        return Reading(self.for_reply(prompt), fitting, query, rarity, self.form.opening)

    def for_reply(self, prompt: Prompt) -> Prompt:
        """Return a chat's prompt with how its reply starts and ends."""
        thinking = self.form.thinking_after(prompt.tokens)
        return dataclasses.replace(prompt, thinking=thinking, end_of_turn=self.form.end_of_turn)

    def default_params(self, prompt: Sequence[int]) -> SamplingParams:
        """Return greedy sampling, with more tokens if the model may think after `prompt`."""
        if not self.form.thinking_after(prompt).needs_room:
            return GREEDY
        spare = max(0, self.max_length - len(prompt) - GREEDY.max_new_tokens)
        limit = GREEDY.max_new_tokens + min(spare, THINKING_TOKENS)
        return dataclasses.replace(GREEDY, max_new_tokens=limit)

    def params(self, params: SamplingParams | None, prompt: Prompt) -> SamplingParams:
        """Return how to sample the reply to `prompt`."""
        params = params or self.default_params(prompt.tokens)
        require(isinstance(params, SamplingParams), "`params` must be one SamplingParams")
        return dataclasses.replace(params, stop=(*params.stop, *self.form.stop))


def conversation_of(question: str) -> list[Message]:
    """Return a conversation of one question."""
    require(isinstance(question, str), f"a question is a {type(question).__name__}; give a string")
    require(question.strip(), "the question is empty; give one")
    return [user(question)]


def checked_messages(messages: Iterable[Mapping[str, Any]]) -> list[Message]:
    """Return a conversation as a list, or say what is wrong with it."""
    remedy = "give a list such as [{'role': 'user', 'content': 'a question'}]"
    listed = list(messages) if isinstance(messages, Iterable) else []
    require(listed, f"there are no messages; {remedy}")
    for message in listed:
        has_fields = isinstance(message, Mapping) and {"role", "content"} <= message.keys()
        require(has_fields, f"a message lacks its role or its content; {remedy}")
        is_text = isinstance(message["role"], str) and isinstance(message["content"], str)
        require(is_text, f"a message's role or content is not a string; {remedy}")
        require(
            is_unicode(message["content"]), "a message is not valid Unicode; convert it to UTF-8"
        )
    texts = ({key: x for key, x in message.items() if isinstance(x, str)} for message in listed)
    checked: list[Message] = [x | {"role": x["role"].strip().lower()} for x in texts]
    require(any(x["role"] == "user" for x in checked), f"no message has the role user; {remedy}")
    return checked

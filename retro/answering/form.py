"""The form in which a model is asked about passages, the same for answering and fine-tuning."""

import datetime
import itertools
from collections.abc import Sequence
from functools import cached_property

from retro.config import RetroConfig
from retro.config.database import MIN_PASSAGE_WORDS
from retro.errors import require
from retro.retrieval.passages.cutting import cut_passages, sentences
from retro.retrieval.passages.passage import Passage
from retro.retrieval.passages.words import QUESTION_TERMS, terms_of, weight_of
from retro.retrieval.prompts import overlap_scores, with_bos
from retro.tokenizer import Tokenizer
from retro.tokenizer.chat import ChatEncoder
from retro.tokenizer.template import Message
from retro.tokenizer.thinking import CLOSING_TAG, Thinking, without_thinking

THINKING_TOKENS = 4096  # that a default limit gains if the model may think
_CONTEXT, _SENTENCE = "Context: ", "Most relevant sentence: "
_QUESTION, _ANSWER = "Question: ", "Answer: "
MOST_POINTED_TURNS = 8  # the last questions of a conversation, which each get such a sentence
_MOST_SENTENCE_CHARACTERS = 600
_MOST_ANSWER_TOKENS = 256  # that the passages leave room for, and at most a quarter of the length
_TAG_TOKENS = 16  # at a prompt's end, which hold any tag of thinking and the space after it
# From this many weights in its layers, a model is given that many passages. A small one is
# distracted by all but the best.
_PASSAGES_BY_SIZE = {4e9: 5, 7e8: 3, 0: 1}


class QuestionForm:
    """Lays out passages and a conversation: by the chat template, or else as plain text.

    With `today`, a template that writes the date gets that one.
    """

    def __init__(
        self, config: RetroConfig, tokenizer: Tokenizer, today: datetime.date | None = None
    ) -> None:
        self.config, self.tokenizer = config, tokenizer
        self._chat = ChatEncoder(tokenizer, today) if tokenizer.chat else None
        self.knows_thinking = bool(self._chat and self._chat.template.knows_thinking)
        self.can_think = bool(self._chat and self._chat.template.can_think)
        self.thinks_by_default = bool(self._chat and self._chat.template.thinks_by_default)
        self.end_of_turn = self._chat.end_of_turn if self._chat else None
        # A model without a template may go on to invent the next question.
        self.stop = () if self._chat else (f"\n{_QUESTION}".rstrip(),)
        # A space follows the label, and some tokenizers put one before a text's first word.
        has_space = not self._chat or tokenizer.decode(tokenizer.encode("a") * 2) == "a a"
        self.opening = " " if has_space else ""
        weights = 12 * config.num_layers * config.hidden_size**2
        self.default_k = next(k for size, k in _PASSAGES_BY_SIZE.items() if weights >= size)

    def prompt(
        self, messages: Sequence[Message], passages: Sequence[Passage], think: bool | None = None
    ) -> list[int]:
        """Return the tokens after which the model answers the last of `messages`.

        The passages start the user's first turn, so questions about the same ones share a prefix.
        """
        messages = _with_passages(messages, passages)
        if self._chat:
            return self._chat.encode(messages, think)
        require(not think, "a model without a chat template cannot think; leave `think` out")
        lines = [_ANSWER * (x["role"] == "assistant") + x["content"] for x in messages]
        text = "\n".join([*lines, _ANSWER.rstrip()])
        return with_bos(self.config, self.tokenizer.encode(text))

    def thinking_after(self, prompt: Sequence[int]) -> Thinking:
        """Return what the tokens of a `prompt` say of the thinking in its reply."""
        if not self.knows_thinking:
            return Thinking.NEVER
        return Thinking.after(self.tokenizer.decode(prompt[-_TAG_TOKENS:]))

    def reply(self, text: str) -> list[int]:
        """Return the tokens that the model writes to answer with `text` at once, and to end."""
        if self.knows_thinking:
            text = without_thinking(text)
        if self._chat:
            closing = f"\n{CLOSING_TAG}\n\n" if self.thinks_by_default else ""
            tokens = self.tokenizer.encode_prompt(closing) + self.tokenizer.encode(text)
            return [*tokens, *self._ending]
        before = self.tokenizer.encode(_ANSWER.rstrip())  # alone, a text may gain or lose a space
        return [*self.tokenizer.encode(_ANSWER + text)[len(before) :], *self._ending]

    def fitting(
        self,
        messages: Sequence[Message],
        passages: Sequence[Passage],
        length: int,
        answer_tokens: int = 0,
        think: bool | None = None,
    ) -> list[Passage]:
        """Return the first of `passages` that leave room for an answer within `length` tokens.

        If not even one does, it is narrowed to the part that is most like the question.
        """
        if not passages or not any(message["role"] == "user" for message in messages):
            return []
        bare, reply_tokens = self.prompt(messages, [], think), _MOST_ANSWER_TOKENS
        if self.thinking_after(bare).needs_room:
            reply_tokens += THINKING_TOKENS
        room = length - max(answer_tokens, min(reply_tokens, length // 4))
        sizes = itertools.accumulate(len(self.tokenizer.encode(x.text)) for x in passages)
        spare = room - len(bare)
        kept = list(passages[: max(1, sum(size <= spare for size in sizes))])
        if spare <= 0:  # no cut would help, and a long conversation is slow to encode
            return kept
        while len(kept) > 1 and len(self.prompt(messages, kept, think)) > room:
            kept.pop()
        words = min(len(passages[0].text) // 4, spare + MIN_PASSAGE_WORDS)
        while words > MIN_PASSAGE_WORDS and len(self.prompt(messages, kept, think)) > room:
            words = max(MIN_PASSAGE_WORDS, words * 2 // 3)
            kept = [self._narrowed(kept[0], messages[-1]["content"], words)]
        return kept

    @cached_property
    def keeps_history(self) -> bool:
        """Whether a later prompt starts with the very tokens of an earlier one and its reply."""
        first = self.prompt([user("a")], []) + self.reply("b")
        return self.prompt([user("a"), assistant("b"), user("c")], [])[: len(first)] == first

    @cached_property
    def _ending(self) -> list[int]:
        if self.end_of_turn is not None:
            return [self.end_of_turn]
        stops = [token for token in (self.config.eos_id, *self.config.stop_ids) if token >= 0]
        asked = self.prompt([user("a")], [])
        later = self.prompt([user("a"), assistant("b"), user("c")], [])[len(asked) - 1 :]
        return [token for token in later if token in stops][:1] or stops[:1]

    def _narrowed(self, passage: Passage, question: str, words: int) -> Passage:
        spans = cut_passages(passage.text, words)
        texts = [passage.text[start:end] for start, end, _ in spans]
        if len(texts) < 2:
            return passage
        best = _most_relevant(question, [set(terms_of(text)) for text in texts]) or 0
        return passage.part(spans[best].start, spans[best].end, self.tokenizer.encode(texts[best]))


def _with_passages(messages: Sequence[Message], passages: Sequence[Passage]) -> list[Message]:
    """Put the passages before the first question, and its most relevant sentence before each.

    That sentence is where a small model then looks, which makes it right much more often.
    """
    messages = list(messages)
    texts = [x.text[start:end] for x in passages for start, end, _ in sentences(x.text)]
    terms = [set(terms_of(text)) for text in texts]
    asked = [n for n, message in enumerate(messages) if message["role"] == "user" and passages]
    for number in asked:
        question, parts = messages[number]["content"], []
        if number == asked[0]:
            parts.append(_CONTEXT + "\n\n".join(passage.text for passage in passages))
        if number in asked[-MOST_POINTED_TURNS:] and len(texts) > 1:
            best = _most_relevant(question, terms)
            if best is not None and len(texts[best]) <= _MOST_SENTENCE_CHARACTERS:
                parts.append(_SENTENCE + texts[best])
        messages[number] = {
            **messages[number],
            "content": "\n\n".join([*parts, _QUESTION + question]),
        }
    return messages


def _most_relevant(question: str, candidates: Sequence[set[str]]) -> int | None:
    """Return which set of terms has most of `question`'s, by their rarity among the sets."""
    wanted = set(terms_of(question.casefold())) - QUESTION_TERMS
    shared = [terms & wanted for terms in candidates]
    scores = overlap_scores(shared, weight_of)
    return scores.index(max(scores)) if any(shared) else None


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}

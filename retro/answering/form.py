"""The form in which a model is asked about passages, the same for answering and fine-tuning."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from retro.config import RetroConfig
from retro.config.database import MIN_PASSAGE_WORDS
from retro.errors import RetroError
from retro.retrieval.passages.cutting import cut_passages
from retro.retrieval.passages.passage import Passage
from retro.retrieval.passages.words import terms_of
from retro.retrieval.prompts import with_bos
from retro.tokenizer import Tokenizer
from retro.tokenizer.chat import ChatEncoder

Message = Mapping[str, str]  # with "role" and "content"

_INSTRUCTION = "Answer from this text."
_PLAIN_LABELS = {"user": "Question: ", "assistant": "Answer: "}
_MOST_ANSWER_TOKENS = 256  # that the passages leave room for, and at most a quarter of the length
_TOKENS_BETWEEN_PASSAGES = 4
# From this many weights in its layers, a model is given that many passages. A small one is
# distracted by all but the best.
_PASSAGES_BY_SIZE = {4e9: 5, 7e8: 3, 0: 1}


class QuestionForm:
    """Lays out passages and a conversation: by the chat template, or else as plain text."""

    def __init__(self, config: RetroConfig, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer
        self._chat = ChatEncoder(tokenizer) if tokenizer.chat else None
        # A model without a template may go on to invent the next question.
        self.stop = () if self._chat else (f"\n{_PLAIN_LABELS['user']}".rstrip(),)
        weights = 12 * config.num_layers * config.hidden_size**2
        self.default_k = next(k for size, k in _PASSAGES_BY_SIZE.items() if weights >= size)

    def prompt(self, messages: Sequence[Message], passages: Sequence[Passage]) -> list[int]:
        """Return the tokens after which the model answers the last of `messages`.

        The passages come first, so that questions about the same ones share a prefix.
        """
        if passages:
            text = "\n\n".join([_INSTRUCTION, *(passage.text for passage in passages)])
            messages = self._with_preamble(text, messages)
        if self._chat:
            return self._chat.encode(messages)
        lines = (_PLAIN_LABELS.get(x["role"], "") + x["content"] for x in messages)
        text = "\n".join([*lines, _PLAIN_LABELS["assistant"].rstrip()])
        return with_bos(self.config, self.tokenizer.encode(text))

    def reply(self, text: str) -> list[int]:
        """Return the tokens that the model writes to answer with `text`, and to end its turn."""
        if self._chat:
            return [*self.tokenizer.encode(text), *self._end_of_turn]
        label = _PLAIN_LABELS["assistant"]
        before = self.tokenizer.encode(label.rstrip())  # alone, a text may gain or lose a space
        return [*self.tokenizer.encode(label + text)[len(before) :], *self._end_of_turn]

    def fitting(
        self,
        messages: Sequence[Message],
        passages: Sequence[Passage],
        length: int,
        answer_tokens: int = 0,
    ) -> list[Passage]:
        """Return the first of `passages` that leave room for an answer within `length` tokens.

        If not even one does, it is narrowed to the part that is most like the question.
        """
        if not passages:
            return []
        room = length - max(answer_tokens, min(_MOST_ANSWER_TOKENS, length // 4))
        room -= len(self.prompt(messages, [passages[0].part(0, 0, [])]))
        kept = [self._narrowed(passages[0], messages[-1]["content"], room)]
        room -= self._count_tokens(passages[0])
        for passage in passages[1:]:
            room -= self._count_tokens(passage)
            if room < 0:
                break
            kept.append(passage)
        return kept

    @cached_property
    def keeps_history(self) -> bool:
        """Whether a later prompt starts with the very tokens of an earlier one and its reply."""
        first = self.prompt([user("a")], []) + self.reply("b")
        return self.prompt([user("a"), assistant("b"), user("c")], [])[: len(first)] == first

    @cached_property
    def _end_of_turn(self) -> list[int]:
        stops = [token for token in (self.config.eos_id, *self.config.stop_ids) if token >= 0]
        asked = self.prompt([user("a")], [])
        later = self.prompt([user("a"), assistant("b"), user("c")], [])[len(asked) - 1 :]
        return [token for token in later if token in stops][:1] or stops[:1]

    @cached_property
    def _takes_system_messages(self) -> bool:
        """Whether the template shows them. Some refuse them, and some drop them."""
        try:
            short, long = (self.prompt([_system(x), user("a")], []) for x in ("b", "b c d"))
        except RetroError:
            return False
        return short != long

    def _with_preamble(self, text: str, messages: Sequence[Message]) -> list[Message]:
        first, *others = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{text}"}, *others]
        if self._takes_system_messages:
            return [_system(text), *messages]
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *others]

    def _count_tokens(self, passage: Passage) -> int:
        return len(self.tokenizer.encode(passage.text)) + _TOKENS_BETWEEN_PASSAGES

    def _narrowed(self, passage: Passage, question: str, room: int) -> Passage:
        wanted, words = set(terms_of(question.casefold())), len(passage.text) // 4
        while self._count_tokens(passage) > room and words > MIN_PASSAGE_WORDS:
            words = max(MIN_PASSAGE_WORDS, words * 2 // 3)
            parts = [passage.part(x.start, x.end, []) for x in cut_passages(passage.text, words)]
            passage = max(parts or [passage], key=lambda x: len(wanted & set(terms_of(x.text))))
        return passage


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _system(content: str) -> Message:
    return {"role": "system", "content": content}

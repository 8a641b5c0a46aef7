"""Telling a model's thinking from its answer."""

from enum import Enum, auto

from retro.tokenizer.base import Tokenizer

OPENING_TAG, CLOSING_TAG = "<think>", "</think>"


class Thinking(Enum):
    """What a prompt says of the thinking in its reply."""

    NEVER = auto()  # all is text, as the prompt is raw or the model has no notion of thinking
    CLOSED = auto()  # it ends with an empty block, so the model should answer at once
    POSSIBLE = auto()  # the reply may open a block
    OPEN = auto()  # it has opened a block, inside which the reply starts

    @classmethod
    def after(cls, prompt: str) -> "Thinking":
        """Return the state at the end of `prompt`, for a model that `knows_thinking`."""
        end = prompt.rstrip()
        if end.endswith(OPENING_TAG):
            return cls.OPEN
        return cls.CLOSED if end.endswith(CLOSING_TAG) else cls.POSSIBLE

    @property
    def needs_room(self) -> bool:
        """Whether a default limit of tokens must allow for thinking."""
        return self in (Thinking.POSSIBLE, Thinking.OPEN)


def knows_thinking(tokenizer: Tokenizer | None) -> bool:
    """Return whether a chat model has the tags as tokens, or a template that names them."""
    if tokenizer is None or tokenizer.chat is None:
        return False
    template = tokenizer.chat["chat_template"]
    return any(
        tag in template or len(tokenizer.encode_prompt(tag)) == 1
        for tag in (OPENING_TAG, CLOSING_TAG)
    )


def without_thinking(reply: str) -> str:
    """Return a whole reply without the block of thinking that it may start with."""
    if CLOSING_TAG not in reply:
        return reply
    return ReplySplitter(Thinking.POSSIBLE).add(reply, is_last=True)[1]


class _Place(Enum):
    START = auto()
    THINKING = auto()
    BEFORE_ANSWER = auto()
    ANSWER = auto()


class ReplySplitter:
    """Splits a reply as it arrives. The result does not depend on where its parts end.

    Only a block that starts the reply is thinking. Its tags and the space around them are dropped.
    """

    def __init__(self, thinking: Thinking) -> None:
        starts = {Thinking.NEVER: _Place.ANSWER, Thinking.OPEN: _Place.THINKING}
        self._place = starts.get(thinking, _Place.START)
        self._held = ""  # what may turn out to be a tag, or the space before one
        self._has_thought = False

    @property
    def is_answering(self) -> bool:
        """Whether all further text belongs to the answer."""
        return self._place is _Place.ANSWER

    def add(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """Return the new thinking and the new answer. With `is_last`, hold nothing back."""
        text, self._held, thinking = self._held + text, "", ""
        if self._place is _Place.START:
            text = self._read_start(text, is_last)
        if self._place is _Place.THINKING:
            thinking, text = self._read_thinking(text, is_last)
        if self._place is _Place.BEFORE_ANSWER and (text := text.lstrip()):
            self._place = _Place.ANSWER
        return thinking, text

    def _read_start(self, text: str, is_last: bool) -> str:
        """Decide whether the reply opens a block, and return the text that is left."""
        start = text.lstrip()
        if start.startswith(OPENING_TAG):
            self._place = _Place.THINKING
            return start.removeprefix(OPENING_TAG)
        if OPENING_TAG.startswith(start) and not is_last:
            self._held = text
            return ""
        self._place = _Place.ANSWER
        return text

    def _read_thinking(self, text: str, is_last: bool) -> tuple[str, str]:
        """Return the thinking that is safe to show, and any text after its end."""
        if not self._has_thought:
            text = text.lstrip()
        thinking, tag, rest = text.partition(CLOSING_TAG)
        if tag:
            self._place = _Place.BEFORE_ANSWER
        if tag or is_last:
            return thinking.rstrip(), rest
        last_tag = text.rfind(CLOSING_TAG[0])
        if last_tag >= 0 and CLOSING_TAG.startswith(text[last_tag:]):
            thinking = text[:last_tag]
        thinking = thinking.rstrip()
        self._held = text[len(thinking) :]
        self._has_thought |= bool(thinking)
        return thinking, ""

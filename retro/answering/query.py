"""What to search for, given a conversation."""

from collections.abc import Sequence
from typing import NamedTuple

from retro.tokenizer.template import Message

_EARLIER_MESSAGES = 4
_MOST_REPLY_CHARACTERS = 160  # a longer reply would only find the passage that it came from
_MOST_CHARACTERS = 1 << 12


class Query(NamedTuple):
    """The arguments of `Database.search` for the last question of a conversation."""

    text: str
    conversation: str

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "Query":
        asked = [number for number, x in enumerate(messages) if x["role"] == "user"]
        if not asked:
            return cls("", "")
        earlier = [
            x["content"]
            for x in messages[: asked[-1]][-_EARLIER_MESSAGES:]
            if x["role"] == "user"
            or (x["role"] == "assistant" and len(x["content"]) <= _MOST_REPLY_CHARACTERS)
        ]
        return cls(_shortened(messages[asked[-1]]["content"]), _shortened("\n".join(earlier)))


def _shortened(text: str) -> str:
    """Keep both ends of a long text, as a question stands before or after what is pasted in."""
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}\n{text[-half:]}"

"""Conversations as tokens, by a Hugging Face tokenizer's chat template."""

import datetime
import re
import secrets
from collections.abc import Iterable, Mapping

from retro.errors import import_extra
from retro.tokenizer.base import Tokenizer
from retro.tokenizer.huggingface import HuggingFaceTokenizer
from retro.tokenizer.template import ChatTemplate, Message


class ChatEncoder:
    """Encodes a chat as transformers would, except that a message can hold no special token.

    Spellings of special tokens in the messages are escaped while the template is rendered. Those
    that are then in the text are the template's own, and are replaced by secret markers. The
    escapes are undone, and only the markers are encoded as special tokens.
    """

    def __init__(self, tokenizer: Tokenizer, today: datetime.date | None = None) -> None:
        assert isinstance(tokenizer, HuggingFaceTokenizer), "no other kind has a template"
        tokenizers = import_extra("tokenizers", "hf")
        self.template = ChatTemplate(tokenizer, today)
        self._model = model = tokenizer.new_prompt_model()
        model.encode_special_tokens = True

        added = model.get_added_tokens_decoder()
        # The token after a reply, which a model's own list of end tokens may lack.
        ending = tokenizer.encode_prompt(self.template.after_reply())
        ends = (n for n in ending if n in added and added[n].content.strip())
        self.end_of_turn: int | None = next(ends, None)

        special = {n: x for n, x in added.items() if x.special}
        secret = secrets.token_hex(16)
        self._markers = {x.content: f"<{secret}:{n}>" for n, x in special.items()}
        self._escapes = {x.content: f"[{secret}:{n}]" for n, x in special.items()}
        self._unescapes = {escape: spelling for spelling, escape in self._escapes.items()}
        model.add_tokens(
            [
                tokenizers.AddedToken(
                    self._markers[x.content],
                    lstrip=x.lstrip,
                    rstrip=x.rstrip,
                    normalized=x.normalized,
                )
                for x in special.values()
            ]
        )
        self._id_by_marker_id = {
            model.token_to_id(self._markers[x.content]): n for n, x in special.items()
        }

    def encode(self, messages: Iterable[Message], think: bool | None = None) -> list[int]:
        """Return the ids of `messages`, followed by those that open the answer."""
        answers = map(self.template.answer_only, messages)  # first, as the tags may be special
        escaped = [
            {key: _replace_all(text, self._escapes) for key, text in x.items()} for x in answers
        ]
        text = _replace_all(self.template.render(escaped, think), self._markers)
        text = _replace_all(text, self._unescapes)
        ids = self._model.encode(text, add_special_tokens=False).ids
        return [self._id_by_marker_id.get(token, token) for token in ids]


def _replace_all(text: str, spellings: Mapping[str, str]) -> str:
    """Replace each key of `spellings` by its value, in one pass that prefers the longest."""
    found = sorted((old for old in spellings if old in text), key=len, reverse=True)
    if not found:
        return text
    return re.sub("|".join(map(re.escape, found)), lambda match: spellings[match[0]], text)

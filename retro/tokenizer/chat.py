"""Conversations as tokens, by a Hugging Face tokenizer's chat template."""

import re
import secrets
from collections.abc import Iterable, Mapping

from retro.errors import RetroError, import_extra, one_line
from retro.tokenizer.base import Tokenizer
from retro.tokenizer.huggingface import HuggingFaceTokenizer


class ChatEncoder:
    """Encodes a chat as transformers would, except that a message can hold no special token.

    Spellings of special tokens in the messages are escaped while the template is rendered. Those
    that are then in the text are the template's own, and are replaced by secret markers. The
    escapes are undone, and only the markers are encoded as special tokens.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.chat is not None, "only a tokenizer with a template can chat"
        assert isinstance(tokenizer, HuggingFaceTokenizer), "no other kind has a template"
        tokenizers = import_extra("tokenizers", "hf")
        templates = import_extra("transformers.utils.chat_template_utils", "hf")
        self._render = templates.render_jinja_template  # in Jinja's sandbox
        self._settings = tokenizer.chat
        self._model = model = tokenizer.new_prompt_model()
        model.encode_special_tokens = True

        special = {n: x for n, x in model.get_added_tokens_decoder().items() if x.special}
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

    def encode(self, messages: Iterable[Mapping[str, str]]) -> list[int]:
        """Return the ids of `messages`, followed by those that open the answer."""
        escaped = [
            {key: _replace_all(text, self._escapes) for key, text in x.items()} for x in messages
        ]
        try:
            (text,), _ = self._render([escaped], add_generation_prompt=True, **self._settings)
        except Exception as error:  # a template may raise anything
            raise RetroError(
                f"the model's chat template refused these messages ({one_line(error)})"
            ) from error
        text = _replace_all(text, self._markers)
        text = _replace_all(text, self._unescapes)
        ids = self._model.encode(text, add_special_tokens=False).ids
        return [self._id_by_marker_id.get(token, token) for token in ids]


def _replace_all(text: str, spellings: Mapping[str, str]) -> str:
    """Replace each key of `spellings` by its value, in one pass that prefers the longest."""
    found = sorted((old for old in spellings if old in text), key=len, reverse=True)
    if not found:
        return text
    return re.sub("|".join(map(re.escape, found)), lambda match: spellings[match[0]], text)

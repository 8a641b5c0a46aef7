"""Conversations as tokens, by a Hugging Face tokenizer's chat template."""

import re
import secrets
from collections.abc import Iterable, Mapping

from retro.errors import RetroError, import_extra, one_line
from retro.tokenizer.base import Tokenizer
from retro.tokenizer.huggingface import HuggingFaceTokenizer


class ChatEncoder:
    """Gives the ids that transformers would, except that a message can hold no special token.

    The template's own special tokens are respelt with a secret mark, and only those are parsed.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.chat is not None, "only a tokenizer with a template can chat"
        assert isinstance(tokenizer, HuggingFaceTokenizer), "no other kind has a template"
        tokenizers = import_extra("tokenizers", "hf")
        templates = import_extra("transformers.utils.chat_template_utils", "hf")
        self._render, self._settings = templates.render_jinja_template, tokenizer.chat  # sandboxed
        self._model = model = tokenizer.new_prompt_model()
        model.encode_special_tokens = True

        special = {n: x for n, x in model.get_added_tokens_decoder().items() if x.special}
        secret = secrets.token_hex(16)
        self._marked = {x.content: f"<{secret}:{n}>" for n, x in special.items()}
        self._hidden = {x.content: f"[{secret}:{n}]" for n, x in special.items()}
        self._restored = {hidden: spelling for spelling, hidden in self._hidden.items()}
        model.add_tokens(
            [
                tokenizers.AddedToken(
                    self._marked[x.content],
                    lstrip=x.lstrip,
                    rstrip=x.rstrip,
                    normalized=x.normalized,
                )
                for x in special.values()
            ]
        )
        self._real_ids = {model.token_to_id(self._marked[x.content]): n for n, x in special.items()}

    def encode(self, messages: Iterable[Mapping[str, str]]) -> list[int]:
        """`messages`, each with a `role` and `content`, and the opening of the answer."""
        safe = [{key: _respelt(text, self._hidden) for key, text in x.items()} for x in messages]
        try:
            (text,), _ = self._render([safe], add_generation_prompt=True, **self._settings)
        except Exception as error:  # a template may raise anything
            raise RetroError(
                f"the model's chat template refused these messages ({one_line(error)})"
            ) from error
        text = _respelt(_respelt(text, self._marked), self._restored)
        ids = self._model.encode(text, add_special_tokens=False).ids
        return [self._real_ids.get(token, token) for token in ids]


def _respelt(text: str, spellings: Mapping[str, str]) -> str:
    found = sorted((old for old in spellings if old in text), key=len, reverse=True)
    if not found:
        return text
    return re.sub("|".join(map(re.escape, found)), lambda match: spellings[match[0]], text)

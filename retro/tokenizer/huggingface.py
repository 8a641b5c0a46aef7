"""Tokenizers in the format of Hugging Face's `tokenizers`."""

import json
import re
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

from retro.errors import import_extra
from retro.tokenizer.base import NO_PAD_ID, SPACE_MARK, Tokenizer
from retro.tokenizer.windows import encode_in_windows

PROMPT_RULES = ("added_tokens", "normalizer", "pre_tokenizer", "post_processor")
_WINDOW = 1 << 16  # characters
# Releases of transformers differ at the edges, such as in runs of spaces, but not on this.
_PROSE = "The Ferry LEAVES at noon, and it's 2048 m to the café (Москва, 東京).\nIs that far?"


class HuggingFaceTokenizer(Tokenizer):
    file_name = "tokenizer.json"

    def __init__(self, serialized: bytes, eos_id: int, pad_id: int) -> None:
        self._model = _parsed(serialized.decode())
        self._model.encode_special_tokens = True
        super().__init__(serialized, self._model.get_vocab_size(), eos_id, pad_id)

    @classmethod
    def from_gpt2_files(cls, vocabulary: bytes, merges: bytes) -> "HuggingFaceTokenizer":
        """Build GPT-2's kind of tokenizer from what its `vocab.json` and `merges.txt` hold."""
        ids = json.loads(vocabulary)
        lines = merges.decode("utf-8-sig").splitlines()
        pairs = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
        model = import_extra("tokenizers", "hf").ByteLevelBPETokenizer(ids, pairs)
        return cls(model.to_str().encode(), ids["<|endoftext|>"], NO_PAD_ID)

    def encodes_like(self, other: Tokenizer) -> bool:
        """Whether both have the same tokens and merges, and split plain prose alike.

        Their files may differ, as transformers rewrites the rules whenever it saves a tokenizer.
        """
        if super().encodes_like(other):
            return True
        if not isinstance(other, HuggingFaceTokenizer):
            return False
        ours, theirs = (
            (x._model.get_vocab(), _merges(x._model), x.encode(_PROSE)) for x in (self, other)
        )
        return ours == theirs

    @property
    def bos_id(self) -> int | None:
        """The token that transformers would put before a text, if any."""
        first, *_ = self._prompt_model.encode("a").ids or [None]
        return None if [first] == self.encode_prompt("a")[:1] else first

    def encode_lazily(self, text: str) -> Iterable[int]:
        return encode_in_windows(partial(_ids, self._model), text, _WINDOW)

    def encode_prompt(self, text: str) -> list[int]:
        return list(encode_in_windows(partial(_ids, self._prompt_model), text, _WINDOW))

    def new_prompt_model(self) -> Any:
        """Build the `tokenizers.Tokenizer` that transformers reads a prompt with."""
        return _parsed(json.dumps(json.loads(self.serialized) | (self.prompt_rules or {})))

    @cached_property
    def _prompt_model(self) -> Any:
        return self.new_prompt_model()

    def decode_plain(self, ids: list[int]) -> str:
        return str(self._model.decode(ids, skip_special_tokens=False))

    def byte_lengths(self) -> list[int]:
        one_character_per_byte = "ByteLevel" in repr(self._model.decoder)

        def length(token: int) -> int:
            piece = self._model.id_to_token(token) or ""
            if token in (self.eos_id, self.pad_id):
                return 0
            if one_character_per_byte:
                return len(piece)
            if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
                return 1
            return len(piece.replace(SPACE_MARK, " ").encode())

        return [length(token) for token in range(self.vocab_size)]


def _parsed(serialized: str) -> Any:
    model = import_extra("tokenizers", "hf").Tokenizer.from_str(serialized)
    model.no_padding()
    model.no_truncation()
    return model


def _ids(model: Any, text: str) -> list[int]:
    return model.encode(text, add_special_tokens=False).ids


def _merges(model: Any) -> object:
    return json.loads(model.to_str())["model"].get("merges")

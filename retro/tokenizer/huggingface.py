"""Tokenizers in the format of Hugging Face's `tokenizers`."""

import json
import re

from retro.errors import RetroError, import_extra, require
from retro.tokenizer.base import NO_PAD_ID, SPACE_MARK, Tokenizer


class HuggingFaceTokenizer(Tokenizer):
    file_name = "tokenizer.json"

    def __init__(self, serialized: bytes, eos_id: int, pad_id: int) -> None:
        self._model = import_extra("tokenizers", "hf").Tokenizer.from_str(serialized.decode())
        self._model.encode_special_tokens = True
        self._model.no_padding()
        self._model.no_truncation()
        super().__init__(serialized, self._model.get_vocab_size(), eos_id, pad_id)

    @classmethod
    def from_pretrained(cls, name: str) -> "HuggingFaceTokenizer":
        """Load from a name on the hub, or from a folder that transformers saved."""
        transformers = import_extra("transformers", "hf")
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            serialized = loaded.backend_tokenizer.to_str().encode()
        except Exception as error:  # the hub client and the parsers share no base class
            raise RetroError(
                f"cannot load a tokenizer from {name} ({type(error).__name__}); give a "
                "SentencePiece file, a database or model folder, or a Hugging Face name"
            ) from error
        require(
            loaded.eos_token_id is not None,
            f"the tokenizer {name} has no end-of-text token; use that of a generative model",
        )
        pad_id = NO_PAD_ID if loaded.pad_token_id is None else loaded.pad_token_id
        tokenizer, template = cls(serialized, loaded.eos_token_id, pad_id), loaded.chat_template
        if template := template.get("default") if isinstance(template, dict) else template:
            tokenizer.chat = {**loaded.special_tokens_map, "chat_template": template}
        return tokenizer

    @classmethod
    def from_gpt2_files(cls, vocabulary: bytes, merges: bytes) -> "HuggingFaceTokenizer":
        """Build GPT-2's kind of tokenizer from what its `vocab.json` and `merges.txt` hold."""
        ids = json.loads(vocabulary)
        lines = merges.decode("utf-8-sig").splitlines()
        pairs = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
        model = import_extra("tokenizers", "hf").ByteLevelBPETokenizer(ids, pairs)
        return cls(model.to_str().encode(), ids["<|endoftext|>"], NO_PAD_ID)

    def encodes_like(self, other: Tokenizer) -> bool:
        """A saved copy also records how its owner last padded and truncated, which is no matter."""
        if super().encodes_like(other):
            return True
        return isinstance(other, HuggingFaceTokenizer) and self._rules() == other._rules()

    def _rules(self) -> list[object]:
        parts = json.loads(self._model.to_str())
        added = {token["id"]: token["content"] for token in parts["added_tokens"]}
        return [added, *(parts[name] for name in ("normalizer", "pre_tokenizer", "model"))]

    @property
    def bos_id(self) -> int | None:
        """The token that transformers would put before a text, if any."""
        first, *_ = self._model.encode("a").ids or [None]
        return None if [first] == self.encode("a")[:1] else first

    def encode(self, text: str) -> list[int]:
        return list(self._model.encode(text, add_special_tokens=False).ids)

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

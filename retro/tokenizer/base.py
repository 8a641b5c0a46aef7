"""What every tokenizer offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from retro.errors import require
from retro.storage import Format, fingerprint, replacing

TOKENIZER_FORMAT = Format("tokenizer", "retro_tokenizer.json", 1, made_by="`retro.prepare`")
NO_PAD_ID = -1
NO_EOS_ID = -2  # for imported tokens or weights whose end-of-text token is not known
SPACE_MARK = "\u2581"  # how SentencePiece spells a space


class Tokenizer(ABC):
    """Encoding adds no special token, and the spelling of one in the text stays text."""

    file_name: ClassVar[str]
    # A chat template, as `chat_template`, and the special tokens that it may name.
    chat: dict[str, str] | None = None
    # The parts of tokenizer.json that transformers replaces, as it did when this was loaded.
    prompt_rules: dict[str, Any] | None = None

    def __init__(self, serialized: bytes, vocab_size: int, eos_id: int, pad_id: int) -> None:
        self.serialized = serialized
        self.vocab_size = vocab_size
        self.eos_id = eos_id
        # Some tokenizers pad with their end-of-text token, which must not be masked.
        self.pad_id = NO_PAD_ID if pad_id == eos_id else pad_id

    @abstractmethod
    def encode_lazily(self, text: str) -> Iterable[int]:
        """Give the ids of `text` a few at a time, as a list would take 40 bytes for each."""

    def encode(self, text: str) -> list[int]:
        return list(self.encode_lazily(text))

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a raw prompt, which may spell special tokens if it is for a Hugging Face model."""
        return self.encode(text)

    def pieces(self, text: str) -> Iterable[str]:
        """Parts of `text` that can be encoded apart, with the same result."""
        return [text]

    @abstractmethod
    def decode_plain(self, ids: list[int]) -> str:
        """As `decode`, for ids that all have text."""

    @abstractmethod
    def byte_lengths(self) -> Sequence[int]:
        """How many bytes of UTF-8 text each id stands for."""

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Padding and end-of-text have none."""
        tokens = ids if isinstance(ids, np.ndarray) else np.fromiter(ids, np.int64)
        return self.decode_plain(tokens[self.has_text(tokens)].tolist())

    def decode_excerpt(self, ids: Iterable[int]) -> str:
        """Decode ids that were cut from a text, without the parts of characters at their ends."""
        return self.decode(ids).strip("\ufffd")

    def has_text(self, ids: Any) -> Any:
        """For an id, or for each of an array's."""
        return (ids >= 0) & (ids < self.vocab_size) & (ids != self.pad_id) & (ids != self.eos_id)

    def chatting_like(self, other: "Tokenizer | None") -> Self:
        """Return this tokenizer with any chat template and prompt rules that `other` has."""
        if other is None:
            return self
        chat, rules = other.chat or self.chat, other.prompt_rules or self.prompt_rules
        if (chat, rules) == (self.chat, self.prompt_rules):
            return self
        result = self._rebuilt(self.eos_id, self.pad_id)
        result.chat, result.prompt_rules = chat, rules
        return result

    def with_ids(self, eos_id: int | None, pad_id: int | None) -> Self:
        """With other special tokens. One that pads from outside the vocabulary is no token."""
        if eos_id is not None:
            require(
                0 <= eos_id < self.vocab_size,
                f"`eos_id` is {eos_id}; it must be from 0 to {self.vocab_size - 1}",
            )
        if pad_id is None:
            pad_id = self.pad_id
        elif not 0 <= pad_id < self.vocab_size:
            pad_id = NO_PAD_ID
        eos_id = self.eos_id if eos_id is None else eos_id
        return self._rebuilt(eos_id, pad_id).chatting_like(self)

    def _rebuilt(self, eos_id: int, pad_id: int) -> Self:
        build: Callable[..., Self] = type(self)
        return build(self.serialized, eos_id, pad_id)

    def encodes_like(self, other: "Tokenizer") -> bool:
        return self.fingerprint == other.fingerprint

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.serialized, self.eos_id, self.pad_id)

    def save(self, folder: Path) -> None:
        with replacing(folder / self.file_name) as partial:
            partial.write_bytes(self.serialized)
        manifest: dict[str, object] = {
            "file": self.file_name,
            "eos_id": self.eos_id,
            "pad_id": self.pad_id,
        }
        manifest |= {"chat": self.chat} if self.chat else {}
        manifest |= {"prompt_rules": self.prompt_rules} if self.prompt_rules else {}
        TOKENIZER_FORMAT.write(folder, {**manifest, "fingerprint": self.fingerprint})


class IdTokenizer(Tokenizer):
    """Its text is the ids themselves, with a space before each."""

    file_name = "tokenizer.size"

    def __init__(self, serialized: bytes, eos_id: int, pad_id: int) -> None:
        super().__init__(serialized, int(serialized), eos_id, pad_id)

    @classmethod
    def of_size(cls, vocab_size: int) -> "IdTokenizer":
        return cls(str(vocab_size).encode(), NO_EOS_ID, NO_PAD_ID)

    def encode_lazily(self, text: str) -> list[int]:
        words = text.split()
        require(
            all(w.isdecimal() and len(w) < 10 and int(w) < self.vocab_size for w in words),
            f"these tokens came without a tokenizer, so text is ids below {self.vocab_size} such "
            "as '5 12 7'; for words, run retro convert again with `tokenizer`",
        )
        return [int(word) for word in words]

    def decode_plain(self, ids: list[int]) -> str:
        return "".join(f" {token}" for token in ids)

    def byte_lengths(self) -> list[int]:
        return [0] * self.vocab_size  # not known, which leaves bits per byte undefined

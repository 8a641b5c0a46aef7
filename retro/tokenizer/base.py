"""The interface of all tokenizers, and a stand-in for tokens that came without one."""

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
    """Turns text into ids and back.

    Encoding adds no special token, and the spelling of one in the text stays text.
    """

    file_name: ClassVar[str]
    # A chat template, as `chat_template`, and the special tokens that it may name.
    chat: dict[str, str] | None = None
    # The parts of tokenizer.json that transformers overrides, as it set them when this was loaded.
    # Prompts are encoded with these, and documents with the published ones.
    prompt_rules: dict[str, Any] | None = None

    def __init__(self, serialized: bytes, vocab_size: int, eos_id: int, pad_id: int) -> None:
        self.serialized = serialized
        self.vocab_size = vocab_size
        self.eos_id = eos_id
        # Some tokenizers pad with their end-of-text token, which must not be masked.
        self.pad_id = NO_PAD_ID if pad_id == eos_id else pad_id

    @property
    def least_model_vocab_size(self) -> int:
        """The number of ids that a model must have to read any text with this tokenizer."""
        return self.vocab_size

    @abstractmethod
    def encode_lazily(self, text: str) -> Iterable[int]:
        """Return the ids of `text` as an iterable, since a list would take 40 bytes for each."""

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`."""
        return list(self.encode_lazily(text))

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a raw prompt, which may spell special tokens if it is for a Hugging Face model."""
        return self.encode(text)

    def split_text(self, text: str) -> Iterable[str]:
        """Split `text` into strings that can be encoded separately, with the same ids."""
        return [text]

    @abstractmethod
    def decode_plain(self, ids: list[int]) -> str:
        """Return the text of `ids`, all of which must pass `has_text`."""

    @abstractmethod
    def byte_lengths(self) -> Sequence[int]:
        """Return how many bytes of UTF-8 text each id stands for."""

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`. Padding and end-of-text have none."""
        tokens = ids if isinstance(ids, np.ndarray) else np.fromiter(ids, np.int64)
        return self.decode_plain(tokens[self.has_text(tokens)].tolist())

    def decode_excerpt(self, ids: Iterable[int]) -> str:
        """Decode ids that were cut from a text, without the parts of characters at their ends."""
        return self.decode(ids).strip("\ufffd")

    def has_text(self, ids: Any) -> Any:
        """Return whether an id, or each id of an array, stands for any text."""
        return (ids >= 0) & (ids < self.vocab_size) & (ids != self.pad_id) & (ids != self.eos_id)

    def with_chat_from(self, other: "Tokenizer | None") -> Self:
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
        """Return a copy with other special ids. None keeps an id as it is.

        A `pad_id` outside the vocabulary means that no token pads.
        """
        if eos_id is None:
            eos_id = self.eos_id
        else:
            require(
                0 <= eos_id < self.vocab_size,
                f"`eos_id` is {eos_id}; it must be from 0 to {self.vocab_size - 1}",
            )
        if pad_id is None:
            pad_id = self.pad_id
        elif not 0 <= pad_id < self.vocab_size:
            pad_id = NO_PAD_ID
        return self._rebuilt(eos_id, pad_id).with_chat_from(self)

    def _rebuilt(self, eos_id: int, pad_id: int) -> Self:
        build: Callable[..., Self] = type(self)
        return build(self.serialized, eos_id, pad_id)

    def encodes_like(self, other: "Tokenizer") -> bool:
        """Return whether ids mean the same to both tokenizers."""
        return self.fingerprint == other.fingerprint

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the tokenizer's file and its special ids."""
        return fingerprint(self.serialized, self.eos_id, self.pad_id)

    def save(self, folder: Path) -> None:
        """Write the tokenizer's file and its manifest into `folder`."""
        with replacing(folder / self.file_name) as partial:
            partial.write_bytes(self.serialized)
        manifest: dict[str, object] = {
            "file": self.file_name,
            "eos_id": self.eos_id,
            "pad_id": self.pad_id,
        }
        if self.chat:
            manifest["chat"] = self.chat
        if self.prompt_rules:
            manifest["prompt_rules"] = self.prompt_rules
        TOKENIZER_FORMAT.write(folder, {**manifest, "fingerprint": self.fingerprint})


class IdTokenizer(Tokenizer):
    """A stand-in whose text is the ids themselves, with a space before each."""

    file_name = "tokenizer.size"

    def __init__(self, serialized: bytes, eos_id: int, pad_id: int) -> None:
        super().__init__(serialized, int(serialized), eos_id, pad_id)

    @classmethod
    def of_size(cls, vocab_size: int) -> "IdTokenizer":
        """Build one for `vocab_size` ids, none of which is special."""
        return cls(str(vocab_size).encode(), NO_EOS_ID, NO_PAD_ID)

    def encode_lazily(self, text: str) -> list[int]:
        numbers = text.split()
        require(
            all(x.isdecimal() and len(x) < 10 and int(x) < self.vocab_size for x in numbers),
            f"these tokens came without a tokenizer, so text is ids below {self.vocab_size} such "
            "as '5 12 7'; for words, run retro convert again with `tokenizer`",
        )
        return [int(number) for number in numbers]

    def decode_plain(self, ids: list[int]) -> str:
        return "".join(f" {token}" for token in ids)

    def byte_lengths(self) -> list[int]:
        return [0] * self.vocab_size  # not known, which leaves bits per byte undefined

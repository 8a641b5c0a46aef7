"""A stand-in for imported tokens whose tokenizer is not known."""

from retro.errors import require
from retro.tokenizer.base import NO_EOS_ID, NO_PAD_ID, Tokenizer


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
            "as '5 12 7'; for words, run retro convert again with --tokenizer",
        )
        return [int(word) for word in words]

    def decode_plain(self, ids: list[int]) -> str:
        return "".join(f" {token}" for token in ids)

    def byte_lengths(self) -> list[int]:
        return [0] * self.vocab_size  # not known, which leaves bits per byte undefined

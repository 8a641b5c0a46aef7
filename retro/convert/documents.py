"""The documents of a token file, without their padding, as our token store takes them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from retro.convert.token_files import TokenFile
from retro.data.arrays import ABSENT, Array
from retro.data.segments import EncodedDocument, token_type
from retro.data.spool import count_held_out, text_digest
from retro.errors import RetroError, require
from retro.tokenizer import Tokenizer
from retro.tokenizer.ids import IdTokenizer

_TOKENS_PER_PASS = 1 << 22


def padding_of(file: TokenFile, given: int | None) -> int:
    """The pad id of a retrieval data set. No field holds it, but every document ends with it."""
    last = np.unique(file.last_tokens())
    require(
        given is not None or len(last) == 1,
        f"the documents of {file.prefix} end with different tokens; give --pad-id",
    )
    require(
        given is None or given in last,
        f"--pad-id is {given}, but {file.prefix} is padded with {last[0]:.0f}; give that",
    )
    return int(last[0]) if given is None else given


@dataclass(frozen=True)
class Documents:
    """Those that have tokens. `numbers` are theirs in `file`, and `lengths` leave out padding."""

    file: TokenFile
    numbers: Array
    lengths: Array

    @classmethod
    def of(cls, file: TokenFile, pad_id: int | None, eos_id: int) -> "Documents":
        lengths = file.sizes.astype(np.int64)
        if size := file.chunk_size:
            # Where end-of-text is what pads, the first one is the document's own.
            kept = int(pad_id == eos_id)
            ends, step = file.pointers // file.tokens.itemsize + lengths, _TOKENS_PER_PASS // size
            for start in range(0, len(ends), step):
                rows = slice(start, start + step)
                backwards = file.tokens.take(
                    ends[rows, None] - 1 - np.arange(size + kept), mode="clip"
                )
                padding = (backwards == pad_id).cumprod(axis=1).sum(axis=1)
                lengths[rows] -= (np.minimum(padding, lengths[rows]) - kept).clip(min=0)
        numbers = np.flatnonzero(lengths)
        require(len(numbers), f"{file.prefix} holds no tokens; give a data set that has some")
        return cls(file, numbers, lengths[numbers])

    def __len__(self) -> int:
        return len(self.numbers)

    def split(self, fraction: float) -> tuple["Documents", "Documents"]:
        """As NeMo and Megatron do, hold out the last documents."""
        kept = len(self) - count_held_out(len(self), fraction)
        parts = slice(kept), slice(kept, None)
        train, validation = (Documents(self.file, self.numbers[p], self.lengths[p]) for p in parts)
        return train, validation

    def encoded(
        self, tokenizer: Tokenizer, id_prefix: str, rows: slice
    ) -> Iterator[EncodedDocument]:
        prefix, has_text = self.file.prefix, not isinstance(tokenizer, IdTokenizer)
        for number, length in zip(
            self.numbers[rows].tolist(), self.lengths[rows].tolist(), strict=True
        ):
            tokens = self.file.document(number)[:length]
            is_valid = (tokens >= 0) & (tokens < tokenizer.vocab_size) & (tokens == tokens // 1)
            if not is_valid.all():
                raise RetroError(
                    f"document {number} of {prefix} has the id {tokens[is_valid.argmin()]}, "
                    f"outside the vocabulary of {tokenizer.vocab_size}; give the --tokenizer or "
                    "--vocab-size that it was made with"
                )
            tokens = tokens.astype(token_type(tokenizer))
            # The digest lets the same document be known when it is later given as text.
            digest = text_digest(tokenizer.decode(tokens) if has_text else tokens.tobytes().hex())
            yield f"{id_prefix}{prefix.name}:{number}", digest, tokens

    def places(self, chunks: Array) -> Array:
        """Where the file's `chunks` [...] lie among these documents: [..., 2], or `ABSENT`."""
        numbers, offsets = self.file.places(chunks.clip(min=0))
        ours = self.numbers.searchsorted(numbers).clip(max=len(self) - 1)
        has_tokens = (
            (chunks >= 0) & (self.numbers[ours] == numbers) & (offsets < self.lengths[ours])
        )
        return np.where(has_tokens[..., None], np.stack([ours, offsets], axis=-1), ABSENT)

    def chunks_at(self, places: Array) -> Array:
        """The inverse of `places`."""
        return self.file.chunks_at(self.numbers[places[..., 0]], places[..., 1])

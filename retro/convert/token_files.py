"""Reading NeMo's retrieval data sets and Megatron's token files, each a `.bin` and an `.idx`."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from retro.errors import RetroError, require
from retro.store.arrays import ABSENT, Array
from retro.store.segments import EncodedDocument, token_type
from retro.store.spool import count_held_out, text_digest
from retro.tokenizer import Tokenizer
from retro.tokenizer.base import IdTokenizer

RETRIEVAL_MAGIC, MEGATRON_MAGIC, MAP_MAGIC = b"MMIDRET\0\0", b"MMIDIDX\0\0", b"KNNRETM\0\0"
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f8", 8: "<u2"}
_CHUNKS_PER_PASS = 1 << 22
_TOKENS_PER_PASS = 1 << 22


class IndexFile:
    """A mapped file that is read from front to back: a magic number, a header, then arrays."""

    def __init__(self, path: Path) -> None:
        require(path.is_file(), f"{path} does not exist; check the path")
        self.path, self._bytes, self._position = path, _mapped(path), len(MAP_MAGIC)
        self.magic = self._bytes[: self._position].tobytes()

    def check(self, holds: object, fault: str) -> None:
        """Refuse the file as damaged by `fault`, unless `holds`."""
        require(holds, f"{self.path} is damaged: {fault}; copy or build it again")

    def header(self, layout: str) -> tuple[int, ...]:
        """Read the `struct` fields `layout`. Check the first, the version, and return the rest."""
        version, *fields = struct.unpack(
            layout, self.array("u1", struct.calcsize(layout)).tobytes()
        )
        require(version == 1, f"{self.path} has format version {version}; only 1 can be read")
        return tuple(fields)

    def array(self, dtype: str, count: int) -> Array:
        """Read the next `count` values."""
        start, end = self._position, self._position + count * np.dtype(dtype).itemsize
        self.check(end <= len(self._bytes), "it ends before all that its header lists")
        self._position = end
        return self._bytes[start:end].view(dtype)


def _mapped(path: Path) -> Array:
    if not path.stat().st_size:
        return np.zeros(0, np.uint8)
    return np.asarray(np.memmap(path, np.uint8, mode="r"))


@dataclass(frozen=True)
class TokenFile:
    """Documents as they are stored. In a retrieval data set they are padded to whole chunks."""

    prefix: Path
    tokens: Array  # all of the `.bin`
    pointers: Array  # [documents]: where each starts, in bytes
    sizes: Array  # [documents], in tokens
    chunk_size: int | None = None  # None in Megatron's format, as are the chunks
    chunk_pointers: Any = None  # [chunks], ascending. Chunks may overlap
    has_continuations: bool = False  # whether m more pad tokens follow each document

    @classmethod
    def open(cls, name: Path) -> "TokenFile":
        """Map a data set. `name` is either of its files, or the prefix that they share."""
        prefix = _prefix_of(name)
        index = IndexFile(Path(f"{prefix}.idx"))
        require(
            index.magic != MAP_MAGIC, f"{index.path} is a neighbour map; give it to `neighbors`"
        )
        require(
            index.magic in (RETRIEVAL_MAGIC, MEGATRON_MAGIC),
            f"{index.path} has the wrong magic number; give a NeMo retrieval data set (MMIDRET) or "
            "a memory-mapped Megatron token file (MMIDIDX)",
        )
        if index.magic == RETRIEVAL_MAGIC:
            return _read_retrieval(prefix, index)
        return _read_megatron(prefix, index)

    def document(self, number: int) -> Array:
        """Return a document's tokens, with any padding to a whole chunk."""
        start = self.pointers[number] // self.tokens.itemsize
        return self.tokens[start : start + self.sizes[number]]

    def places(self, chunks: Array) -> tuple[Array, Array]:
        """Return the documents of `chunks` [...], and their token offsets in those."""
        pointers = self.chunk_pointers[chunks]
        documents = self.pointers.searchsorted(pointers, side="right") - 1
        return documents, (pointers - self.pointers[documents]) // self.tokens.itemsize

    def chunks_at(self, documents: Array, offsets: Array) -> Array:
        """Return the chunks that start at `offsets` in `documents`."""
        pointers = self.pointers[documents] + offsets * self.tokens.itemsize
        chunks: Array = self.chunk_pointers.searchsorted(pointers, side="right") - 1
        return chunks

    def last_tokens(self) -> Array:
        """Return each document's last token, counting the padding that follows it."""
        ends = self.pointers // self.tokens.itemsize + self.sizes
        if self.has_continuations and self.chunk_size:
            ends = ends + self.chunk_size
        return self.tokens[ends - 1]


def names_token_file(name: Path) -> bool:
    """Return whether `name` is one of a data set's two files, or their prefix and no file."""
    if name.is_file():
        return name.suffix in (".bin", ".idx")
    return any(Path(f"{_prefix_of(name)}{suffix}").is_file() for suffix in (".bin", ".idx"))


def _prefix_of(name: Path) -> Path:
    is_one_file = name.suffix in (".bin", ".idx") and not Path(f"{name}.idx").exists()
    return name.with_suffix("") if is_one_file else name


def _data(prefix: Path, index: IndexFile, dtype: str, pointers: Array, sizes: Array) -> Array:
    """Map the `.bin`, and check that the runs at `pointers` lie in order within it."""
    index.check(dtype, "it names no known type of token")
    path = Path(f"{prefix}.bin")
    require(path.is_file(), f"{path} does not exist; put it beside {index.path.name}")
    require(len(sizes), f"{index.path} lists no documents; give a data set that has some")
    data, width = _mapped(path), np.dtype(dtype).itemsize
    index.check((sizes >= 0).all() and (pointers >= 0).all(), "it has negative sizes or offsets")
    lengths = sizes.astype(np.int64) * width
    if (pointers > len(data) - lengths).any():
        raise RetroError(
            f"{index.path} points past the end of {path.name}, which has {len(data):,} bytes; copy "
            "both files again"
        )
    in_order = (pointers[1:] >= (pointers + lengths)[:-1]).all()
    index.check(in_order and not (pointers % width).any(), "its documents overlap")
    return data[: len(data) // width * width].view(dtype)


def _read_retrieval(prefix: Path, index: IndexFile) -> TokenFile:
    """Read NeMo's retrieval data set, whose documents are padded to whole chunks."""
    # The stride is not needed, as each chunk's address is listed.
    _, code, documents, chunk_size, chunks, is_database = index.header("<IIBQQQB")
    sizes = index.array("<i4", documents)
    pointers, _, chunk_pointers = (index.array("<i8", n) for n in (documents, documents, chunks))
    index.check(
        0 < chunk_size < 1 << 31 and (sizes > 0).all() and not (sizes % chunk_size).any(),
        f"its documents are not whole chunks of {chunk_size}",
    )
    stored_sizes = sizes.astype(np.int64)
    if is_database:  # whose documents end with a chunk of padding, as the last one's continuation
        stored_sizes += chunk_size
    tokens = _data(prefix, index, _TOKEN_TYPES.get(code, ""), pointers, stored_sizes)
    # NumPy would copy an unaligned array on each search of it, so it is copied once.
    pointers, chunk_pointers = (np.require(x, requirements="A") for x in (pointers, chunk_pointers))
    file = TokenFile(prefix, tokens, pointers, sizes, chunk_size, chunk_pointers, bool(is_database))
    index.check(chunks >= sizes.sum() // chunk_size, "it lists too few chunks")
    for start in range(0, chunks, _CHUNKS_PER_PASS):
        numbers = np.arange(start, min(start + _CHUNKS_PER_PASS + 1, chunks))
        owners, offsets = file.places(numbers)
        index.check(
            ((owners >= 0) & (offsets <= sizes[owners] - chunk_size)).all(),
            "a chunk points past its document's data",
        )
        index.check((np.diff(chunk_pointers[numbers]) > 0).all(), "its chunks are out of order")
    return file


def _read_megatron(prefix: Path, index: IndexFile) -> TokenFile:
    """Read Megatron's token file, in which a document is a run of sequences, often sentences."""
    code, sequences, boundaries = index.header("<QBQQ")
    sizes, pointers = index.array("<i4", sequences), index.array("<i8", sequences)
    firsts = index.array("<i8", boundaries)
    tokens = _data(prefix, index, (_TOKEN_TYPES | {7: "<f4"}).get(code, ""), pointers, sizes)
    ends = pointers + sizes.astype(np.int64) * tokens.itemsize
    index.check((pointers[1:] == ends[:-1]).all(), "it leaves gaps between its sequences")
    index.check(((firsts >= 0) & (firsts <= sequences)).all(), "a document points past its data")
    # A writer that ended no document meant each sequence to be one.
    firsts = np.union1d(firsts, [0, sequences]) if boundaries > 1 else np.arange(sequences + 1)
    starts = pointers[firsts[:-1]]
    return TokenFile(prefix, tokens, starts, (ends[firsts[1:] - 1] - starts) // tokens.itemsize)


def padding_of(file: TokenFile, given: int | None) -> int:
    """Return a retrieval data set's pad id. No field holds it, but every document ends with it."""
    last = np.unique(file.last_tokens())
    require(
        given is not None or len(last) == 1,
        f"the documents of {file.prefix} end with different tokens; give `pad_id`",
    )
    require(
        given is None or given in last,
        f"`pad_id` is {given}, but {file.prefix} is padded with {last[0]:.0f}; give that",
    )
    return int(last[0]) if given is None else given


@dataclass(frozen=True)
class FileDocuments:
    """A file's documents that have tokens, with their `numbers` there and unpadded `lengths`."""

    file: TokenFile
    numbers: Array
    lengths: Array

    @classmethod
    def of(cls, file: TokenFile, pad_id: int | None, eos_id: int) -> "FileDocuments":
        """Find the documents of `file` that hold more than padding."""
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

    def split(self, fraction: float) -> tuple["FileDocuments", "FileDocuments"]:
        """Return the training and validation documents. As in NeMo, the last are held out."""
        kept = len(self) - count_held_out(len(self), fraction)
        train = FileDocuments(self.file, self.numbers[:kept], self.lengths[:kept])
        validation = FileDocuments(self.file, self.numbers[kept:], self.lengths[kept:])
        return train, validation

    def encoded(
        self, tokenizer: Tokenizer, id_prefix: str, rows: slice
    ) -> Iterator[EncodedDocument]:
        """Yield the documents `rows` as a segment stores them, refusing unknown token ids."""
        prefix, has_text = self.file.prefix, not isinstance(tokenizer, IdTokenizer)
        for number, length in zip(
            self.numbers[rows].tolist(), self.lengths[rows].tolist(), strict=True
        ):
            tokens = self.file.document(number)[:length]
            is_valid = (tokens >= 0) & (tokens < tokenizer.vocab_size) & (tokens == tokens // 1)
            if not is_valid.all():
                raise RetroError(
                    f"document {number} of {prefix} has the id {tokens[is_valid.argmin()]}, "
                    f"outside the vocabulary of {tokenizer.vocab_size}; give the `tokenizer` or "
                    "`vocab_size` that it was made with"
                )
            tokens = tokens.astype(token_type(tokenizer))
            # The digest lets the same document be known when it is later given as text.
            digest = text_digest(tokenizer.decode(tokens) if has_text else tokens.tobytes().hex())
            yield f"{id_prefix}{prefix.name}:{number}", digest, tokens

    def places(self, chunks: Array) -> Array:
        """Return the places [..., 2] of the file's `chunks` among these documents, or `ABSENT`."""
        numbers, offsets = self.file.places(chunks.clip(min=0))
        ours = self.numbers.searchsorted(numbers).clip(max=len(self) - 1)
        has_tokens = (
            (chunks >= 0) & (self.numbers[ours] == numbers) & (offsets < self.lengths[ours])
        )
        return np.where(has_tokens[..., None], np.stack([ours, offsets], axis=-1), ABSENT)

    def chunks_at(self, places: Array) -> Array:
        """Return the file's chunks at `places` [..., 2] among these documents."""
        return self.file.chunks_at(self.numbers[places[..., 0]], places[..., 1])

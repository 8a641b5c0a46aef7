"""The token store: documents as token ids, memory-mapped, in segments that never change."""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from retro.data.corpus import Document
from retro.data.spool import text_digest
from retro.errors import require
from retro.storage import Format, fingerprint, write_json
from retro.tokenizer import Tokenizer

Array = NDArray[Any]
EncodedDocument = tuple[str, int, Array]  # its id, the digest of its text, and its tokens
T = TypeVar("T")

SEGMENT_FORMAT = Format("token segment", "segment.json", 1, made_by="retro prepare")
SEGMENT_TOKENS = 1 << 24
ABSENT = -1  # in arrays of tokens, documents or chunks: nothing is here
_BATCH_CHARACTERS = 1 << 22


def map_array(path: Path) -> Array:
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


class Segment:
    """Whole documents one after another. Those that we tokenized end with end-of-text."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        manifest = SEGMENT_FORMAT.read(folder)
        with SEGMENT_FORMAT.reading(folder):
            self.fingerprint: str = manifest["fingerprint"]
            self.tokenizer: str = manifest["tokenizer"]
            self.tokens = map_array(folder / "tokens.npy")
            self.offsets = map_array(folder / "offsets.npy")
            self.digests = map_array(folder / "digests.npy")

    @cached_property
    def ids(self) -> list[str]:
        with SEGMENT_FORMAT.reading(self.folder):
            return list(json.loads((self.folder / "ids.json").read_bytes()))

    @classmethod
    def write(cls, folder: Path, documents: Sequence[EncodedDocument], tokenizer: str) -> "Segment":
        """`tokenizer` is a fingerprint."""
        ids, digests, tokens = zip(*documents, strict=True)
        arrays = {
            "tokens": np.concatenate(tokens),
            "offsets": np.cumsum([0, *map(len, tokens)], dtype=np.int64),
            "digests": np.array(digests, dtype=np.int64),
        }
        folder.mkdir(parents=True)
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array)
        write_json(folder / "ids.json", ids)
        content = fingerprint(ids, *(hashlib.sha256(a.data).digest() for a in arrays.values()))
        SEGMENT_FORMAT.write(folder, {"tokenizer": tokenizer, "fingerprint": content})
        return cls(folder)


def write_segments(
    folder: Path,
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    segment_tokens: int = SEGMENT_TOKENS,
) -> list[Segment]:
    """Tokenize `documents` into new segments, numbered on from those already in `folder`."""
    return write_encoded(folder, _encode(documents, tokenizer), tokenizer, segment_tokens)


def write_encoded(
    folder: Path,
    documents: Iterable[EncodedDocument],
    tokenizer: Tokenizer,
    segment_tokens: int = SEGMENT_TOKENS,
) -> list[Segment]:
    """As `write_segments`, for documents that are tokens already."""
    segments, remaining = [], iter(documents)
    while batch := _take(remaining, segment_tokens, lambda document: len(document[2])):
        number = max((int(path.name) for path in folder.glob("[0-9]*")), default=-1) + 1
        segments.append(Segment.write(folder / f"{number:06d}", batch, tokenizer.fingerprint))
    return segments


def token_type(tokenizer: Tokenizer) -> type[np.unsignedinteger]:
    return np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32


def _encode(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[EncodedDocument]:
    ending = [tokenizer.eos_id] if tokenizer.eos_id >= 0 else []

    def encode(document: Document) -> EncodedDocument:
        tokens = np.array([*tokenizer.encode(document.text), *ending], dtype=token_type(tokenizer))
        return document.id, text_digest(document.text), tokens

    remaining = iter(documents)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        while batch := _take(remaining, _BATCH_CHARACTERS, lambda document: len(document.text)):
            yield from pool.map(encode, batch)


def _take(items: Iterator[T], limit: int, size: Callable[[T], int]) -> list[T]:
    """The next items, up to the first with which their sizes reach `limit`."""
    taken, total = [], 0
    for item in items:
        taken.append(item)
        total += size(item)
        if total >= limit:
            break
    return taken


class TokenStore:
    """Segments read as one. Documents and chunks are numbered through all of them.

    Every document starts a chunk, so no chunk holds two documents. A place is a pair of a
    document's number and a token offset in it.
    """

    def __init__(self, segments: Sequence[Segment], chunk_size: int, tokenizer: Tokenizer) -> None:
        for segment in segments:
            require(
                segment.tokenizer == tokenizer.fingerprint,
                f"{segment.folder} was written with another tokenizer; run retro prepare again",
            )
        self.segments = list(segments)
        self.chunk_size = chunk_size
        self.tokenizer = tokenizer
        sizes = [np.diff(segment.offsets) for segment in segments]
        self.lengths: Array = np.concatenate([np.zeros(0, np.int64), *sizes])
        self.first_document = np.cumsum([0, *map(len, sizes)])  # of each segment, then the total
        self.first_chunk = np.concatenate([[0], np.cumsum(-(-self.lengths // chunk_size))])
        self.num_documents = len(self.lengths)
        self.num_tokens = int(self.lengths.sum())
        self.num_chunks = int(self.first_chunk[-1])

    def document_id(self, document: int) -> str:
        number = int(np.searchsorted(self.first_document, document, side="right")) - 1
        return self.segments[number].ids[document - int(self.first_document[number])]

    def chunks_of(self, prefixes: tuple[str, ...]) -> Array:
        """The ranges [count, 2] of chunks in documents whose ids start with one of `prefixes`."""
        chosen = [name.startswith(prefixes) for segment in self.segments for name in segment.ids]
        edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
        return self.first_chunk[edges].reshape(-1, 2)

    def chunk_batches(self, tokens: int) -> Iterator[Array]:
        """The numbers of all chunks, in runs that hold about `tokens` tokens."""
        step = max(1, tokens // self.chunk_size)
        for start in range(0, self.num_chunks, step):
            yield np.arange(start, min(start + step, self.num_chunks))

    def places(self, chunks: Array) -> Array:
        """Where `chunks` [...] start, as [..., 2]; `ABSENT` for numbers outside the store."""
        documents = np.searchsorted(self.first_chunk, chunks, side="right") - 1
        offsets = (chunks - self.first_chunk[documents]) * self.chunk_size
        exists = (chunks >= 0) & (chunks < self.num_chunks)
        return np.where(exists[..., None], np.stack([documents, offsets], axis=-1), ABSENT)

    def read(self, places: Array, length: int) -> Array:
        """The tokens at `places` [..., 2], as [..., length]; `ABSENT` past a document's end."""
        documents, offsets = places.reshape(-1, 2).astype(np.int64).T
        tokens = np.full((len(documents), length), ABSENT, dtype=np.int64)
        numbers = np.searchsorted(self.first_document, documents, side="right") - 1
        for number in np.unique(numbers[documents != ABSENT]):
            segment, rows = self.segments[number], numbers == number
            local = documents[rows] - self.first_document[number]
            wanted = (segment.offsets[local] + offsets[rows])[:, None] + np.arange(length)
            found = segment.tokens.take(wanted, mode="clip").astype(np.int64)
            tokens[rows] = np.where(wanted < segment.offsets[local + 1, None], found, ABSENT)
        return tokens.reshape(*places.shape[:-1], length)

    def find(self, other: "TokenStore") -> Array:
        """For each document of `other`, ours with the same text, or else with the same id."""
        by_digest = {digest: n for n, (digest, _) in enumerate(self._identities())}
        by_id = {name: n for n, (_, name) in enumerate(self._identities())}
        found = [by_digest.get(d, by_id.get(name, ABSENT)) for d, name in other._identities()]
        return np.array(found, dtype=np.int64)

    def _identities(self) -> Iterator[tuple[int, str]]:
        pairs = (zip(s.digests.tolist(), s.ids, strict=True) for s in self.segments)
        return itertools.chain.from_iterable(pairs)

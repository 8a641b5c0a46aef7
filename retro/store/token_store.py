"""The token store: segments read as one, in chunks."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from retro.errors import require
from retro.store.arrays import ABSENT, Array, batches, numbers_in, release
from retro.store.segments import EncodedDocument, Segment
from retro.tokenizer import Tokenizer


class TokenStore:
    """Segments read as one, whose documents and chunks are numbered through all of them.

    Every document starts a chunk, so no chunk holds two documents. A *place* is a pair of a
    document's number and a token offset in it. A removed document keeps its number, and has neither
    tokens nor chunks.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        chunk_size: int,
        tokenizer: Tokenizer,
        removed: Collection[int] = (),
    ) -> None:
        for segment in segments:
            require(
                segment.tokenizer == tokenizer.fingerprint,
                f"{segment.folder} was written with another tokenizer; run `retro.prepare` again",
            )
        self.segments = list(segments)
        self.chunk_size = chunk_size
        self.tokenizer = tokenizer
        self.removed = np.array(removed, dtype=np.int64)
        sizes = [np.diff(segment.offsets) for segment in segments]
        self.lengths: Array = np.concatenate([np.zeros(0, np.int64), *sizes])
        self.lengths[self.removed] = 0
        self.first_document = np.cumsum([0, *map(len, sizes)])  # of each segment, then the total
        self.first_chunk = np.concatenate([[0], np.cumsum(-(-self.lengths // chunk_size))])
        self.num_documents = len(self.lengths)  # the removed ones too
        self.num_present = self.num_documents - len(self.removed)
        self.num_tokens = int(self.lengths.sum())
        self.num_chunks = int(self.first_chunk[-1])

    def with_segments(
        self, segments: Sequence[Segment], removed: Collection[int] = ()
    ) -> "TokenStore":
        """Return a store of other `segments`, with this one's tokenizer and chunk size."""
        return TokenStore(segments, self.chunk_size, self.tokenizer, removed)

    def __add__(self, other: "TokenStore") -> "TokenStore":
        removed = np.concatenate([self.removed, other.removed + self.num_documents])
        return self.with_segments(self.segments + other.segments, removed)

    @property
    def stored(self) -> "TokenStore":
        """This store with its removed documents, which is how files number its chunks."""
        return self._with_removed if len(self.removed) else self

    @cached_property
    def _with_removed(self) -> "TokenStore":
        return self.with_segments(self.segments)

    @property
    def fingerprints(self) -> list[str]:
        return [x for segment in self.segments for x in segment.fingerprints]

    def require_indexed_by(self, folder: Path, fingerprints: list[str]) -> None:
        """Refuse the index in `folder` unless the `fingerprints` that it records are these."""
        require(
            fingerprints == self.fingerprints,
            f"{folder} was built for other tokens; run `retro.prepare` again",
        )

    @property
    def present(self) -> Array:
        """The numbers of the documents that are not removed."""
        return np.delete(np.arange(self.num_documents), self.removed)

    @property
    def digests(self) -> Array:
        return np.concatenate([np.zeros(0, np.int64), *(x.digests for x in self.segments)])

    @property
    def signatures(self) -> list[Array]:
        """Each segment's MinHash signatures, or none if near-duplicates are ignored."""
        return [x.signatures for x in self.segments if x.signatures is not None]

    def ids(self) -> Iterator[str]:
        """Yield the id of every document, the removed ones too."""
        return (name for segment in self.segments for name in segment.read_ids())

    @cached_property
    def numbers(self) -> dict[str, int]:
        """The number of each document that is present, by its id."""
        ids = list(self.ids())
        return {ids[number]: number for number in self.present.tolist()}

    def document_id(self, document: int) -> str:
        number, local = self.locate(document)
        return self.segments[number].ids[local]

    def document(self, document: int) -> EncodedDocument:
        """Return a document's id, digest and tokens, even if it is removed."""
        number, local = self.locate(document)
        segment = self.segments[number]
        start, end = segment.offsets[local : local + 2]
        return segment.ids[local], int(segment.digests[local]), segment.tokens[start:end]

    def locate(self, document: int) -> tuple[int, int]:
        """Return the number of a document's segment, and its own number there."""
        number = int(np.searchsorted(self.first_document, document, side="right")) - 1
        return number, document - int(self.first_document[number])

    def chunk_batches(self, tokens: int) -> Iterator[Array]:
        """Yield the numbers of all chunks, in runs that hold about `tokens` tokens."""
        return map(numbers_in, batches(self.num_chunks, tokens // self.chunk_size))

    def places(self, chunks: Array) -> Array:
        """Return the places [..., 2] at which `chunks` [...] start, or `ABSENT` for no chunk."""
        documents = np.searchsorted(self.first_chunk, chunks, side="right") - 1
        offsets = (chunks - self.first_chunk[documents]) * self.chunk_size
        exists = (chunks >= 0) & (chunks < self.num_chunks)
        return np.where(exists[..., None], np.stack([documents, offsets], axis=-1), ABSENT)

    def chunks_at(self, places: Array) -> Array:
        """Return the chunks [...] that hold `places` [..., 2]."""
        chunks = self.first_chunk[places[..., 0]] + places[..., 1] // self.chunk_size
        return np.where(places[..., 0] == ABSENT, ABSENT, chunks)

    def read(self, places: Array, length: int) -> Array:
        """Return the tokens [..., length] at `places` [..., 2], and `ABSENT` past a document."""
        documents, offsets = places.reshape(-1, 2).astype(np.int64).T
        tokens = np.full((len(documents), length), ABSENT, dtype=np.int64)
        numbers = np.searchsorted(self.first_document, documents, side="right") - 1
        for number in np.unique(numbers[documents != ABSENT]):
            segment, rows = self.segments[number], numbers == number
            starts = segment.offsets[documents[rows] - self.first_document[number], None]
            wanted = offsets[rows, None] + np.arange(length)
            found = segment.tokens.take(starts + wanted, mode="clip").astype(np.int64)
            tokens[rows] = np.where(wanted < self.lengths[documents[rows], None], found, ABSENT)
        return tokens.reshape(*places.shape[:-1], length)

    def scan(self, chunks: slice, length: int) -> Array:
        """Read from a run of `chunks`, and release the pages, as a pass over the store must."""
        places = self.places(numbers_in(chunks))
        tokens = self.read(places, length)
        first, last = np.searchsorted(self.first_document, places[[0, -1], 0], side="right")
        release(*(segment.tokens for segment in self.segments[first - 1 : last]))
        return tokens

    def find_ids(self, ids: Sequence[str]) -> Array:
        """Return the number of the document that has each of `ids`, or `ABSENT`."""
        wanted, removed = set(ids), set(self.removed.tolist())
        found = {x: n for n, x in enumerate(self.ids()) if x in wanted and n not in removed}
        return np.array([found.get(name, ABSENT) for name in ids], dtype=np.int64)

    def find_same(self, other: "TokenStore") -> Array:
        """Return, for each document of `other`, ours with its text or else its id, or `ABSENT`."""
        by_id, present = self.find_ids(list(other.ids())), self.present
        if not len(present):
            return by_id
        digests = self.digests
        order = present[np.argsort(digests[present], kind="stable")]
        nearest = order[np.searchsorted(digests[order], other.digests, side="right") - 1]
        return np.where(digests[nearest] == other.digests, nearest, by_id)

"""A corpus read once into a file, so that it can be split and read again."""

import array
import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from retro.corpus.documents import Document, Source
from retro.progress import progress
from retro.store.arrays import Array


def text_digest(text: str) -> int:
    """Return the first 8 bytes of the SHA-256 of `text`, as a signed integer."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)


def count_held_out(num_documents: int, fraction: float) -> int:
    """Count the `fraction` to hold out, such that neither split is empty if there is a choice."""
    if not fraction:
        return 0
    return min(max(1, round(fraction * num_documents)), num_documents - 1)


@dataclass(frozen=True)
class Spool:
    """Documents in a file, which can be read in any order and by several threads at once."""

    file: IO[bytes]
    # [documents, 8]. The columns are: where the id starts; the bytes of the id, of the text and of
    # the details, which follow each other; the text's digest; where the source starts, and its
    # bytes; and `has_own_id`.
    entries: Array

    @classmethod
    def write(cls, documents: Iterable[Document], file: IO[bytes]) -> "Spool":
        """Copy `documents` into `file`."""
        entries, source, source_span = array.array("q"), None, (0, 0)
        for document in progress("Reading", documents, unit=" documents"):
            if document.source != source:
                source = document.source
                source_span = file.tell(), file.write(json.dumps(source).encode())
            start, details = file.tell(), json.dumps(document.details) if document.details else ""
            sizes = [file.write(x.encode()) for x in (document.id, document.text, details)]
            digest = text_digest(document.text)
            entries.extend((start, *sizes, digest, *source_span, document.has_own_id))
        file.flush()
        return cls(file, np.array(entries, dtype=np.int64).reshape(-1, 8))

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, chosen: slice | Array) -> "Spool":
        return Spool(self.file, self.entries[chosen])

    def __iter__(self) -> Iterator[Document]:
        rows = zip(self.ids(), self.sources(), self.details(), self.entries, strict=True)
        for name, source, details, (start, id_size, size, *_, has_own_id) in rows:
            text = self._read(start + id_size, size)
            yield Document(name, text, source, bool(has_own_id), **details)

    def ids(self) -> Iterator[str]:
        return (self._read(start, size) for start, size, *_ in self.entries)

    def sources(self) -> Iterator[Source | None]:
        """Yield the file that each document came from, or None if it had none."""
        for (start, size), same in itertools.groupby(map(tuple, self.entries[:, 5:7])):
            source = Source.from_json(self._read(start, size)) if size else None
            yield from (source for _ in same)

    def details(self) -> Iterator[dict[str, Any]]:
        """Yield each document's `Document.details`."""
        for start, id_size, text_size, size in self.entries[:, :4]:
            yield json.loads(self._read(start + id_size + text_size, size)) if size else {}

    def _read(self, start: int, size: int) -> str:
        return os.pread(self.file.fileno(), size, start).decode()

    @property
    def sizes(self) -> Array:
        """The bytes of each document's text."""
        return self.entries[:, 2]

    @property
    def digests(self) -> Array:
        return self.entries[:, 4]

    @property
    def has_own_ids(self) -> Array:
        """Whether each id came with its document, and was not made from a file's name."""
        return self.entries[:, 7].astype(bool)

    @property
    def fingerprint(self) -> str:
        """The `storage.fingerprint` of the list of ids and digests, which is never built whole."""
        listed = hashlib.sha256(b"[")
        for number, entry in enumerate(zip(self.ids(), map(int, self.digests), strict=True)):
            if number:
                listed.update(b", ")
            listed.update(json.dumps(entry).encode())
        listed.update(b"]")
        return hashlib.sha256(listed.digest()).hexdigest()[:16]

    @property
    def details_fingerprint(self) -> str | None:
        """A digest of the documents' details, or None if they have none."""
        if not self.entries[:, 3].any():
            return None
        digest = hashlib.sha256()
        for details in self.details():
            digest.update(json.dumps(details).encode())
        return digest.hexdigest()[:16]

    def sample(self, size: int, span: int = 4096) -> Iterator[str]:
        """Yield about `size` bytes of text, in spans that are spread evenly over the corpus."""
        share, owed = size / int(self.sizes.sum()), 1.0
        for document in self:
            for start in range(0, len(document.text), span):
                if owed >= 1:
                    owed -= 1
                    yield document.text[start : start + span]
                owed += share


@contextmanager
def spooled(documents: Iterable[Document], folder: Path) -> Iterator[Spool]:
    """Read `documents` into a nameless file on the disk that holds `folder`."""
    if isinstance(documents, Spool):
        yield documents
        return
    with tempfile.TemporaryFile(dir=folder) as file:
        yield Spool.write(documents, file)

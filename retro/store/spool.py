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
from typing import IO

import numpy as np

from retro.corpus.corpus import Document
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
    # [documents, 7]. The columns are: where the id starts, the id's bytes, the bytes of the text
    # that follows it, the text's digest, where the path starts, its bytes, and `has_own_id`.
    entries: Array

    @classmethod
    def write(cls, documents: Iterable[Document], file: IO[bytes]) -> "Spool":
        """Copy `documents` into `file`."""
        entries, path, path_span = array.array("q"), None, (0, 0)
        for document in progress("Reading", documents, unit=" documents"):
            if document.path != path:
                path = document.path
                path_span = file.tell(), file.write(os.fsencode(path or ""))
            start = file.tell()
            sizes = file.write(document.id.encode()), file.write(document.text.encode())
            digest = text_digest(document.text)
            entries.extend((start, *sizes, digest, *path_span, document.has_own_id))
        file.flush()
        return cls(file, np.array(entries, dtype=np.int64).reshape(-1, 7))

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, chosen: slice | Array) -> "Spool":
        return Spool(self.file, self.entries[chosen])

    def __iter__(self) -> Iterator[Document]:
        for name, (start, id_size, size, *_) in zip(self.ids(), self.entries, strict=True):
            yield Document(name, self._read(start + id_size, size))

    def ids(self) -> Iterator[str]:
        return (self._read(start, size) for start, size, *_ in self.entries)

    def paths(self) -> Iterator[str | None]:
        """Yield the path of each document's file, or None if it had none."""
        for (start, size), same in itertools.groupby(self.entries[:, 4:6].tolist()):
            path = os.fsdecode(os.pread(self.file.fileno(), size, start)) or None
            yield from (path for _ in same)

    def _read(self, start: int, size: int) -> str:
        return os.pread(self.file.fileno(), size, start).decode()

    @property
    def sizes(self) -> Array:
        """The bytes of each document's text."""
        return self.entries[:, 2]

    @property
    def digests(self) -> Array:
        return self.entries[:, 3]

    @property
    def has_own_ids(self) -> Array:
        """Whether each id came with its document, and was not made from a file's name."""
        return self.entries[:, 6].astype(bool)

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

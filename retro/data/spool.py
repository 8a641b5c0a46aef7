"""A corpus read once into a temporary file, so that it can be split and read again."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from retro.data.corpus import Document
from retro.storage import fingerprint


def text_digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)


def count_held_out(total: int, fraction: float) -> int:
    """The `fraction` of `total` documents, such that neither side is empty if there is a choice."""
    return min(max(1, round(fraction * total)), total - 1) if fraction else 0


class _Entry(NamedTuple):
    id: str
    digest: int
    start: int
    size: int


@dataclass(frozen=True)
class Spool:
    _file: IO[bytes]
    _entries: list[_Entry]

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Document]:
        for entry in self._entries:
            self._file.seek(entry.start)
            yield Document(entry.id, self._file.read(entry.size).decode())

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._entries)

    @property
    def fingerprint(self) -> str:
        return fingerprint([(entry.id, entry.digest) for entry in self._entries])

    def split(self, fraction: float) -> tuple["Spool", "Spool"]:
        """The documents to train on, and the `fraction` of them to hold out.

        The choice follows the texts' digests, so it ignores names and order, and identical
        documents fall on the same side.
        """
        digests = sorted({entry.digest for entry in self._entries})
        held_out = set(digests[: count_held_out(len(digests), fraction)])
        return (
            Spool(self._file, [entry for entry in self._entries if entry.digest not in held_out]),
            Spool(self._file, [entry for entry in self._entries if entry.digest in held_out]),
        )

    def sample(self, size: int, piece: int = 4096) -> Iterator[str]:
        """About `size` bytes of text, in pieces spread evenly over the corpus."""
        share, owed = size / self.size, 1.0
        for document in self:
            for start in range(0, len(document.text), piece):
                if owed >= 1:
                    owed -= 1
                    yield document.text[start : start + piece]
                owed += share


@contextmanager
def spooled(documents: Iterable[Document], folder: Path) -> Iterator[Spool]:
    """Read `documents` into a nameless file on the disk that holds `folder`."""
    with tempfile.TemporaryFile(dir=folder) as file:
        entries = []
        for name, text in documents:
            entries.append(_Entry(name, text_digest(text), file.tell(), file.write(text.encode())))
        yield Spool(file, entries)

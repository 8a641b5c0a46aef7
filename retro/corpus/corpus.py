"""`Corpus`: the documents in files, folders, patterns and standard input."""

import io
import itertools
import json
import os
import sqlite3
import sysconfig
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from retro.corpus.documents import Document, DocumentReader, LocatedDocument, Source
from retro.corpus.finding import find_files, require_exists
from retro.corpus.input_file import STANDARD_INPUT, InputFile, printable
from retro.corpus.read_log import ReadLog
from retro.errors import RetroError, require
from retro.storage import StrPath

__all__ = ["Corpus", "Document", "standard_library"]

# The fields of `Corpus` that a database remembers for each file.
REMEMBERED = ("text_field", "encoding", "id_field", "metadata_fields", "id_prefix")
_NOT_STANDARD_LIBRARY = {
    *("test", "tests", "idle_test", "encodings", "pydoc_data", "site-packages", "dist-packages")
}


@dataclass(frozen=True)
class Corpus:
    """The documents at some paths. Iterating reads them, always in the same order."""

    paths: tuple[StrPath, ...]  # "-" is standard input
    text_field: str | None = None  # of records; None means "text"
    encoding: str = "utf-8"
    id_field: str | None = None  # None means "id" where there is one, and "" means FILE:LINE
    metadata_fields: Sequence[str] = ()  # of records, to keep beside their title and URL
    skip_bad_records: bool = False
    id_prefix: str = ""
    pipe_suffix: str = ""  # appended to a pipe's name, so that two pipes give different ids
    shares_options: bool = False  # the options were given for another corpus, and may not apply

    def __post_init__(self) -> None:
        for path in self._paths:
            require_exists(path)
        require(self._paths.count(STANDARD_INPUT) < 2, "- is standard input; give it only once")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise RetroError(
                f"unknown `encoding={self.encoding!r}`; use a name such as utf-16 or cp1252"
            ) from None

    def __iter__(self) -> Iterator[Document]:
        read_log = ReadLog(self.skip_bad_records)
        reader = self.reader(read_log)
        documents_by_file = (self._read(file, reader, read_log) for file in self.files(read_log))
        count = yield from self._usable(documents_by_file, read_log)
        if self.text_field and reader.first_miss and not reader.found_records:
            raise reader.first_miss
        advice = ". ".join(read_log.lines()) or "give text files, records, or a folder of them"
        require(count, f"there is no {self.encoding} text in {', '.join(self._paths)}; {advice}")
        for option, value in (("text_field", self.text_field), ("id_field", self.id_field)):
            require(
                reader.found_records or value is None or self.shares_options,
                f"`{option}` is for JSON Lines, JSON arrays and tables, and no file holds records "
                f"with a field {self.text_field or 'text'!r}; drop the option",
            )
        read_log.log()

    def reader(self, read_log: ReadLog) -> DocumentReader:
        """Return what reads a file with this corpus's options."""
        values = {name: getattr(self, name) for name in REMEMBERED}
        options = json.dumps({name: x for name, x in values.items() if x != getattr(Corpus, name)})
        fields = self.text_field, self.id_field, self.metadata_fields
        return DocumentReader(*fields, self.skip_bad_records, read_log, options)

    def _read(
        self, file: InputFile, reader: DocumentReader, read_log: ReadLog
    ) -> Iterator[LocatedDocument]:
        return reader.documents(file)

    def files(self, read_log: ReadLog) -> Iterator[InputFile]:
        """Yield the files at the paths, without opening them."""
        return find_files(self._paths, self.encoding, self.pipe_suffix, read_log)

    @property
    def _paths(self) -> list[str]:
        return [os.fspath(path) for path in self.paths]

    def _usable(
        self, documents_by_file: Iterable[Iterable[LocatedDocument]], read_log: ReadLog
    ) -> Generator[Document, None, int]:
        """Yield the documents that have text and a new id, and return how many there were."""
        count, prefix, unseen_fields = 0, printable(self.id_prefix), set(self.metadata_fields)
        with closing(_SeenIds()) as seen:
            for file_number, documents in enumerate(documents_by_file):
                for location, document in documents:
                    if not document.text or document.text.isspace():
                        read_log.left_out("empty", document.id)
                        continue
                    earlier_file = seen.add(document.id, file_number)
                    if earlier_file is None:
                        count += 1
                        unseen_fields.difference_update(document.metadata)
                        if prefix:
                            document = replace(document, id=prefix + document.id)
                        yield document
                    elif self.skip_bad_records:
                        read_log.left_out("repeating an id", location)
                    else:
                        raise self._repeated_id_error(document.id, earlier_file, location)
        if unseen_fields and count and not self.shares_options:
            raise RetroError(
                f"no record has a value in the field {min(unseen_fields)!r}; correct "
                "`metadata_fields`, or leave it out"
            )
        return count

    def _repeated_id_error(self, document_id: str, earlier_file: int, location: str) -> RetroError:
        first = next(itertools.islice(self.files(ReadLog()), earlier_file, None), "another file")
        return RetroError(
            f"two documents have the id {document_id!r}, in {first} and {location}; make the ids "
            "unique, give a folder that holds both files, or number records with `id_field=''`"
        )


class _SeenIds:
    """The ids read so far, in a temporary SQLite table that moves to disk as it grows."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("", check_same_thread=False)
        self._table.execute("PRAGMA cache_size = -32768")  # KiB
        self._table.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, file INTEGER) WITHOUT ROWID")

    def add(self, document_id: str, file_number: int) -> int | None:
        """Record an id. If it was seen before, return the number of the file that had it."""
        try:
            self._table.execute("INSERT INTO ids VALUES (?, ?)", (document_id, file_number))
        except sqlite3.IntegrityError:
            query = "SELECT file FROM ids WHERE id = ?"
            return self._table.execute(query, (document_id,)).fetchone()[0]
        except sqlite3.OperationalError as error:
            raise RetroError(
                f"cannot keep the documents' ids ({error}); set TMPDIR to a folder with room"
            ) from None
        return None

    def close(self) -> None:
        self._table.close()


def standard_library() -> Iterator[Document]:
    """Yield the running Python's own modules, without tests and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - _NOT_STANDARD_LIBRARY)
        for path in sorted(Path(folder, name) for name in names if name.endswith(".py")):
            text = path.read_text(encoding="utf-8", errors="replace")
            if text.strip() and not path.name.startswith("_sysconfigdata"):
                name = path.relative_to(root).as_posix()
                yield Document(
                    name, text, Source(str(path.resolve()), str(path), name), has_own_id=False
                )

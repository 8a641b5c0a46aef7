"""Documents from files, folders, patterns and standard input."""

import io
import itertools
import os
import sqlite3
import sysconfig
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from retro.corpus.documents import Document, DocumentReader
from retro.corpus.finding import find_files, require_exists
from retro.corpus.read_log import ReadLog
from retro.corpus.source import STANDARD_INPUT, InputFile, printable
from retro.errors import RetroError, require
from retro.storage import StrPath

__all__ = ["Corpus", "Document", "standard_library"]

_NOT_STANDARD_LIBRARY = {
    *("test", "tests", "idle_test", "encodings", "pydoc_data", "site-packages", "dist-packages")
}


@dataclass(frozen=True)
class Corpus:
    """Where documents come from, and how to read them. Iteration order is fixed."""

    paths: tuple[StrPath, ...]  # "-" is standard input
    text_field: str | None = None  # of records; None means "text"
    encoding: str = "utf-8"
    id_field: str | None = None  # None means "id" where there is one, and "" means FILE:LINE
    skip_bad_records: bool = False
    id_prefix: str = ""
    pipe_suffix: str = ""  # ends the FILE in the ids of a pipe, whose name says nothing
    shares_options: bool = False  # with another corpus, so that they need not apply to this one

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
        reader = DocumentReader(self.text_field, self.id_field, self.skip_bad_records, read_log)
        has_text, prefix = False, printable(self.id_prefix)
        with closing(_Ids()) as ids:
            for number, file in enumerate(self.files(read_log)):
                for location, document in reader.documents(file):
                    if not document.text or document.text.isspace():
                        read_log.left_out("empty", document.id)
                    elif (earlier := ids.add(document.id, number)) is None:
                        has_text = True
                        yield replace(document, id=prefix + document.id) if prefix else document
                    elif self.skip_bad_records:
                        read_log.left_out("repeating an id", location)
                    else:
                        raise self._repeated(document.id, earlier, location)
        if self.text_field and reader.first_miss and not reader.found_records:
            raise reader.first_miss
        advice = ". ".join(read_log.lines()) or "give text files, records, or a folder of them"
        require(has_text, f"there is no {self.encoding} text in {', '.join(self._paths)}; {advice}")
        for flag, name in (("`text_field`", self.text_field), ("`id_field`", self.id_field)):
            require(
                reader.found_records or name is None or self.shares_options,
                f"{flag} is for JSON Lines, JSON arrays and tables, and no file holds records "
                f"with a field {self.text_field or 'text'!r}; drop the option",
            )
        read_log.log()

    def files(self, read_log: ReadLog) -> Iterator[InputFile]:
        """Each file, not yet opened."""
        return find_files(self._paths, self.encoding, self.pipe_suffix, read_log)

    @property
    def _paths(self) -> list[str]:
        return [os.fspath(path) for path in self.paths]

    def _repeated(self, identifier: str, earlier: int, location: str) -> RetroError:
        first = next(itertools.islice(self.files(ReadLog()), earlier, None), "another file")
        return RetroError(
            f"two documents have the id {identifier!r}, in {first} and {location}; make the ids "
            "unique, give a folder that holds both files, or number records with `id_field=''`"
        )


class _Ids:
    """The ids so far, in a temporary database that moves to disk as it grows."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("", check_same_thread=False)
        self._table.execute("PRAGMA cache_size = -32768")  # KiB
        self._table.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, file INTEGER) WITHOUT ROWID")

    def add(self, identifier: str, file_number: int) -> int | None:
        """The number of the file that has this id already, if one does."""
        try:
            self._table.execute("INSERT INTO ids VALUES (?, ?)", (identifier, file_number))
        except sqlite3.IntegrityError:
            query = "SELECT file FROM ids WHERE id = ?"
            return self._table.execute(query, (identifier,)).fetchone()[0]
        except sqlite3.OperationalError as error:
            raise RetroError(
                f"cannot keep the documents' ids ({error}); set TMPDIR to a folder with room"
            ) from None
        return None

    def close(self) -> None:
        self._table.close()


def standard_library() -> Iterator[Document]:
    """The running Python's own modules, without tests and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - _NOT_STANDARD_LIBRARY)
        for path in sorted(Path(folder, name) for name in names if name.endswith(".py")):
            text = path.read_text(encoding="utf-8", errors="replace")
            if text.strip() and not path.name.startswith("_sysconfigdata"):
                name = path.relative_to(root).as_posix()
                yield Document(name, text, path.resolve(), has_own_id=False)

"""Documents from text files, JSON Lines and folders of them."""

import io
import itertools
import json
import logging
import os
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from retro.errors import RetroError, require
from retro.storage import StrPath, is_our_output

log = logging.getLogger(__name__)

MAX_DOCUMENT_CHARACTERS = 1 << 28
_JSON_LINES = {".jsonl", ".ndjson"}
# Undecodable files of these kinds are errors. Others in a folder are taken to be binary.
_TEXT = {".txt", ".text", ".md", ".markdown", ".rst", *_JSON_LINES}
_NOT_STANDARD_LIBRARY = {
    *("test", "tests", "idle_test", "encodings", "pydoc_data", "site-packages", "dist-packages")
}


class Document(NamedTuple):
    id: str
    text: str


@dataclass(frozen=True)
class Corpus:
    """Where documents come from, and how to read them. Iteration order is fixed."""

    paths: tuple[StrPath, ...]
    text_field: str | None = None  # of JSON Lines; None means "text"
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        for path in self.paths:
            require(os.path.exists(path), f"{path} does not exist; give a text file or a folder")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise RetroError(
                f"unknown --encoding {self.encoding}; use a name such as utf-16 or cp1252"
            ) from None

    def __iter__(self) -> Iterator[Document]:
        left_out: dict[str, list[str]] = defaultdict(list)
        seen: dict[str, Path] = {}
        has_records = False
        for path, name, must_be_text in self._files():
            try:
                holds_records = self._holds_records(path)
                has_records |= holds_records
                for document in self._read(path, name, holds_records):
                    if not document.text.strip():
                        left_out["empty"].append(document.id)
                        continue
                    require(
                        document.id not in seen,
                        f"two documents have the id {document.id!r}, in {seen.get(document.id)} "
                        f"and {path}; make the ids unique, or give a folder that holds both files",
                    )
                    seen[document.id] = path
                    yield document
            except UnicodeError as error:
                require(
                    not must_be_text,
                    f"{path} is not {self.encoding} text ({getattr(error, 'reason', error)}); "
                    "name its encoding with --encoding, or leave the file out",
                )
                left_out[f"binary or not {self.encoding} (see --encoding)"].append(name)
        require(
            seen,
            f"there is no {self.encoding} text in {', '.join(map(str, self.paths))}; give text "
            "files, JSON Lines, or a folder of them",
        )
        require(
            has_records or self.text_field is None,
            "--text-field is for JSON Lines, and no file holds one JSON object with that field on "
            "each line; convert the corpus, or drop the option",
        )
        for reason, names in left_out.items():
            log.warning("Left out %d as %s, such as %s", len(names), reason, names[0])

    def _files(self) -> Iterator[tuple[Path, str, bool]]:
        """Each file, its name in the corpus, and whether it is an error for it not to be text."""
        for root in map(Path, self.paths):
            if not root.is_dir():
                yield root, _printable(root.name), True
                continue
            # Several folders may hold the same names, so then the folder is part of the id.
            prefix = Path(root.resolve().name if sum(map(os.path.isdir, self.paths)) > 1 else "")
            for path in _walk(root):
                name = _printable((prefix / path.relative_to(root)).as_posix())
                yield path, name, path.suffix.lower() in _TEXT

    def _holds_records(self, path: Path) -> bool:
        """JSON Lines are often named `.json`, but so are files that are one document."""
        if path.suffix.lower() != ".json":
            return path.suffix.lower() in _JSON_LINES
        try:
            return any(itertools.islice(self._read(path, path.name, holds_records=True), 1))
        except RetroError:
            return False

    def _read(self, path: Path, name: str, holds_records: bool) -> Iterator[Document]:
        with path.open(encoding=self.encoding) as file:
            if holds_records:
                yield from self._records(file, path, name)
            else:
                text = _without_nul(file.read(4096))  # a large binary file is not read further
                text += file.read(MAX_DOCUMENT_CHARACTERS)
                yield Document(name, _within_limit(text, path).removeprefix("\ufeff"))

    def _records(self, file: TextIO, path: Path, name: str) -> Iterator[Document]:
        lines = iter(lambda: file.readline(MAX_DOCUMENT_CHARACTERS + 1), "")
        for number, raw_line in enumerate(lines, start=1):
            place = f"{path}:{number}"
            if line := _within_limit(_without_nul(raw_line), place).removeprefix("\ufeff").strip():
                yield self._record(line, place, default_id=f"{name}:{number}")

    def _record(self, line: str, place: str, default_id: str) -> Document:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        require(isinstance(record, dict), f"{place} is not a JSON object; put one on each line")
        field = self.text_field or "text"
        text, identifier = _field(record, field), _field(record, "id")
        require(
            isinstance(text, str),
            f"{place} has no text in a field {field!r}; choose one of "
            f"{list(record)[:10]} with --text-field",
        )
        identifier = default_id if identifier in (None, "") else str(identifier)
        try:
            (identifier + text).encode()
        except UnicodeError:
            raise RetroError(f"{place} has half of a \\u surrogate pair; remove it") from None
        return Document(identifier, text.replace("\r\n", "\n").replace("\r", "\n"))


def _field(record: dict[str, Any], name: str) -> Any:
    """The field, in any letter case; None if there is none. Exports write an empty one as null."""
    for key in (name, *record):
        if key in record and key.strip().lower() == name.lower():
            return "" if record[key] is None else record[key]
    return None


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("it holds NUL characters")
    return text


def _within_limit(text: str, place: object) -> str:
    require(
        len(text) <= MAX_DOCUMENT_CHARACTERS,
        f"{place} is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; split it",
    )
    return text


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files below `folder` in name order, without hidden ones or our own databases and runs."""
    if folder.resolve() in ancestors:  # a link back up the tree
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not is_our_output(path):
            yield from _walk(path, (*ancestors, folder.resolve()))


def standard_library() -> Iterator[Document]:
    """The running Python's own modules, without tests and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - _NOT_STANDARD_LIBRARY)
        for path in sorted(Path(folder, name) for name in files if name.endswith(".py")):
            text = path.read_text(encoding="utf-8", errors="replace")
            if text.strip() and not path.name.startswith("_sysconfigdata"):
                yield Document(path.relative_to(root).as_posix(), text)

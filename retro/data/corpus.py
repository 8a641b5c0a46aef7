"""Documents from text files, JSON Lines and folders of them."""

import io
import itertools
import logging
import os
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from retro.data.records import JSON_LINES, Record, clean_text, field, json_lines, whole_text
from retro.errors import RetroError, require
from retro.storage import StrPath, is_our_output

log = logging.getLogger(__name__)

# Undecodable files of these kinds are errors. Others in a folder are taken to be binary.
_TEXT = {".txt", ".text", ".md", ".markdown", ".rst", *JSON_LINES}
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
        for path, name, must_be_text in self.files():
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

    def files(self) -> Iterator[tuple[Path, str, bool]]:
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
            return path.suffix.lower() in JSON_LINES
        try:
            return any(itertools.islice(self._read(path, path.name, holds_records=True), 1))
        except RetroError:
            return False

    def _read(self, path: Path, name: str, holds_records: bool) -> Iterator[Document]:
        with path.open(encoding=self.encoding) as file:
            if not holds_records:
                yield Document(name, whole_text(file, path))
                return
            for number, record in json_lines(file, path):
                yield self._document(record, f"{path}:{number}", default_id=f"{name}:{number}")

    def _document(self, record: Record, place: str, default_id: str) -> Document:
        name = self.text_field or "text"
        text, identifier = field(record, name), field(record, "id")
        require(
            isinstance(text, str),
            f"{place} has no text in a field {name!r}; choose one of "
            f"{list(record)[:10]} with --text-field",
        )
        identifier = default_id if identifier in (None, "") else str(identifier)
        clean_text(identifier, place)
        return Document(identifier, clean_text(text, place))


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

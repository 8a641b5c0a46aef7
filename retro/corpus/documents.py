"""The documents of one file, and what becomes of a file that is not what its name says."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retro.corpus import formats
from retro.corpus.formats import ARROW, PARQUET, detect_format, read_records, require_supported
from retro.corpus.read_log import ReadLog
from retro.corpus.readers.json_records import JSON_LINES
from retro.corpus.records import (
    Extracted,
    NoRecordsError,
    Record,
    Records,
    UndecodableError,
    UnreadableError,
    clean_text,
    get_field,
    read_text,
)
from retro.corpus.source import InputFile
from retro.errors import RetroError, require

# Undecodable files of these kinds are errors. Others in a folder are taken to be binary.
_TEXT = (".txt", ".text", ".md", ".markdown", ".rst", *JSON_LINES)
_ONLY_RECORDS = (*JSON_LINES, PARQUET, *ARROW)


@dataclass(frozen=True, slots=True)
class Document:
    """A text, its id and where it came from. It unpacks as the pair `(id, text)`."""

    id: str
    text: str
    path: Path | None = None  # real and absolute; None for a pipe, or text given in Python
    has_own_id: bool = True  # False if the id was made from the file's name: NAME or NAME:LINE
    title: str | None = None
    page_breaks: tuple[int, ...] = ()  # the offset in `text` of each page after the first

    def __iter__(self) -> Iterator[str]:
        return iter((self.id, self.text))


class DocumentReader:
    def __init__(
        self,
        text_field: str | None,
        id_field: str | None,
        skip_bad_records: bool,
        read_log: ReadLog,
    ) -> None:
        self._text_field, self._id_field = text_field, id_field
        self._text_key = text_field or "text"
        self._skip_bad_records, self._read_log = skip_bad_records, read_log
        self.found_records = False
        self.first_miss: NoRecordsError | None = None  # a file that has other fields

    def documents(self, file: InputFile) -> Iterator[tuple[str, Document]]:
        """Each with its place."""
        has_begun = False
        try:
            for found in self._documents(file):
                has_begun = True
                yield found
        except UndecodableError as error:
            is_text = file.suffix in _TEXT and not file.is_compressed
            if file.is_named or has_begun or is_text:
                require_supported(file)
                raise
            self._read_log.left_out(error.reason, file.name)
        except UnreadableError as error:
            is_packed = file.is_compressed or file.suffix in formats.READERS
            is_stray = is_packed and not file.is_named and file.suffix not in _ONLY_RECORDS
            if not (self._skip_bad_records or (is_stray and not has_begun)):
                raise
            self._read_log.left_out(f"{error.reason}{', in part' if has_begun else ''}", error)
        finally:
            file.close()

    def _documents(self, file: InputFile) -> Iterator[tuple[str, Document]]:
        kind = detect_format(file, may_be_table=bool(self._text_field))
        if not kind:
            return self._as_one_document(file)
        try:
            return self._from_records(self._records(file, kind), file)
        except NoRecordsError as miss:
            return self._without_records(file, kind, miss)

    def _from_records(self, records: Records, file: InputFile) -> Iterator[tuple[str, Document]]:
        file.stop_recording()
        self.found_records = True
        for record in records:
            try:
                if isinstance(record, RetroError):
                    raise record
                document = self._document(record, file)
            except RetroError as error:
                self._read_log.bad_record(error)
            else:
                yield record.location, document

    def _records(self, file: InputFile, kind: str) -> Records:
        """In a folder, the first record must show that the file is not one document."""
        records = read_records(file, kind, [self._text_key], self._read_log, self._id_field or "id")
        first = next(records, None)
        if first is None:
            self._read_log.left_out("empty", file.name)
            return records
        if not file.is_named and (kind not in JSON_LINES or file.is_compressed):
            if isinstance(first, UnreadableError) and kind == ".json":
                raise first
            if isinstance(first, Record):
                has_text = isinstance(get_field(first.fields, self._text_key), str)
                if not has_text or (first.is_doubtful and not self._text_field):
                    raise NoRecordsError(
                        first.location, self._text_key, first.fields, is_table=True
                    )
            elif kind == ".json":
                raise NoRecordsError(str(file), self._text_key, [], is_table=False)
        return itertools.chain([first], records)

    def _without_records(
        self, file: InputFile, kind: str, miss: NoRecordsError
    ) -> Iterator[tuple[str, Document]]:
        """A file without the text field is one document, if it can be."""
        if file.is_named and miss.is_table:
            raise miss
        if miss.fields and not self.first_miss:
            self.first_miss = miss
        reason = f"no records with a field {self._text_key!r} (see `text_field`)"
        if kind in _ONLY_RECORDS:
            self._read_log.left_out(f"having {reason}", file.name)
            return
        for location, document in self._as_one_document(file):
            if document.text and (miss.fields or file.suffix):
                self._read_log.note(f"Read # as plain text, finding {reason}", file.name)
            yield location, document

    def _as_one_document(self, file: InputFile) -> Iterator[tuple[str, Document]]:
        file.stop_recording()
        if found := self._extract(file):
            text, title, page_breaks = found
            yield (
                str(file),
                Document(
                    file.name,
                    text,
                    file.real_path,
                    has_own_id=False,
                    title=title,
                    page_breaks=page_breaks,
                ),
            )

    def _extract(self, file: InputFile) -> Extracted | None:
        if file.suffix == ".pdf" and (remedy := formats.missing_pdf_reader()):
            require(not file.is_named, f"cannot read {file}: {remedy}")
            self._read_log.left_out(f"PDF ({remedy})", file.name)
            return None
        if file.suffix in formats.READERS:
            return formats.extract(file)
        with file.open_text() as stream:
            return Extracted(read_text(stream, str(file)))

    def _document(self, record: Record, file: InputFile) -> Document:
        own_id, text = document_of_record(record, self._text_key, self._id_field)
        if own_id:
            return Document(own_id, text, file.real_path)
        return Document(f"{file.name}:{record.number}", text, file.real_path, has_own_id=False)


def document_of_record(
    record: Record, text_field: str, id_field: str | None
) -> tuple[str | None, str]:
    """Return the record's own id, if it has one, and its text."""
    location, fields = record.location, record.fields
    text = clean_text(get_field(fields, text_field), location) if fields else ""
    if text is None and (value := get_field(fields, text_field)) is not None:
        raise RetroError(
            f"{location} has a {type(value).__name__} and no text in its field {text_field!r}; "
            "make it a string, or choose another with `text_field`"
        )
    if text is None:
        raise NoRecordsError(location, text_field, fields, is_table=True)
    identifier = None if id_field == "" else get_field(fields, id_field or "id")
    if identifier is None and id_field and fields:
        raise RetroError(
            f"{location} has no field {id_field!r}; choose one of {list(fields)[:20]} with "
            "`id_field`"
        )
    return _id(identifier, record), text


def _id(value: Any, record: Record) -> str | None:
    """Exports turn the id 7 into 7.0 where a column has gaps."""
    if value is None:
        return None
    if record.is_row or isinstance(value, float):
        return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())
    return clean_text(str(value), record.location)

"""Turning one file into documents, and deciding what to do with a file that cannot be read."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from retro.corpus import formats
from retro.corpus.formats import ARROW, PARQUET, detect_format, read_records, require_supported
from retro.corpus.input_file import InputFile
from retro.corpus.read_log import ReadLog
from retro.corpus.readers.json_records import JSON_LINES
from retro.corpus.records import (
    NoRecordsError,
    Record,
    Records,
    UndecodableError,
    UnreadableError,
    clean_text,
    get_field,
)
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


LocatedDocument = tuple[str, Document]  # with its location, such as FILE:LINE, for messages


class DocumentReader:
    """Reads each file as records if it holds them, and otherwise as one document.

    A file that the user named must be readable. One that was only found in a folder may be
    anything, so it is left out if it turns out to be binary or damaged.
    """

    def __init__(
        self,
        text_field: str | None,
        id_field: str | None,
        skip_bad_records: bool,
        read_log: ReadLog,
    ) -> None:
        self._text_field = text_field or "text"
        self._chose_text_field = bool(text_field)
        self._id_field = id_field
        self._skip_bad_records = skip_bad_records
        self._read_log = read_log
        self.found_records = False
        self.first_miss: NoRecordsError | None = None  # the first file with only other fields

    def documents(self, file: InputFile) -> Iterator[LocatedDocument]:
        """Yield the documents of `file`, and close it."""
        has_begun = False
        try:
            for located in self._documents(file):
                has_begun = True
                yield located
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
            reason = f"{error.reason}, in part" if has_begun else error.reason
            self._read_log.left_out(reason, error)
        finally:
            file.close()

    def _documents(self, file: InputFile) -> Iterator[LocatedDocument]:
        kind = detect_format(file, may_be_table=self._chose_text_field)
        if not kind:
            return self._as_one_document(file)
        try:
            records = self._open_records(file, kind)
        except NoRecordsError as miss:
            return self._without_records(file, kind, miss)
        file.stop_recording()
        self.found_records = True
        return documents_of_records(
            records, file.name, file.real_path, self._text_field, self._id_field, self._read_log
        )

    def _open_records(self, file: InputFile, kind: str) -> Records:
        """Return the records, or raise `NoRecordsError` if the file seems to be one document."""
        id_field = self._id_field or "id"
        records = read_records(file, kind, [self._text_field], self._read_log, id_field)
        first = next(records, None)
        if first is None:
            self._read_log.left_out("empty", file.name)
            return records
        is_meant_as_records = file.is_named or (kind in JSON_LINES and not file.is_compressed)
        if not is_meant_as_records:
            self._require_text_record(first, file, kind)
        return itertools.chain([first], records)

    def _require_text_record(self, first: Record | RetroError, file: InputFile, kind: str) -> None:
        """Check a file's first record, since a folder may hold settings and other data too."""
        if isinstance(first, Record):
            has_text = isinstance(get_field(first.fields, self._text_field), str)
            if not has_text or (first.is_doubtful and not self._chose_text_field):
                raise NoRecordsError(first.location, self._text_field, first.fields, is_table=True)
        elif kind == ".json":
            if isinstance(first, UnreadableError):
                raise first
            raise NoRecordsError(str(file), self._text_field, [], is_table=False)

    def _without_records(
        self, file: InputFile, kind: str, miss: NoRecordsError
    ) -> Iterator[LocatedDocument]:
        """Read a file that lacks the text field as one document, if its format allows that."""
        if file.is_named and miss.is_table:
            raise miss
        if miss.fields and not self.first_miss:
            self.first_miss = miss
        reason = f"no records with a field {self._text_field!r} (see `text_field`)"
        if kind in _ONLY_RECORDS:
            self._read_log.left_out(f"having {reason}", file.name)
            return
        for location, document in self._as_one_document(file):
            if document.text and (miss.fields or file.suffix):
                self._read_log.note(f"Read # as plain text, finding {reason}", file.name)
            yield location, document

    def _as_one_document(self, file: InputFile) -> Iterator[LocatedDocument]:
        file.stop_recording()
        if file.suffix == ".pdf" and (remedy := formats.missing_pdf_reader()):
            require(not file.is_named, f"cannot read {file}: {remedy}")
            self._read_log.left_out(f"PDF ({remedy})", file.name)
            return
        text, title, page_breaks = formats.extract(file)
        document = Document(
            file.name, text, file.real_path, has_own_id=False, title=title, page_breaks=page_breaks
        )
        yield str(file), document


def documents_of_records(
    records: Records,
    name: str,
    path: Path | None,
    text_field: str,
    id_field: str | None,
    read_log: ReadLog,
) -> Iterator[LocatedDocument]:
    """Yield a document for each good record. One without an id gets the id `name`:NUMBER."""
    for record in records:
        if isinstance(record, RetroError):
            read_log.bad_record(record)
            continue
        try:
            text, record_id = _text_of(record, text_field), _id_of(record, id_field)
        except RetroError as error:
            read_log.bad_record(error)
            continue
        if record_id:
            yield record.location, Document(record_id, text, path)
        else:
            yield record.location, Document(f"{name}:{record.number}", text, path, has_own_id=False)


def _text_of(record: Record, text_field: str) -> str:
    if not record.fields:
        return ""
    value = get_field(record.fields, text_field)
    if value is None:
        raise NoRecordsError(record.location, text_field, record.fields, is_table=True)
    text = clean_text(value, record.location)
    if text is None:
        raise RetroError(
            f"{record.location} has a {type(value).__name__} and no text in its field "
            f"{text_field!r}; make it a string, or choose another with `text_field`"
        )
    return text


def _id_of(record: Record, id_field: str | None) -> str | None:
    if id_field == "" or not record.fields:
        return None
    value = get_field(record.fields, id_field or "id")
    if value is None:
        if id_field:
            raise RetroError(
                f"{record.location} has no field {id_field!r}; choose one of "
                f"{list(record.fields)[:20]} with `id_field`"
            )
        return None
    if record.is_row or isinstance(value, float):
        # Exports turn the id 7 into 7.0 where a column has gaps.
        return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())
    return clean_text(str(value), record.location)

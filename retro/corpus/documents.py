"""Turning one file into documents, and deciding what to do with a file that cannot be read."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
CITED_FIELDS = ("title", "url")  # of a record. Others may be private, and are kept only on request


class Source(NamedTuple):
    """The file that a document came from, with what is needed to read it again."""

    path: str  # real and absolute
    location: str  # absolute, by the route that it was found, with any links
    name: str  # in the corpus, from which ids are made
    is_named: bool = False  # by the user, not found in a folder or by a pattern
    has_records: bool = False
    options: str = "{}"  # those of `Corpus` that were not at their defaults, as JSON

    @classmethod
    def of(cls, file: InputFile, has_records: bool, options: str) -> "Source | None":
        """Return the source of `file`'s documents. A pipe is none."""
        if file.real_path is None:
            return None
        places = str(file.real_path), os.path.abspath(file.path)
        return cls(*places, file.name, file.is_named, has_records, options)

    @property
    def root(self) -> str | None:
        """The folder that `name` is relative to, with a slash at its end."""
        return self.location[: -len(self.name)] if self.location.endswith(self.name) else None

    @property
    def is_gone(self) -> bool:
        """Whether the file is known not to exist. One that cannot be reached may still be there."""
        try:
            os.lstat(self.location)
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)
        return False

    def is_same_file(self, other: "Source") -> bool:
        return self.path == other.path or self.location == other.location

    @classmethod
    def from_json(cls, text: str) -> "Source | None":
        """Read what `json.dumps` gives for a source or for None."""
        fields = json.loads(text)
        return cls(*fields) if fields else None


@dataclass(frozen=True, slots=True)
class Document:
    """A text, its id and where it came from. It unpacks as the pair `(id, text)`."""

    id: str
    text: str
    source: Source | None = None  # None for a pipe, or text given in Python
    has_own_id: bool = True  # False if the id was made from the file's name: NAME or NAME:LINE
    metadata: dict[str, Any] = field(default_factory=dict)  # JSON values, such as "title"
    page_breaks: Sequence[int] = ()  # the offset in `text` of each page after the first
    cites_pages: bool = False  # only a PDF's pages are the same for every reader

    def __iter__(self) -> Iterator[str]:
        return iter((self.id, self.text))

    @property
    def page_starts(self) -> list[int]:
        """The offset of each page that a citation may name."""
        return [0, *self.page_breaks] if self.cites_pages else []

    @property
    def details(self) -> dict[str, Any]:
        """What its passages are cited with, as JSON values that are keywords of this class."""
        details: dict[str, Any] = {"metadata": self.metadata} if self.metadata else {}
        if self.cites_pages:
            details |= {"page_breaks": list(self.page_breaks), "cites_pages": True}
        return details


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
        metadata_fields: Sequence[str],
        skip_bad_records: bool,
        read_log: ReadLog,
        options: str,
    ) -> None:
        self._kept_fields = (*CITED_FIELDS, *metadata_fields)
        self._options = options  # for `Source`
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
        source, fields = Source.of(file, True, self._options), (self._text_field, self._id_field)
        return documents_of_records(
            records, file.name, source, *fields, self._kept_fields, self._read_log
        )

    def _open_records(self, file: InputFile, kind: str) -> Records:
        """Return the records, or raise `NoRecordsError` if the file seems to be one document."""
        id_field = self._id_field or "id"
        records = read_records(
            file, kind, [self._text_field], self._read_log, id_field, self._kept_fields
        )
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
            file.name,
            text,
            Source.of(file, False, self._options),
            has_own_id=False,
            metadata={"title": title} if title else {},
            page_breaks=page_breaks,
            cites_pages=file.suffix == ".pdf",
        )
        yield str(file), document


def documents_of_records(
    records: Records,
    name: str,
    source: Source | None,
    text_field: str,
    id_field: str | None,
    kept_fields: Sequence[str],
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
        document_id, metadata = record_id or f"{name}:{record.number}", _kept(record, kept_fields)
        yield record.location, Document(document_id, text, source, bool(record_id), metadata)


def _kept(record: Record, names: Sequence[str]) -> dict[str, Any]:
    """Return those of the fields `names` that have a value, as JSON values."""
    values = ((name, get_field(record.fields, name)) for name in names)
    kept = {name: x for name, x in values if x is not None and not (isinstance(x, str) and not x)}
    if not kept:
        return kept
    # Dates become text, and what no JSON reader takes is replaced: NaN, and halves of characters.
    encoded = json.dumps(kept, ensure_ascii=False, default=str).encode(errors="replace")
    return json.loads(encoded, parse_constant=lambda _: None)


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

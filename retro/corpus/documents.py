"""The documents of one file, and what becomes of a file that is not what its name says."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retro.corpus import formats
from retro.corpus.formats import ARROW, PARQUET, format_of, records_of, require_supported
from retro.corpus.readers.json_records import JSON_LINES
from retro.corpus.records import (
    Extracted,
    NoRecordsError,
    Record,
    Records,
    UndecodableError,
    UnreadableError,
    clean_text,
    field,
    whole_text,
)
from retro.corpus.source import Source
from retro.corpus.summary import Summary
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
        self, text_field: str | None, id_field: str | None, skips_damage: bool, summary: Summary
    ) -> None:
        self._text_field, self._id_field = text_field, id_field
        self._name = text_field or "text"
        self._skips_damage, self._summary = skips_damage, summary
        self.found_records = False
        self.first_miss: NoRecordsError | None = None  # a file that has other fields

    def documents(self, source: Source) -> Iterator[tuple[str, Document]]:
        """Each with its place."""
        has_begun = False
        try:
            for found in self._documents(source):
                has_begun = True
                yield found
        except UndecodableError as error:
            is_text = source.suffix in _TEXT and not source.is_compressed
            if source.is_named or has_begun or is_text:
                require_supported(source)
                raise
            self._summary.left_out(error.reason, source.name)
        except UnreadableError as error:
            is_packed = source.is_compressed or source.suffix in formats.READERS
            is_stray = is_packed and not source.is_named and source.suffix not in _ONLY_RECORDS
            if not (self._skips_damage or (is_stray and not has_begun)):
                raise
            self._summary.left_out(f"{error.reason}{', in part' if has_begun else ''}", error)
        finally:
            source.close()

    def _documents(self, source: Source) -> Iterator[tuple[str, Document]]:
        kind = format_of(source, may_be_table=bool(self._text_field))
        if not kind:
            return self._whole(source)
        try:
            return self._each(self._records(source, kind), source)
        except NoRecordsError as miss:
            return self._without_records(source, kind, miss)

    def _each(self, records: Records, source: Source) -> Iterator[tuple[str, Document]]:
        source.commit()
        self.found_records = True
        for record in records:
            try:
                if isinstance(record, RetroError):
                    raise record
                document = self._document(record, source)
            except RetroError as error:
                self._summary.bad_record(error)
            else:
                yield record.place, document

    def _records(self, source: Source, kind: str) -> Records:
        """In a folder, the first record must show that the file is not one document."""
        records = records_of(source, kind, [self._name], self._summary, self._id_field or "id")
        first = next(records, None)
        if first is None:
            self._summary.left_out("empty", source.name)
            return records
        if not source.is_named and (kind not in JSON_LINES or source.is_compressed):
            if isinstance(first, UnreadableError) and kind == ".json":
                raise first
            if isinstance(first, Record):
                has_text = isinstance(field(first.fields, self._name), str)
                if not has_text or (first.is_doubtful and not self._text_field):
                    raise NoRecordsError(first.place, self._name, first.fields, is_table=True)
            elif kind == ".json":
                raise NoRecordsError(str(source), self._name, [], is_table=False)
        return itertools.chain([first], records)

    def _without_records(
        self, source: Source, kind: str, miss: NoRecordsError
    ) -> Iterator[tuple[str, Document]]:
        """A file without the text field is one document, if it can be."""
        if source.is_named and miss.is_table:
            raise miss
        if miss.fields and not self.first_miss:
            self.first_miss = miss
        reason = f"no records with a field {self._name!r} (see `text_field`)"
        if kind in _ONLY_RECORDS:
            self._summary.left_out(f"having {reason}", source.name)
            return
        for place, document in self._whole(source):
            if document.text and (miss.fields or source.suffix):
                self._summary.note(f"Read # as plain text, finding {reason}", source.name)
            yield place, document

    def _whole(self, source: Source) -> Iterator[tuple[str, Document]]:
        source.commit()
        if found := self._extracted(source):
            text, title, page_breaks = found
            yield (
                str(source),
                Document(
                    source.name,
                    text,
                    source.real_path,
                    has_own_id=False,
                    title=title,
                    page_breaks=page_breaks,
                ),
            )

    def _extracted(self, source: Source) -> Extracted | None:
        if source.suffix == ".pdf" and (remedy := formats.missing_pdf_reader()):
            require(not source.is_named, f"cannot read {source}: {remedy}")
            self._summary.left_out(f"PDF ({remedy})", source.name)
            return None
        if source.suffix in formats.READERS:
            return formats.extract(source)
        with source.open_text() as file:
            return Extracted(whole_text(file, str(source)))

    def _document(self, record: Record, source: Source) -> Document:
        own_id, text = document_of_record(record, self._name, self._id_field)
        if own_id:
            return Document(own_id, text, source.real_path)
        return Document(f"{source.name}:{record.number}", text, source.real_path, has_own_id=False)


def document_of_record(
    record: Record, text_field: str, id_field: str | None
) -> tuple[str | None, str]:
    """Return the record's own id, if it has one, and its text."""
    place, fields = record.place, record.fields
    text = clean_text(field(fields, text_field), place) if fields else ""
    if text is None and (value := field(fields, text_field)) is not None:
        raise RetroError(
            f"{place} has a {type(value).__name__} and no text in its field {text_field!r}; "
            "make it a string, or choose another with `text_field`"
        )
    if text is None:
        raise NoRecordsError(place, text_field, fields, is_table=True)
    identifier = None if id_field == "" else field(fields, id_field or "id")
    if identifier is None and id_field and fields:
        raise RetroError(
            f"{place} has no field {id_field!r}; choose one of {list(fields)[:20]} with `id_field`"
        )
    return _id(identifier, record), text


def _id(value: Any, record: Record) -> str | None:
    """Exports turn the id 7 into 7.0 where a column has gaps."""
    if value is None:
        return None
    if record.is_row or isinstance(value, float):
        return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())
    return clean_text(str(value), record.place)

"""Telling files of examples from files of documents, and reading the examples."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from retro.corpus.corpus import Corpus
from retro.corpus.formats import JSON, detect_format, read_records
from retro.corpus.input_file import InputFile
from retro.corpus.read_log import ReadLog
from retro.corpus.readers.json_records import JSON_LINES, mentions
from retro.corpus.records import Fields, NoRecordsError, Record, Records, get_field
from retro.errors import RetroError, require

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Kind:
    """A kind of example that records may hold, such as prompts with completions."""

    name: str  # as `data_kind` has it
    description: str
    layouts: Sequence[Sequence[str]]  # each is the fields that make a record one of this kind
    markers: Sequence[str]  # a record with any of these is meant as one, even if it is malformed
    other_fields: Sequence[str]
    parse: Callable[[Record], Iterable[Any]]  # gives a record's examples
    collect: Callable[[Iterable[Any]], Any]  # makes the list whose type tells the kind

    @property
    def fields(self) -> tuple[str, ...]:
        """All the fields that are read."""
        return *(name for layout in self.layouts for name in layout), *self.other_fields

    def is_in(self, has_field: Callable[[str], bool]) -> bool:
        """Return whether a record has all the fields of one layout."""
        return any(all(map(has_field, layout)) for layout in self.layouts)

    def of_records(self, records: Records, read_log: ReadLog, subject: str) -> Any:
        """Return the examples of the good records. If there is none, `subject` starts the error."""
        examples = []
        for record in records:
            if isinstance(record, RetroError):
                read_log.bad_record(record)
            elif record.fields:
                try:
                    examples += list(self.parse(record))
                except RetroError as error:
                    read_log.bad_record(error)
        require(examples, f"{subject} no usable {self.name}; {'. '.join(read_log.lines())}")
        read_log.log()
        return self.collect(examples)


@dataclass(frozen=True)
class KindFinder:
    """Decides what records hold. They are documents if they have a field "text", unless `is_told`.

    Where they could be of several `kinds`, the first is taken, and `read_log` says so.
    """

    kinds: Sequence[Kind]
    is_told: bool  # the user has named the one kind
    read_log: ReadLog

    def of_record(self, fields: Fields, where: object) -> Kind | None:
        """Return the kind that a record is meant as, even if it is malformed, or None for text."""

        def has(name: str) -> bool:
            return get_field(fields, name) is not None

        if (kind := self._complete(has, where)) or has("text"):
            return kind
        return next((kind for kind in self.kinds if any(map(has, kind.markers))), None)

    def of_file(self, file: InputFile) -> Kind | None:
        """Return the kind of a file's first record. Malformed examples must not pass for text."""
        with suppress(RetroError):  # reading it as text will say what is wrong
            # A pipe can be read only once, so it is not looked into.
            if file.is_pipe or (file_format := detect_format(file)) is None:
                return None
            if file_format not in JSON:
                return self._complete(cache(partial(_has_column, file)), file)
            fields = _first_fields(file, [x for kind in self.kinds for x in kind.markers])
            if (found := self.of_record(fields, file)) or get_field(fields, "text") is not None:
                return found
            sample = file.sample()
            for kind in self.kinds:
                if any(len(x) > 1 and all(mentions(sample, y) for y in x) for x in kind.layouts):
                    return kind
        return None

    def _complete(self, has_field: Callable[[str], bool], where: object) -> Kind | None:
        found: list[Kind | None] = [kind for kind in self.kinds if kind.is_in(has_field)]
        if found and not self.is_told and has_field("text"):
            found.insert(0, None)
        for other in filter(None, found[1:]):
            taken = found[0].description if found[0] else "text"
            remedy = f"`data_kind={other.name!r}`"
            self.read_log.note(f"Read # as {taken}, and not as {other.name} (see {remedy})", where)
        return found[0] if found else None


def read_examples(corpus: Corpus, finder: KindFinder) -> Any:
    """Return the examples of `corpus`, or None if it is text."""
    files: dict[Kind | None, list[InputFile]] = {}
    for file in corpus.files(finder.read_log):
        if file.is_pipe or os.path.getsize(file.path):
            files.setdefault(finder.of_file(file), []).append(file)
    kind = next(filter(None, files), None)
    if kind is None:
        return None
    if len(files) == 1:
        require(
            corpus.id_field is None, f"`id_field` is for documents, and {kind.name} have no ids"
        )
        records = (record for file in files[kind] for record in _examples_in(file, kind, finder))
        return kind.of_records(records, finder.read_log, f"{files[kind][0]} has")
    other = next(found[0] for key, found in files.items() if key != kind)
    for file in files[kind]:  # in a folder of documents, a table or a JSON file is one more of them
        is_stray = not file.is_named and (file.suffix not in JSON_LINES or file.is_compressed)
        require(
            is_stray and None in files,
            f"{file} holds {kind.description}, and {other} does not; give `data` one kind",
        )
    message = "%s is among documents, so its %s are not used; name it alone"
    log.warning(message, files[kind][0], kind.name)
    return None


def _examples_in(file: InputFile, kind: Kind, finder: KindFinder) -> Records:
    try:
        yield from _records(file, kind.markers, finder.read_log, kind.fields)
    except NoRecordsError:
        raise RetroError(
            f"{file} has {kind.description}, but not as valid records; save them as JSON Lines"
        ) from None


def _has_column(file: InputFile, name: str) -> bool:
    try:
        next(_records(file, [name], ReadLog()), None)
    except NoRecordsError:
        return False
    return True


def _first_fields(file: InputFile, names: Sequence[str]) -> Fields:
    with suppress(RetroError):
        for record in _records(file, [*names, "text"], ReadLog()):
            if isinstance(record, Record):
                return record.fields
    return {}


def _records(
    file: InputFile, names: Sequence[str], read_log: ReadLog, others: Sequence[str] = ()
) -> Records:
    file_format = detect_format(file)
    assert file_format, "only files of records are looked into"
    return read_records(file, file_format, names, read_log, others=others)

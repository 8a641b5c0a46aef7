"""Prompts with their completions, for fine-tuning and for scoring answers."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from retro.corpus.corpus import Corpus
from retro.corpus.formats import JSON, detect_format, read_records
from retro.corpus.input_file import InputFile
from retro.corpus.read_log import ReadLog
from retro.corpus.readers.json_records import JSON_LINES, mentions
from retro.corpus.readers.json_stream import try_parse
from retro.corpus.records import Fields, NoRecordsError, Record, Records, clean_text, get_field
from retro.errors import RetroError, require

log = logging.getLogger(__name__)

_FIELDS = ("prompt", "completion")
_CONTEXT_FIELDS = ("contexts", "context")
PAIR_FIELDS = (*_FIELDS, *_CONTEXT_FIELDS)


class Pair(NamedTuple):
    """A prompt and its completion."""

    location: str  # its file and line
    prompt: str
    completion: str
    contexts: tuple[str, ...] | None  # the passages to read, in place of a search


def read_pairs(corpus: Corpus) -> list[Pair] | None:
    """Return the pairs of `corpus`, or None if it is text. Each file's first record decides."""
    if corpus.text_field:
        return None
    read_log = ReadLog(corpus.skip_bad_records)
    pair_files, other_file = [], None
    for file in corpus.files(read_log):
        # A pipe can be read only once, so it is not looked into.
        if not file.is_pipe and _holds_pairs(file):
            pair_files.append(file)
        elif other_file is None and (file.is_pipe or os.path.getsize(file.path)):
            other_file = file
    if pair_files and not other_file:
        require(corpus.id_field is None, "`id_field` is for documents, and pairs have no ids")
        pairs = [pair for file in pair_files for pair in _pairs_in(file, read_log)]
        require(pairs, f"{pair_files[0]} has no usable pairs; {'. '.join(read_log.lines())}")
        read_log.log()
        return pairs
    for file in pair_files:  # in a folder of documents, a table or a JSON file is one more of them
        require(
            not file.is_named and (file.suffix not in JSON_LINES or file.is_compressed),
            f"{file} holds prompts with completions, and {other_file} does not; give `data` one "
            "kind",
        )
    if pair_files:
        log.warning(
            "%s is among documents, so its pairs are not used; name it alone", pair_files[0]
        )
    return None


def _holds_pairs(file: InputFile) -> bool:
    """Return whether a file holds pairs, even malformed ones, which must not pass for text."""
    with suppress(RetroError):  # reading it as text will say what is wrong
        kind = detect_format(file)
        if kind not in JSON:
            has_pairs = kind is not None and all(_has_column(file, name) for name in _FIELDS)
            return has_pairs and not _has_column(file, "text")
        fields = _first_fields(file)
        if is_pair(fields) or get_field(fields, "text") is not None:
            return is_pair(fields)
        return all(mentions(file.sample(), name) for name in _FIELDS)
    return False


def _has_column(file: InputFile, name: str) -> bool:
    try:
        next(_records(file, [name], ReadLog()), None)
    except NoRecordsError:
        return False
    return True


def _first_fields(file: InputFile) -> Fields:
    with suppress(RetroError):
        for record in _records(file, [*_FIELDS, "text"], ReadLog()):
            if isinstance(record, Record):
                return record.fields
    return {}


def _records(file: InputFile, names: Sequence[str], read_log: ReadLog) -> Records:
    kind = detect_format(file)
    assert kind, "only files of records are looked into"
    return read_records(file, kind, names, read_log, others=_CONTEXT_FIELDS)


def is_pair(fields: Fields) -> bool:
    """Return whether a record is meant as a prompt with its completion, and not as a document."""
    has_either = any(get_field(fields, name) is not None for name in _FIELDS)
    return has_either and get_field(fields, "text") is None


def pairs_of_records(records: Records, read_log: ReadLog) -> list[Pair]:
    """Return the pairs of the good records. Bad ones go to `read_log`."""
    pairs = []
    for record in records:
        if isinstance(record, RetroError):
            read_log.bad_record(record)
        elif record.fields:
            try:
                pairs.append(_pair(record))
            except RetroError as error:
                read_log.bad_record(error)
    return pairs


def _pairs_in(file: InputFile, read_log: ReadLog) -> list[Pair]:
    try:
        return pairs_of_records(_records(file, _FIELDS, read_log), read_log)
    except NoRecordsError:
        raise RetroError(
            f"{file} has prompts and completions, but not as valid records; save them as JSON Lines"
        ) from None


def _pair(record: Record) -> Pair:
    location, fields = record.location, record.fields
    prompt, completion = (_text(get_field(fields, name), name, location) for name in _FIELDS)
    require(completion, f"{location} has an empty completion; fill it in, or remove the record")
    return Pair(location, prompt, completion, _contexts(record))


def _contexts(record: Record) -> tuple[str, ...] | None:
    """Return a record's passages, which may be one text, or a list of texts or of records."""
    value = get_field(record.fields, "contexts")
    if value is None:
        value = get_field(record.fields, "context")
    if value in (None, ""):
        return None
    if record.is_row and isinstance(listed := try_parse(value), list):  # a cell holds only text
        value = listed
    if not isinstance(value, list):
        value = [value]
    texts = (get_field(item, "text") if isinstance(item, dict) else item for item in value)
    return tuple(_text(text, "contexts", record.location) for text in texts)


def _text(value: Any, name: str, location: str) -> str:
    text = clean_text(value, location)
    if text is None:
        raise RetroError(f"{location} has no text in a field {name!r}; give it a string")
    return text

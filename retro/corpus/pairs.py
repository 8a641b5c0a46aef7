"""Prompts with their completions, for fine-tuning and for scoring answers."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from retro.corpus.corpus import Corpus
from retro.corpus.formats import JSON, format_of, records_of
from retro.corpus.readers.json_records import JSON_LINES, mentions
from retro.corpus.readers.json_stream import parsed
from retro.corpus.records import Fields, NoRecordsError, Record, Records, clean_text, field
from retro.corpus.source import Source
from retro.corpus.summary import Summary
from retro.errors import RetroError, require

log = logging.getLogger(__name__)

_FIELDS = ("prompt", "completion")


class Pair(NamedTuple):
    place: str  # its file and line
    prompt: str
    completion: str
    contexts: tuple[str, ...] | None  # the passages to read, in place of a search


def read_pairs(corpus: Corpus) -> list[Pair] | None:
    """The pairs of `corpus`, or None if it is text. A file's first record says which it holds."""
    if corpus.text_field:
        return None
    summary = Summary(corpus.skip_bad_records)
    files, other = [], None
    for source in corpus.sources(summary):
        # A pipe can be read only once, so it is not looked into.
        if not source.is_pipe and _holds_pairs(source):
            files.append(source)
        elif source.is_pipe or os.path.getsize(source.path):
            other = other or source
    if files and not other:
        require(corpus.id_field is None, "`id_field` is for documents, and pairs have no ids")
        pairs = [pair for source in files for pair in _pairs_in(source, summary)]
        require(pairs, f"{files[0]} has no usable pairs; {'. '.join(summary.lines())}")
        summary.log()
        return pairs
    for source in files:  # in a folder of documents, a table or a JSON file is one more of them
        require(
            not source.is_named and (source.suffix not in JSON_LINES or source.is_compressed),
            f"{source} holds prompts with completions, and {other} does not; give `data` one kind",
        )
    if files:
        log.warning("%s is among documents, so its pairs are not used; name it alone", files[0])
    return None


def _holds_pairs(source: Source) -> bool:
    """Also if it does so in a form that we cannot read, which must not pass for text."""
    with suppress(RetroError):  # reading it as text will say what is wrong
        kind = format_of(source)
        if kind not in JSON:
            has_pairs = kind is not None and all(_has_column(source, name) for name in _FIELDS)
            return has_pairs and not _has_column(source, "text")
        fields = _first_fields(source)
        if is_pair(fields) or field(fields, "text") is not None:
            return is_pair(fields)
        return all(mentions(source.sample(), name) for name in _FIELDS)
    return False


def _has_column(source: Source, name: str) -> bool:
    try:
        next(_records(source, [name], Summary()), None)
    except NoRecordsError:
        return False
    return True


def _first_fields(source: Source) -> Fields:
    with suppress(RetroError):
        for record in _records(source, [*_FIELDS, "text"], Summary()):
            if isinstance(record, Record):
                return record.fields
    return {}


def _records(source: Source, names: Sequence[str], summary: Summary) -> Records:
    kind = format_of(source)
    assert kind, "only files of records are looked into"
    return records_of(source, kind, names, summary, others=("contexts", "context"))


def is_pair(fields: Fields) -> bool:
    """Return whether a record is meant as a prompt with its completion, and not as a document."""
    has_either = any(field(fields, name) is not None for name in _FIELDS)
    return has_either and field(fields, "text") is None


def pairs_of_records(records: Records, summary: Summary) -> list[Pair]:
    pairs = []
    for record in records:
        try:
            if isinstance(record, RetroError):
                raise record
            if record.fields:
                pairs.append(_pair(record))
        except RetroError as error:
            summary.bad_record(error)
    return pairs


def _pairs_in(source: Source, summary: Summary) -> list[Pair]:
    try:
        return pairs_of_records(_records(source, _FIELDS, summary), summary)
    except NoRecordsError:
        raise RetroError(
            f"{source} has prompts and completions, but not as valid records; save them as "
            "JSON Lines"
        ) from None


def _pair(record: Record) -> Pair:
    place, fields = record.place, record.fields
    prompt, completion = (_text(field(fields, name), name, place) for name in _FIELDS)
    require(completion, f"{place} has an empty completion; fill it in, or remove the record")
    contexts = field(fields, "context" if field(fields, "contexts") is None else "contexts")
    if contexts in (None, ""):
        return Pair(place, prompt, completion, None)
    if record.is_row and isinstance(listed := parsed(contexts), list):  # a cell can hold only text
        contexts = listed
    contexts = contexts if isinstance(contexts, list) else [contexts]
    texts = (field(item, "text") if isinstance(item, dict) else item for item in contexts)
    return Pair(place, prompt, completion, tuple(_text(x, "contexts", place) for x in texts))


def _text(value: Any, name: str, place: str) -> str:
    text = clean_text(value, place)
    if text is None:
        raise RetroError(f"{place} has no text in a field {name!r}; give it a string")
    return text

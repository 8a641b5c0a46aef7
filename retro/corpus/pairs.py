"""Prompts with their completions, for fine-tuning and for scoring answers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from retro.corpus.examples import Kind
from retro.corpus.readers.json_stream import try_parse
from retro.corpus.records import Record, clean_text, get_field
from retro.errors import RetroError, require

_FIELDS = ("prompt", "completion")
CONTEXT_FIELDS = ("contexts", "context")


class Pair(NamedTuple):
    """A prompt and its completion."""

    location: str  # its file and line
    prompt: str
    completion: str
    contexts: tuple[str, ...] | None  # the passages to read, in place of a search


class Pairs(list[Pair]):
    """Prompts with completions, as opposed to documents."""


def _pairs(record: Record) -> Iterator[Pair]:
    location, fields = record.location, record.fields
    prompt, completion = (text_in(get_field(fields, name), name, location) for name in _FIELDS)
    require(completion, f"{location} has an empty completion; fill it in, or remove the record")
    yield Pair(location, prompt, completion, contexts_of(record))


def contexts_of(record: Record) -> tuple[str, ...] | None:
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
    return tuple(text_in(text, "contexts", record.location) for text in texts)


def text_in(value: Any, name: str, location: str) -> str:
    """Return the value of the field `name` as text, or refuse its record."""
    text = clean_text(value, location)
    if text is None:
        raise RetroError(f"{location} has no text in a field {name!r}; give it a string")
    return text


PAIRS = Kind("pairs", "prompts with completions", [_FIELDS], _FIELDS, CONTEXT_FIELDS, _pairs, Pairs)

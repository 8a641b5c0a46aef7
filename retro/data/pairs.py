"""Prompts with their completions, for fine-tuning and for scoring answers."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from retro.data.corpus import Corpus
from retro.data.records import JSON_LINES, Record, clean_text, field, json_lines, parsed, whole_text
from retro.errors import RetroError, require

log = logging.getLogger(__name__)

_FIELDS = ("prompt", "completion")
_TABLES = (".csv", ".tsv")
_SAMPLE_CHARACTERS = 1 << 16


class Pair(NamedTuple):
    place: str  # its file and line
    prompt: str
    completion: str
    contexts: tuple[str, ...] | None  # the passages to read, in place of a search


def read_pairs(corpus: Corpus | None) -> list[Pair] | None:
    """The pairs of `corpus`, or None if it is text. A file's first record says which it holds."""
    if corpus is None or corpus.text_field:
        return None
    # A pipe can be read only once, so it is not looked into. It has no size, like an empty file.
    paths = [path for path, _, _ in corpus.files() if path.stat().st_size]
    files = [path for path in paths if _holds_pairs(path, corpus.encoding)]
    if len(files) == len(paths):
        return [pair for path in files for pair in _pairs_in(path, corpus.encoding)] or None
    other = min(set(paths) - set(files))
    for path in files:  # in a folder of documents, a table or a JSON file is one more of them
        require(
            path.suffix.lower() not in JSON_LINES and path not in map(Path, corpus.paths),
            f"{path} holds prompts with completions, and {other} does not; give --data one kind",
        )
    if files:
        log.warning("Reading %s as text, like the files beside it; for pairs, name it", files[0])
    return None


def _holds_pairs(path: Path, encoding: str) -> bool:
    """Also if it does so in a form that we cannot read, which must not pass for text."""
    kind = path.suffix.lower()
    if kind not in (*JSON_LINES, ".json", *_TABLES):
        return False
    first = _first_record(path, encoding)
    if field(first, "text") is not None:
        return False
    if any(field(first, name) is not None for name in _FIELDS):
        return True
    with path.open(encoding=encoding, errors="replace") as file:
        start = (file.readline if kind in _TABLES else file.read)(_SAMPLE_CHARACTERS).lower()
    return set(_FIELDS) <= set(re.findall(r"\w+" if kind in _TABLES else r'"(\w+)"\s*:', start))


def _first_record(path: Path, encoding: str) -> Record:
    with suppress(RetroError, UnicodeError, StopIteration):
        return next(_records(path, encoding))[1]
    return {}


def _records(path: Path, encoding: str) -> Iterator[tuple[str, Record]]:
    """Of JSON Lines or of a JSON array, each with its place."""
    require(
        path.suffix.lower() not in _TABLES,
        f"{path} has prompts and completions in a table; save them as JSON Lines",
    )
    with path.open(encoding=encoding) as file:
        is_array = file.read(4096).lstrip("\ufeff \t\n").startswith("[")
        file.seek(0)
        if not is_array:
            yield from ((f"{path}:{line}", record) for line, record in json_lines(file, path))
            return
        records = parsed(whole_text(file, path))
        require(records is not None, f"{path} is not valid JSON; correct it")
        for number, record in enumerate(records, start=1):
            place = f"record {number} of {path}"
            require(isinstance(record, dict), f"{place} is not a JSON object; make it one")
            yield place, record


def _pairs_in(path: Path, encoding: str) -> list[Pair]:
    try:
        return [_pair(place, record) for place, record in _records(path, encoding) if record]
    except UnicodeError:
        raise RetroError(
            f"{path} is not {encoding} text; name its encoding with --encoding"
        ) from None


def _pair(place: str, record: Record) -> Pair:
    prompt, completion = (_text(field(record, name), name, place) for name in _FIELDS)
    require(completion, f"{place} has an empty completion; fill it in, or remove the record")
    contexts = field(record, "context" if field(record, "contexts") is None else "contexts")
    if contexts in (None, ""):
        return Pair(place, prompt, completion, None)
    contexts = contexts if isinstance(contexts, list) else [contexts]
    texts = (field(item, "text") if isinstance(item, dict) else item for item in contexts)
    return Pair(place, prompt, completion, tuple(_text(x, "contexts", place) for x in texts))


def _text(value: Any, name: str, place: str) -> str:
    if type(value) in (int, float):  # as an export writes an answer such as 1969
        return str(value)
    require(isinstance(value, str), f"{place} has no text in a field {name!r}; give it a string")
    return clean_text(value, place)

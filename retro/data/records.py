"""Records in JSON Lines, and the limits on what is read."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from retro.errors import RetroError, require

MAX_DOCUMENT_CHARACTERS = 1 << 28
JSON_LINES = {".jsonl", ".ndjson"}
Record = dict[str, Any]


def whole_text(file: TextIO, path: Path) -> str:
    text = _without_nul(file.read(4096))  # a large binary file is not read further
    text += file.read(MAX_DOCUMENT_CHARACTERS)
    return _within_limit(text, path).removeprefix("\ufeff")


def json_lines(file: TextIO, path: Path) -> Iterator[tuple[int, Record]]:
    """Each record, with the number of its line."""
    lines = iter(lambda: file.readline(MAX_DOCUMENT_CHARACTERS + 1), "")
    for number, raw_line in enumerate(lines, start=1):
        place = f"{path}:{number}"
        if line := _within_limit(_without_nul(raw_line), place).removeprefix("\ufeff").strip():
            record = parsed(line)
            require(isinstance(record, dict), f"{place} is not a JSON object; put one on each line")
            yield number, record


def parsed(text: str) -> Any:
    """The JSON value, or None if `text` is not one."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def field(record: Record, name: str) -> Any:
    """The field, in any letter case; None if there is none. Exports write an empty one as null."""
    for key in (name, *record):
        if key in record and key.strip().lower() == name.lower():
            return "" if record[key] is None else record[key]
    return None


def clean_text(text: str, place: str) -> str:
    """A field's text, with the line ends that reading a file gives."""
    try:
        text.encode()
    except UnicodeError:
        raise RetroError(f"{place} has half of a \\u surrogate pair; remove it") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("it holds NUL characters")
    return text


def _within_limit(text: str, place: object) -> str:
    require(
        len(text) <= MAX_DOCUMENT_CHARACTERS,
        f"{place} is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; split it",
    )
    return text

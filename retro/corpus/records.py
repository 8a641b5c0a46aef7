"""What the readers of all formats share: their results, and the limits on a file's contents."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from retro.errors import RetroError

MAX_DOCUMENT_CHARACTERS = 1 << 28
MAX_VALUES = 5_000_000  # in one record, at any depth
BLOCK = 1 << 16  # characters read at a time
Fields = dict[str, Any]

MAX_EXPANSION = 200  # times the file's size, on top of a free allowance


class Record(NamedTuple):
    location: str  # for messages
    number: int  # its line, or its position in a JSON array or a Parquet file
    fields: Fields
    is_doubtful: bool = False  # a lone object or a string may as well be a program's settings
    is_row: bool = False  # of a CSV or TSV file, where every value is a string


# A reader yields the error for a bad record, and goes on if it is asked for more.
Records = Iterator[Record | RetroError]


class UnreadableError(RetroError):
    """Reading a file cannot go on."""

    reason = "damaged"  # as the summary gives it


class TooLargeError(UnreadableError):
    reason = "too large"

    def __init__(self, location: str) -> None:
        super().__init__(
            f"{location} is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; split it"
        )


class TooManyValuesError(UnreadableError):
    reason = "too large"

    def __init__(self, location: str) -> None:
        super().__init__(
            f"{location} is over the limit of {MAX_VALUES:,} values in one record; drop its "
            "largest fields, or save a table as JSON Lines"
        )


class UndecodableError(UnreadableError):
    def __init__(self, location: str, encoding: str, cause: object = "invalid bytes") -> None:
        super().__init__(
            f"{location} is not {encoding} text ({cause}); name its encoding with `encoding`"
        )
        self.reason = f"binary or not {encoding} (see `encoding`)"


class NoRecordsError(RetroError):
    """A file has no records with the field that was asked for. It may still be a document."""

    def __init__(self, location: str, name: str, fields: Iterable[str], is_table: bool) -> None:
        self.fields = list(fields)[:20]
        self.is_table = is_table  # it does hold records, only with other fields
        super().__init__(
            f"{location} has no text in a field {name!r}; choose one of "
            f"{[key[:40] for key in self.fields]} with `text_field`"
        )


def is_too_large(characters: int) -> bool:
    return characters > MAX_DOCUMENT_CHARACTERS


def require_fits(size: int, location: str) -> None:
    if is_too_large(size):
        raise TooLargeError(location)


def read_text(stream: TextIO, location: str) -> str:
    blocks = [without_nul(stream.read(4096))]  # a large binary file is not read further
    size = len(blocks[0])
    while not is_too_large(size) and (block := stream.read(BLOCK)):
        blocks.append(block)
        size += len(block)
    require_fits(size, location)
    return "".join(blocks).removeprefix("\ufeff")


def bounded_lines(stream: TextIO) -> Iterator[str]:
    """Each line, cut just past the limit. Joined files have byte-order marks on later lines too."""
    while line := stream.readline(MAX_DOCUMENT_CHARACTERS + 1):
        yield line if is_too_large(len(line)) else line.removeprefix("\ufeff")
        while line and not line.endswith("\n"):
            line = stream.readline(BLOCK)


def without_nul(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("it holds NUL characters")
    return text


def is_unicode(text: str) -> bool:
    """Whether it has no surrogates, which stand for undecodable bytes or half of a character."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeError:
        return False


def find_key(keys: Iterable[str], *names: str) -> str | None:
    """The first key that is one of `names`, whatever its letter case and the spaces around it."""
    plain = [name.strip().lower() for name in names]
    return next((key for key in keys if key.strip().lower() in plain), None)


def get_field(fields: Fields, name: str) -> Any:
    """The field, or None if there is none. Exports write an empty one as null or NaN."""
    key = name if name in fields else find_key(fields, name)
    if key is None:
        return None
    value = fields[key]
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else value


def clean_text(value: Any, location: str) -> str | None:
    """A field's text, with the line ends that reading a file gives; None if it is not text."""
    if type(value) in (int, float):  # as an export writes a text such as 1969
        return str(value)
    if not isinstance(value, str):
        return None
    if not is_unicode(value):
        raise RetroError(f"{location} has half of a \\u surrogate pair; remove it")
    require_fits(len(value), location)
    return value.replace("\r\n", "\n").replace("\r", "\n")


class Extracted(NamedTuple):
    text: str
    title: str | None = None
    page_breaks: tuple[int, ...] = ()


class ExpansionError(UnreadableError):
    reason = "too large"


class ExpansionBudget:
    """Counts the bytes that a packed file expands to, so that a bomb is refused early."""

    def __init__(self, location: str, file_size: int, allowance: int) -> None:
        self._location, self._limit = location, allowance + MAX_EXPANSION * file_size
        self._spent = 0

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._limit:
            raise ExpansionError(
                f"{self._location} expands past the limit of {MAX_EXPANSION} times its size; "
                "save its text as a plain file"
            )


def clean_title(title: str | None) -> str | None:
    """Return the title on one line, or None if it is blank."""
    return " ".join((title or "").split()) or None

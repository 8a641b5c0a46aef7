"""What the readers of all formats share: their results, errors and limits, and text helpers."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from retro.errors import RetroError

MAX_DOCUMENT_CHARACTERS = 1 << 28
MAX_VALUES = 5_000_000  # in one record, at any depth
MAX_EXPANSION = 200  # times the file's size, on top of a free allowance
BLOCK = 1 << 16  # characters read at a time

Fields = dict[str, Any]


class Record(NamedTuple):
    """One JSON object, or one row of a table."""

    location: str  # such as FILE:LINE, for messages
    number: int  # its line, or its position in a JSON array or a Parquet file
    fields: Fields
    is_doubtful: bool = False  # a lone object or a bare string, which may be a program's settings
    is_row: bool = False  # of a CSV or TSV file, where every value is a string


# A reader yields the error for a bad record, and goes on if it is asked for more.
Records = Iterator[Record | RetroError]


class Extracted(NamedTuple):
    """The text of a file that is one document."""

    text: str
    title: str | None = None
    page_breaks: tuple[int, ...] = ()


class UnreadableError(RetroError):
    """A file or record that is damaged or over a limit."""

    reason = "damaged"  # as the `ReadLog` gives it


class TooLargeError(UnreadableError):
    """A document or record with more than `MAX_DOCUMENT_CHARACTERS`."""

    reason = "too large"

    def __init__(self, location: str) -> None:
        super().__init__(
            f"{location} is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; split it"
        )


class TooManyValuesError(UnreadableError):
    """A record with more than `MAX_VALUES`."""

    reason = "too large"

    def __init__(self, location: str) -> None:
        super().__init__(
            f"{location} is over the limit of {MAX_VALUES:,} values in one record; drop its "
            "largest fields, or save a table as JSON Lines"
        )


class ExpansionError(UnreadableError):
    """A packed file that expands to far more than its size."""

    reason = "too large"


class UndecodableError(UnreadableError):
    """Bytes that are not text in the chosen encoding."""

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


def is_too_large(characters: int) -> bool:
    """Return whether a document or record of that many characters is over the limit."""
    return characters > MAX_DOCUMENT_CHARACTERS


def require_fits(size: int, location: str) -> None:
    """Refuse a document or record of `size` characters if that is over the limit."""
    if is_too_large(size):
        raise TooLargeError(location)


def read_text(stream: TextIO, location: str) -> str:
    """Read a whole stream, without its byte-order mark. Refuse one that is binary or too large."""
    blocks = [without_nul(stream.read(4096))]  # a large binary file is not read further
    size = len(blocks[0])
    while not is_too_large(size) and (block := stream.read(BLOCK)):
        blocks.append(block)
        size += len(block)
    require_fits(size, location)
    return "".join(blocks).removeprefix("\ufeff")


def bounded_lines(stream: TextIO) -> Iterator[str]:
    """Yield each line, cut just past the size limit.

    A byte-order mark is removed from every line, as concatenated files have several.
    """
    while line := stream.readline(MAX_DOCUMENT_CHARACTERS + 1):
        if is_too_large(len(line)):
            yield line
        else:
            yield line.removeprefix("\ufeff")
        while line and not line.endswith("\n"):  # pass over the rest of a line that was cut
            line = stream.readline(BLOCK)


def without_nul(text: str) -> str:
    """Return `text`, or raise `UnicodeError` if NUL characters show that it is binary."""
    if "\0" in text:
        raise UnicodeError("it holds NUL characters")
    return text


def is_unicode(text: str) -> bool:
    """Return whether `text` has no surrogates, which stand for undecodable bytes."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def find_key(keys: Iterable[str], *names: str) -> str | None:
    """Return the first key that is one of `names`, ignoring letter case and outer spaces."""
    plain = [name.strip().lower() for name in names]
    return next((key for key in keys if key.strip().lower() in plain), None)


def get_field(fields: Fields, name: str) -> Any:
    """Return a field's value: None if it is missing, and "" if it is null or NaN."""
    key = name if name in fields else find_key(fields, name)
    if key is None:
        return None
    value = fields[key]
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value


def clean_text(value: Any, location: str) -> str | None:
    """Return a field's value as text with Unix line ends, or None if it is not text."""
    if type(value) in (int, float):  # as an export writes a text such as 1969
        return str(value)
    if not isinstance(value, str):
        return None
    if not is_unicode(value):
        raise RetroError(f"{location} has half of a \\u surrogate pair; remove it")
    require_fits(len(value), location)
    return value.replace("\r\n", "\n").replace("\r", "\n")


def clean_title(title: str | None) -> str | None:
    """Return the title on one line, or None if it is blank."""
    return " ".join((title or "").split()) or None


def decode_id(value: bytes, encoding: str) -> str:
    """Return a binary id as text, or in hexadecimal if it is not text, such as a UUID."""
    try:
        text = value.decode(encoding)
    except UnicodeError:
        return value.hex()
    if any(character < " " for character in text):
        return value.hex()
    return text

"""What the readers of HTML, DOCX and PDF share: their result, and the limit on expansion."""

from typing import NamedTuple

from retro.data.records import UnreadableError

MAX_EXPANSION = 200  # times the file's size, on top of a free allowance


class Extracted(NamedTuple):
    text: str
    title: str | None = None
    page_breaks: tuple[int, ...] = ()


class ExpansionError(UnreadableError):
    reason = "too large"


class Budget:
    """Counts the bytes that a packed file expands to, so that a bomb is refused early."""

    def __init__(self, place: str, file_size: int, allowance: int) -> None:
        self._place, self._limit = place, allowance + MAX_EXPANSION * file_size
        self._spent = 0

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._limit:
            raise ExpansionError(
                f"{self._place} expands past the limit of {MAX_EXPANSION} times its size; "
                "save its text as a plain file"
            )


def clean_title(title: str | None) -> str | None:
    """Return the title on one line, or None if it is blank."""
    return " ".join((title or "").split()) or None

"""The warnings about what reading a corpus left out, or read in an unexpected way."""

import logging
from collections import Counter

from retro.errors import RetroError

log = logging.getLogger(__name__)


class ReadLog:
    """A count and one example for each kind of warning, so that a large corpus logs few lines."""

    def __init__(self, skip_bad_records: bool = False) -> None:
        self._skip_bad_records = skip_bad_records
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self.num_unread = 0  # the files and records that were left out, and may hold text

    def note(self, line: str, example: object) -> None:
        """Count one more case of the warning `line`, in which # stands for the count."""
        self._counts[line] += 1
        self._examples.setdefault(line, str(example))

    def left_out(self, reason: str, example: object) -> None:
        self.num_unread += reason != "empty"
        self.note(f"Left out # as {reason}", example)

    def bad_record(self, error: RetroError) -> None:
        """Raise a record's error, or only count it if bad records are skipped."""
        if not self._skip_bad_records:
            raise RetroError(f"{error} (`skip_bad_records=True` goes on without it)") from None
        self.left_out("bad records", error)

    def lines(self) -> list[str]:
        return [
            f"{line.replace('#', f'{count:,}', 1)}, such as {self._examples[line]}"
            for line, count in self._counts.items()
        ]

    def log(self, only: str = "") -> None:
        """Log the warnings that start with `only`."""
        for line in self.lines():
            if line.startswith(only):
                log.warning("%s", line)

"""`Passage`: what a search returns, and what a model reads."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Passage:
    """A part of a document.

    One from `Database.search` knows its place: `db.text(document)[start:end]` is its `text`. A
    neighbour, which is a chunk of tokens with its continuation, has None there.
    """

    document: str
    text: str
    token_ids: list[int]
    score: float
    start: int | None = None
    end: int | None = None
    line: int | None = None  # of its first character, counted from 1
    page: int | None = None  # of a PDF, counted from 1
    metadata: dict[str, Any] = field(default_factory=dict)  # such as "title" and "url"
    # In a citation, the start and end of each run of words that supports the answer. They count
    # from the start of the document, as `start` does.
    support: list[tuple[int, int]] = field(default_factory=list, compare=False)

    @property
    def place(self) -> str:
        """The document with the page or line, for people to read."""
        if self.page:
            return f"{self.document}, page {self.page}"
        return f"{self.document}, line {self.line}" if self.line else self.document

    def part(self, start: int, end: int, token_ids: list[int]) -> "Passage":
        """Return the passage that is `text[start:end]`, with its own place."""
        part = dataclasses.replace(self, text=self.text[start:end], token_ids=token_ids, support=[])
        if self.start is None:
            return part
        line = self.line and self.line + self.text.count("\n", 0, start)
        return dataclasses.replace(part, start=self.start + start, end=self.start + end, line=line)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, without a place or support that it does not have."""
        names = ["document", "text", "token_ids", "score"]
        if self.start is not None:
            names += ["start", "end", "line", "page", "metadata"]
        fields = {name: getattr(self, name) for name in names}
        if self.support:
            fields["support"] = [list(span) for span in self.support]
        return fields

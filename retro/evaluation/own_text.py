"""Counting the requests of a task that retrieve their own text from the database."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from retro.retrieval.database import Passage

_SHARED_TOKENS = 13  # in a row: too many for a common phrase
_EXAMPLES = 5


class OwnTextHits:
    """A request is a hit if a passage found for it holds a long run of its tokens."""

    def __init__(self, chunk_size: int) -> None:
        self.requests = self.hits = 0
        self._run = min(_SHARED_TOKENS, 2 * chunk_size)  # no passage is longer
        self._documents = Counter[str]()

    def sources(self, tokens: list[int], found: Iterable[Sequence[Passage]]) -> set[str]:
        """Return the documents whose passages, `found` for each chunk, quote a request's `tokens`.

        A text that is shorter than the run must be quoted whole, but for its first token, which
        would be another after a space.
        """
        length = min(self._run, len(tokens) - 1)
        if length < self._run // 2:  # a few words stand anywhere
            return set()
        own = _runs(tokens, length)
        passages = (passage for chunk in found for passage in chunk)
        return {x.document for x in passages if not own.isdisjoint(_runs(x.token_ids, length))}

    def add(self, sources: Sequence[set[str]]) -> None:
        """Count some requests, from the `sources` of each."""
        self.requests += len(sources)
        self.hits += sum(map(bool, sources))
        self._documents.update(name for documents in sources for name in sorted(documents))

    def to_dict(self) -> dict[str, Any]:
        return {
            "own_text_hits": self.hits,
            "own_text_requests": self.requests,
            "own_text_documents": [name for name, _ in self._documents.most_common(_EXAMPLES)],
        }

    def warning(self) -> str:
        ((example, _),) = self._documents.most_common(1)
        return (
            f"Possible leakage: {self.hits:,} of {self.requests:,} requests retrieved the task's "
            f"own text from the database, such as from {example!r}. Keep it out with retro prepare "
            "--exclude, or remove those documents with retro db remove."
        )


def _runs(tokens: list[int], length: int) -> set[tuple[int, ...]]:
    return {tuple(tokens[start : start + length]) for start in range(len(tokens) - length + 1)}

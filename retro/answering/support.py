"""Deciding which passages support an answer, and with which of their words.

A passage supports an answer if it is about the question, and has the words that the answer adds to
it. Words weigh by their rarity. Meaning is not compared, so a false sentence that is made of a
passage's words passes too.
"""

from collections.abc import Callable, Iterable, Sequence

from retro.retrieval.database import Database
from retro.retrieval.passages.cutting import sentences
from retro.retrieval.passages.passage import Passage

Rarity = Callable[[Sequence[str]], Iterable[float]]  # from stems to their weights

# The least shares of weight that a passage must have. They were chosen on SQuAD's training set.
_OF_THE_QUESTION = 0.4
_OF_A_CLAIM = 0.4
_MOST_CITATIONS = 3
_MOST_CLAIMS = 64
_QUOTED_CHARACTERS = 300


def rarity_in(db: Database | None) -> Rarity:
    """Return the weights of words in `db`. Without one, a longer word is taken to be rarer."""
    if db is None:
        return lambda stems: [min(len(stem), 6) for stem in stems]
    bm25 = db.passage_index().bm25
    return lambda stems: bm25.idf(bm25.frequencies(stems)).tolist()


def citations_for(
    question: str, reply: str, passages: Sequence[Passage], rarity: Rarity
) -> list[Passage]:
    raise NotImplementedError


def quoted(citation: Passage) -> str:
    """Return the sentence that holds a citation's first supporting words, or its part with them."""
    start, end = (offset - (citation.start or 0) for offset in citation.support[0])
    sentence = next(span for span in sentences(citation.text) if span.end > start)
    first = max(sentence.start, start - _QUOTED_CHARACTERS // 2)
    last = min(max(sentence.end, end), max(end, first + _QUOTED_CHARACTERS))
    text = " ".join(citation.text[first:last].split())
    return "..." * (first > sentence.start) + text + "..." * (last < sentence.end)

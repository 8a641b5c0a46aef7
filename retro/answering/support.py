"""Deciding which passages support an answer, and with which of their words.

A passage supports an answer if it is about the question, and has the words that the answer adds to
it. Words weigh by their rarity. Meaning is not compared, so a false sentence that is made of a
passage's words passes too.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from retro.answering.matching import declines
from retro.retrieval.database import Database, Prefixes
from retro.retrieval.passages.cutting import sentences
from retro.retrieval.passages.passage import Passage
from retro.retrieval.passages.shard import heading_of
from retro.retrieval.passages.words import QUESTION_TERMS, Word, located_words, terms_of

Rarity = Callable[[Sequence[str]], Iterable[float]]  # from stems to their weights

# The least shares of weight that a passage must have. They were chosen on SQuAD's training set.
_OF_THE_QUESTION = 0.48
_OF_A_CLAIM = 0.5
# English words with which a model frames an answer, and which support none.
_FRAMING = frozenset(
    terms_of(
        "a an the of in on at to for by with from as and or is are was were be been it its this "
        "that based according context text passage provided given mentioned question answer"
    )
)
# And those with which people frame a question.
_ASKING = frozenset(
    terms_of(
        "i me my we us our you your s t can could would should will may must has have had get got "
        "tell know say please about there any many much kind type"
    )
)
_MOST_CITATIONS = 3
_MOST_CLAIMS = 64
_QUOTED_CHARACTERS = 300


def rarity_in(db: Database | None, prefixes: Prefixes) -> Rarity:
    """Return the weights of words in `db`. Without one, a longer word is taken to be rarer."""
    if db is None:
        return lambda stems: [min(len(stem), 6) for stem in stems]
    bm25 = db.passage_index().bm25(db.checked_prefixes(prefixes))
    # In a few documents even everyday words are missing, so those count as if they occurred once.
    return lambda stems: bm25.idf(bm25.frequencies(stems).clip(min=1)).tolist()


def citations_for(
    question: str, reply: str, passages: Sequence[Passage], rarity: Rarity
) -> list[Passage]:
    """Return the passages that support `reply`, best first, each with its `support`."""
    if not passages or declines(reply):
        return []
    asked = _stems(question) - QUESTION_TERMS - _FRAMING - _ASKING
    claims = [_stems(reply[start:end]) for start, end, _ in sentences(reply)[:_MOST_CLAIMS]]
    stems = sorted(asked.union(*claims))
    weights = dict(zip(stems, rarity(stems), strict=True))

    def weight(chosen: set[str]) -> float:
        return math.fsum(weights[stem] for stem in chosen)

    cited = []
    for passage in passages:
        heading = heading_of(passage.document, passage.metadata)
        held = set(terms_of(f"{heading} {passage.text}"))
        if weight(asked & held) < _OF_THE_QUESTION * weight(asked):
            continue
        if not (located := _sentences_of(passage)):
            continue
        spans, strength = set[tuple[int, int]](), 0.0
        for claim in claims:
            added = claim - asked - _FRAMING
            if not weight(added & held) > _OF_A_CLAIM * weight(added):
                continue
            # The sentence with most of the claim. Of several, the one most like the question.
            words, found = max(
                located, key=lambda x: 2 * weight(x[1] & added) + weight(x[1] & asked)
            )
            spans.update(_runs(words, claim, added))
            strength = max(strength, weight(found & (added | asked)))
        if spans:
            cited.append((strength, dataclasses.replace(passage, support=_merged(spans))))
    cited.sort(key=lambda entry: -entry[0])
    return [citation for _, citation in cited[:_MOST_CITATIONS]]


def _stems(text: str) -> set[str]:
    return {word.stem for word in located_words(text)}


def _sentences_of(passage: Passage) -> list[tuple[list[Word], set[str]]]:
    """Return each sentence's words, placed in the document, and the set of its stems."""
    found = []
    for start, end, _ in sentences(passage.text):
        shift = (passage.start or 0) + start
        words = [
            Word(x, a + shift, b + shift) for x, a, b in located_words(passage.text[start:end])
        ]
        found.append((words, {word.stem for word in words}))
    return found


def _runs(words: Sequence[Word], claim: set[str], added: set[str]) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each run of a claim's `words` in which one is `added`."""
    for is_claimed, run in itertools.groupby(words, lambda word: word.stem in claim):
        claimed = list(run)
        if is_claimed and any(word.stem in added for word in claimed):
            yield claimed[0].start, claimed[-1].end


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


def quoted(citation: Passage) -> str:
    """Return the sentence that holds a citation's first supporting words, or its part with them."""
    start, end = (offset - (citation.start or 0) for offset in citation.support[0])
    sentence = next(span for span in sentences(citation.text) if span.end > start)
    first = max(sentence.start, start - _QUOTED_CHARACTERS // 2)
    last = min(max(sentence.end, end), max(end, first + _QUOTED_CHARACTERS))
    text = " ".join(citation.text[first:last].split())
    return "..." * (first > sentence.start) + text + "..." * (last < sentence.end)

"""Turning text into the terms that passages are found by."""

import functools
import itertools
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import regex
import Stemmer

# These scripts put no spaces between words, so they are indexed by characters and their pairs.
# Korean has spaces, but joins particles to its words.
_UNSPACED = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff70\uff9e\uff9f\p{Hangul}"
    r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
)
# A run of one of those scripts, or a word or identifier in any other.
_WORD = regex.compile(rf"[[{_UNSPACED}]&&\w]{{1,64}}|[\w\xad--[{_UNSPACED}]]{{1,64}}", regex.V1)
_IS_UNSPACED = regex.compile(rf"[{_UNSPACED}]").match
# The parts of an identifier: parse, HTTP, Header and 2 in `parseHTTPHeader_2`.
_PART = regex.compile(r"\d+|\p{Lu}+(?![\p{Ll}\p{M}])|\p{Lu}?[^\p{Lu}\d_]+")
# Accents, and the optional vowel marks of Hebrew and Arabic. Other scripts' marks are letters, and
# so is the breve of Cyrillic's short i.
_ACCENTS = regex.compile(
    r"[\u0300-\u036f\u0591-\u05c7\u0610-\u061a\u064b-\u065f\p{Cf}](?<!\u0438\u0306)"
)
# Letters that Unicode does not take apart.
_PLAIN_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe"}
)
# Snowball's stemmer for each script, by the first word of its letters' names.
_STEMMERS = {
    "ARABIC": "arabic",
    "ARMENIAN": "armenian",
    "CYRILLIC": "russian",
    "DEVANAGARI": "hindi",
    "GREEK": "greek",
    "LATIN": "english",
    "TAMIL": "tamil",
}
# A word's first letters are a term too. They stand in for the stemmers of the other languages
# that share a script, which could not be told apart in a query of three words.
_PREFIX_LETTERS = 5
_PREFIX_WEIGHT, _QUESTION_WEIGHT = 0.5, 0.1


class Word(NamedTuple):
    """The characters `start:end` of a text, with the term that stands for them."""

    stem: str
    start: int
    end: int


def terms_of(text: str) -> list[str]:
    """Return the terms of `text`, in order and with repeats."""
    return [term for word in _WORD.findall(text) for term in _terms_of_word(word)]


def weight_of(term: str) -> float:
    """Return how much a term of a query counts, beside its rarity."""
    if term in QUESTION_TERMS:
        return _QUESTION_WEIGHT
    return _PREFIX_WEIGHT if term.endswith("*") else 1.0


def located_words(text: str) -> Iterator[Word]:
    """Yield the words of `text`. In unspaced scripts, each pair of characters counts as one."""
    for match in _WORD.finditer(text):
        if _IS_UNSPACED(match[0]):
            for start in range(match.start(), max(match.start() + 1, match.end() - 1)):
                end = min(start + 2, match.end())
                yield Word(unicodedata.normalize("NFKC", text[start:end]), start, end)
        elif terms := _terms_of_word(match[0]):
            yield Word(terms[0], *match.span())


@functools.lru_cache(maxsize=1 << 17)
def _terms_of_word(word: str) -> tuple[str, ...]:
    """Return the terms of one match of `_WORD`. The first stands for the whole of it."""
    word = unicodedata.normalize("NFKC", word)
    if _IS_UNSPACED(word):
        return *word, *map("".join, itertools.pairwise(word))
    parts = _PART.findall(word)
    whole = _stem_and_prefix("".join(parts))
    if len(parts) == 1:
        return whole
    return tuple(dict.fromkeys(itertools.chain(whole, *map(_stem_and_prefix, parts))))


@functools.lru_cache(maxsize=1 << 17)
def _stem_and_prefix(word: str) -> tuple[str, ...]:
    word = _folded(word)
    if not word:
        return ()
    language = _STEMMERS.get(unicodedata.name(word[0], "").partition(" ")[0])
    # A stemmer has state, and is cheap to make, so threads do not share one.
    stem = Stemmer.Stemmer(language, 0).stemWord(word) if language else word
    if len(word) >= _PREFIX_LETTERS and word.isalpha():
        return stem, f"{word[:_PREFIX_LETTERS]}*"
    return (stem,)


def _folded(word: str) -> str:
    """Return `word` without letter case and accents."""
    if word.isascii():
        return word.lower()
    plain = _ACCENTS.sub("", unicodedata.normalize("NFD", word.casefold()))
    return unicodedata.normalize("NFC", plain).translate(_PLAIN_LETTERS)


# These make a sentence a question. They are rare in documents, and still say nothing of a subject.
QUESTION_TERMS = frozenset(terms_of("what which who whom whose when where why how did do does"))

"""Turning text into the terms that passages are found by."""

import functools
import itertools
import re
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import regex
import Stemmer

# These scripts put no spaces between words, so they are indexed by characters and their pairs.
# Korean has spaces, but joins particles to its words.
_UNSPACED = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff70\uff9e\uff9f\p{Hangul}"
    r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
)
_LONGEST = 64  # characters. A longer word is cut
# A run of one of those scripts, or a word or identifier in any other.
_WORD = regex.compile(
    rf"[[{_UNSPACED}]&&\w]{{1,{_LONGEST}}}|[\w\xad--[{_UNSPACED}]]{{1,{_LONGEST}}}", regex.V1
)
_IS_UNSPACED = regex.compile(rf"[{_UNSPACED}]").match
# The parts of an identifier: parse, HTTP, Header and 2 in `parseHTTPHeader_2`.
_PART = regex.compile(r"\d+|\p{Lu}+(?![\p{Ll}\p{M}])|\p{Lu}?[^\p{Lu}\d_]+")
# The same for ASCII, where the standard library is several times as fast.
_ASCII_PART = re.compile(r"[0-9]+|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ASCII_SEPARATORS = bytes(x if x > 127 or re.match(r"\w", chr(x)) else 32 for x in range(256))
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
    return [term for word in _WORD.findall(text) for term in _remembered_terms(word)]


def rough_words(text: str) -> list[bytes]:
    """Split `text` quickly, and only where a word ends. `terms_of_rough` goes on from there."""
    return text.encode().translate(_ASCII_SEPARATORS).split()


def terms_of_rough(word: bytes) -> Sequence[str]:
    """Return the terms of one of the `rough_words`."""
    text = word.decode()
    return _terms_of_word(text) if len(word) <= _LONGEST and word.isascii() else terms_of(text)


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
        elif terms := _remembered_terms(match[0]):
            yield Word(terms[0], *match.span())


def _terms_of_word(word: str) -> tuple[str, ...]:
    """Return the terms of one match of `_WORD`. The first stands for the whole of it."""
    if word.isascii():
        parts = _ASCII_PART.findall(word)
    elif _IS_UNSPACED(word := unicodedata.normalize("NFKC", word)):
        return *word, *map("".join, itertools.pairwise(word))
    else:
        parts = _PART.findall(word)
    whole = _stem_and_prefix("".join(parts))
    if len(parts) == 1:
        return whole
    return tuple(dict.fromkeys(sum(map(_remembered_stem_and_prefix, parts), whole)))


def _stem_and_prefix(word: str) -> tuple[str, ...]:
    if word.isascii():
        word = word.lower()
        language = "english" if word.isalpha() else None
    else:
        word = _folded(word)
        if word.isascii():
            return _stem_and_prefix(word)
        language = _STEMMERS.get(unicodedata.name(word[0], "").partition(" ")[0])
    if not word:
        return ()
    stem = _stemmer(language, threading.get_ident()).stemWord(word) if language else word
    if len(word) >= _PREFIX_LETTERS and word.isalpha():
        return stem, f"{word[:_PREFIX_LETTERS]}*"
    return (stem,)


_remembered_terms = functools.lru_cache(1 << 16)(_terms_of_word)
_remembered_stem_and_prefix = functools.lru_cache(1 << 17)(_stem_and_prefix)


@functools.lru_cache(256)
def _stemmer(language: str, thread: int) -> Any:
    """Return a stemmer for one thread alone, as it has state."""
    return Stemmer.Stemmer(language, 0)


def _folded(word: str) -> str:
    """Return `word` without letter case and accents."""
    plain = _ACCENTS.sub("", unicodedata.normalize("NFD", word.casefold()))
    return unicodedata.normalize("NFC", plain).translate(_PLAIN_LETTERS)


# These make a sentence a question. They are rare in documents, and still say nothing of a subject.
QUESTION_TERMS = frozenset(terms_of("what which who whom whose when where why how did do does"))

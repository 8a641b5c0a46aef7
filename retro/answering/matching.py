"""Comparing a text with the answers that are known to be right."""

import re
from collections.abc import Iterable

import regex

DO_NOT_KNOW = "I don't know."  # what a model is taught to say where there is no answer
_ARTICLES = {"a", "an", "the"}
_PUNCTUATION = regex.compile(r"[\p{P}$+<=>^`|~]")
_DECLINING = re.compile(
    r"\b(i (do not|don.t|cannot|can.t) (know|answer|find|say|tell)|i.m (sorry|not sure|unable)"
    r"|(text|passage|context|document)s? (does not|doesn.t|do not|don.t) "
    r"(say|mention|provide|contain|specify|state)|no information)\b",
    re.IGNORECASE,
)
_DECLINING_WITHIN = 120  # characters. Later in a reply, such words only qualify it


def normalized_words(text: str) -> list[str]:
    """Return the words that SQuAD compares: no letter case, punctuation or English articles."""
    plain = _PUNCTUATION.sub("", text.casefold()).split()
    words = [word for word in plain if word not in _ARTICLES]
    return words or plain or text.split()  # the answers "A" and "-" must keep a word


def holds_answer(text: str, answers: Iterable[str]) -> bool:
    """Return whether `text` has all the words of one of `answers` in a row, whatever their case."""
    # Punctuation is dropped, as SQuAD does, and also taken for a space, as in "Tesla's".
    for space in ("", " "):
        spelt = " ".join(normalized_words(_PUNCTUATION.sub(space, text)))
        for answer in answers:
            wanted = " ".join(normalized_words(_PUNCTUATION.sub(space, answer)))
            if wanted and wanted in spelt and _is_whole(wanted, spelt):
                return True
    return False


def declines(reply: str) -> bool:
    """Return whether an English reply says that it does not know."""
    return bool(_DECLINING.search(reply, endpos=_DECLINING_WITHIN))


def _is_whole(words: str, text: str) -> bool:
    """Return whether `words` stand in `text` other than as part of a Latin word or a number."""
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(words)}(?![a-z0-9])", text))

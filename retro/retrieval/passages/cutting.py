"""Cutting a document into passages: its paragraphs, joined or cut at sentences to a size."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

# Text with long words or without spaces, such as code or Chinese, is measured by its bytes.
_BYTES_PER_WORD = 8
_HAS_WORD = regex.compile(r"[\p{L}\p{N}]").search
# An empty line ends a paragraph. So does the end of a line that is too long to have been wrapped.
_PARAGRAPH_END = re.compile(r"\n(?:(?:[^\S\n]*+\n)++|(?<=[^\n]{200}\n))")
_CLOSERS = r"[\p{Pe}\p{Pf}\"']{0,3}+"
# A full stop after an initial or a title, or before a small letter, is an abbreviation's.
_SENTENCE_END = regex.compile(
    rf"(?:[!?]|\.(?<!\b(?:\p{{L}}|Mrs?|Ms|Dr|St|No|vs)\.)){_CLOSERS}\s++(?!\p{{Ll}})"
    rf"|[.!?]{_CLOSERS}\r?\n"
    rf"|[\p{{Sentence_Terminal}}--[.!?]]++{_CLOSERS}",
    regex.V1,
)
# Where text that is too long is cut, best first.
_CUTS = _SENTENCE_END, re.compile(r"\n"), re.compile(r"\s+"), regex.compile(r".{32}\p{M}{0,4}")
_Pattern = re.Pattern[str] | regex.Pattern[str]


class Span(NamedTuple):
    """The characters `start:end` of a text, which are `size` words."""

    start: int
    end: int
    size: float


def cut_passages(text: str, size: int, page_starts: Sequence[int] = ()) -> list[Span]:
    """Return the passages of `text`, of at most `size` words. None runs over a page's end.

    Together they hold every letter and digit. One that is short, like a heading, is joined to the
    next, or else to the one before.
    """
    passages = []
    for start, end in itertools.pairwise([0, *page_starts, len(text)]):
        paragraphs = _split(text, start, end, _PARAGRAPH_END)
        parts = (part for paragraph in paragraphs for part in _fitted(text, paragraph, size, _CUTS))
        passages += _joined(parts, size // 4, size)
    return [span for span in passages if _HAS_WORD(text, span.start, span.end)]


def sentences(text: str) -> list[Span]:
    """Return the sentences of `text`."""
    paragraphs = _split(text, 0, len(text), _PARAGRAPH_END)
    return [
        span for start, end, _ in paragraphs for span in _split(text, start, end, _SENTENCE_END)
    ]


def _split(text: str, start: int, end: int, cut: _Pattern) -> Iterator[Span]:
    """Cut `text[start:end]` after each match of `cut`, and trim the parts' white space."""
    for stop in itertools.chain((match.end() for match in cut.finditer(text, start, end)), [end]):
        part = text[start:stop].rstrip()
        if trimmed := part.lstrip():
            size = max(len(trimmed.split()), len(trimmed.encode()) / _BYTES_PER_WORD)
            yield Span(start + len(part) - len(trimmed), start + len(part), size)
        start = stop


def _fitted(text: str, span: Span, size: int, cuts: Sequence[_Pattern]) -> list[Span]:
    """Cut `span` into parts of at most `size` words and of about one length, by the best `cuts`."""
    if span.size <= size or not cuts:
        return [span]
    pieces = _split(text, span.start, span.end, cuts[0])
    parts = (part for piece in pieces for part in _fitted(text, piece, size, cuts[1:]))
    even = span.size / math.ceil(span.size / size)
    return _joined(parts, 0.9 * even, size)


def _joined(spans: Iterator[Span], enough: float, most: int) -> list[Span]:
    """Join neighbouring `spans` until each has `enough` words, but never past `most`."""
    joined: list[Span] = []
    for span in spans:
        if joined and joined[-1].size < enough and (both := _both(joined[-1], span)).size <= most:
            joined[-1] = both
        else:
            joined.append(span)
    if len(joined) > 1 and joined[-1].size < enough and _both(*joined[-2:]).size <= most:
        joined[-2:] = [_both(*joined[-2:])]
    return joined


def _both(first: Span, second: Span) -> Span:
    gap = (second.start - first.end) // _BYTES_PER_WORD
    return Span(first.start, second.end, first.size + gap + second.size)

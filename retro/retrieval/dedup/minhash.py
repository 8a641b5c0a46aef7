"""Near-duplicates: documents whose sets of 13-word runs have a Jaccard similarity of 0.8."""

import re
from collections.abc import Iterable

import numpy as np

from retro.retrieval.index.kernels import compiled
from retro.store.arrays import Array

SIGNATURE_BYTES = 256  # one for each hash function. Eight make a band
_WORDS = 13
_LEAST_AGREEING = 205  # 0.8 of the bytes
_COMPARISONS = 32  # with earlier documents of a bucket, which keeps templates from taking n²
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_OLDEST = np.uint64(pow(int(_MULTIPLIER), _WORDS, 1 << 64))
# By a character's first byte. ASCII's punctuation and all from U+0800 on stand alone, so that
# minified code and Chinese have words too.
_SPACE, _LETTER, _ALONE, _CONTINUATION = range(4)
_KINDS = np.full(256, _ALONE, np.uint8)
_KINDS[: ord(" ") + 1] = _SPACE
_KINDS[[byte for byte in range(0x80) if chr(byte).isalnum()]] = _LETTER
_KINDS[0x80:0xC0] = _CONTINUATION
_KINDS[0xC0:0xE0] = _LETTER
_PIECE = re.compile(r".{1,65536}\S*", flags=re.DOTALL)  # whole words, as a last sigma differs

_compiled = compiled()


def signatures_of(texts: Iterable[str]) -> Array:
    """Return the MinHash signatures of `texts`, as uint8 [texts, 256].

    The share of bytes in which two agree estimates their texts' Jaccard similarity.
    """
    rows = [_signature(np.frombuffer(_lowered(text), np.uint8)) for text in texts]
    return np.array(rows, np.uint8).reshape(-1, SIGNATURE_BYTES)


def _lowered(text: str) -> bytes:
    """Return `text` in lower case, a piece at a time, as `lower` takes 12 bytes a character."""
    return b"".join(piece[0].lower().encode() for piece in _PIECE.finditer(text))


@_compiled
def _mixed(value: np.uint64) -> np.uint64:
    value = (value ^ value >> np.uint64(32)) * _MULTIPLIER
    value = (value ^ value >> np.uint64(29)) * _MULTIPLIER
    return value ^ value >> np.uint64(32)


@_compiled
def _signature(text: Array) -> Array:
    """Return the signature of UTF-8 `text`. The hashes are part of the stored format.

    A text of under 13 words counts as one run.
    """
    factors = np.empty(SIGNATURE_BYTES, np.uint32)
    for function in range(SIGNATURE_BYTES):
        factors[function] = _mixed(np.uint64(function + 1)) | np.uint64(1)
    least = np.full(SIGNATURE_BYTES, 0xFFFFFFFF, np.uint32)
    recent = np.zeros(_WORDS, np.uint64)
    run, word, count, current = np.uint64(0), np.uint64(0), 0, _SPACE
    for position in range(len(text) + 1):
        is_end = position == len(text)
        kind = _SPACE if is_end else _KINDS[text[position]]
        if kind != _CONTINUATION and not kind == current == _LETTER:
            if current != _SPACE:
                word = _mixed(word)
                run = run * _MULTIPLIER + word - recent[count % _WORDS] * _OLDEST
                recent[count % _WORDS], count = word, count + 1
            if (current != _SPACE and count >= _WORDS) or (is_end and count < _WORDS):
                low, high = np.uint32(_mixed(run)), np.uint32(_mixed(run) >> np.uint64(32))
                for function in range(SIGNATURE_BYTES):
                    hashed = np.uint32(factors[function] * low + high)
                    least[function] = min(least[function], hashed)
            word, current = np.uint64(0), kind
        if not is_end:
            word = (word + np.uint64(text[position])) * _MULTIPLIER
    return (least * _MULTIPLIER >> np.uint64(56)).astype(np.uint8)


def bands_of(signatures: Array) -> Array:
    """Return the bands [documents, 32]. Near-duplicates share at least one, 997 times in 1000."""
    return signatures.view(np.uint64)


def group_labels(signatures: Array, links: Array | None = None) -> Array:
    """Label each document with the first one that a chain of near-duplicates joins it to.

    `links` [count, 2] joins further pairs.
    """
    leaders, signatures = np.arange(len(signatures)), signatures.view()
    signatures.flags.writeable = False  # as a mapped one is, so that one compilation serves
    for band in bands_of(signatures).T:
        keys = band.copy()
        _join_similar(leaders, signatures, keys, np.argsort(keys, kind="stable"))
    _join_and_flatten(leaders, np.zeros((0, 2), np.int64) if links is None else links)
    return leaders


@_compiled
def _leader(leaders: Array, document: int) -> int:
    """Return the root of `document` in the union-find forest `leaders`."""
    while leaders[document] != document:
        leaders[document] = leaders[leaders[document]]
        document = leaders[document]
    return document


@_compiled
def _join(leaders: Array, one: int, other: int) -> None:
    one, other = _leader(leaders, one), _leader(leaders, other)
    leaders[max(one, other)] = min(one, other)


@_compiled
def _join_similar(leaders: Array, signatures: Array, keys: Array, order: Array) -> None:
    """Join the near-duplicates among the documents that share a band, which `order` sorts by."""
    for position, one in enumerate(order):
        for other in order[max(0, position - _COMPARISONS) : position][::-1]:
            if keys[other] != keys[one]:
                break
            if _leader(leaders, one) != _leader(leaders, other):
                agreeing = 0
                for function in range(SIGNATURE_BYTES):
                    agreeing += signatures[one, function] == signatures[other, function]
                if agreeing >= _LEAST_AGREEING:
                    _join(leaders, one, other)


@_compiled
def _join_and_flatten(leaders: Array, links: Array) -> None:
    for one, other in links:
        _join(leaders, one, other)
    for document in range(len(leaders)):
        leaders[document] = leaders[leaders[document]]

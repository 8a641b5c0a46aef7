"""Look-ups by counting in the documents themselves."""

import math
from collections import Counter
from itertools import pairwise

from retro.config.model import CONTINUATIONS
from retro.retrieval.suffixes.kernels import OCCURRENCES
from retro.retrieval.suffixes.sorting import MAX_SUFFIX


def occurrences(texts, suffix):
    """The length, next token and shared pairs of each place that ends like `suffix`, best first.

    Equally long ones are in order of their reversed text, outwards from the suffix's own place.
    """
    wanted, above, below = [*suffix[::-1][:MAX_SUFFIX]], [], []
    wanted = wanted[: wanted.index(-1)] if -1 in wanted else wanted
    own_pairs = set(pairwise(wanted))
    for text in texts:
        for end in (end for end in range(len(text) - 1) if wanted[:1] == [text[end]]):
            before = [*text[max(0, end + 1 - MAX_SUFFIX) : end + 1][::-1], math.inf][:MAX_SUFFIX]
            pairs = [*zip(before, wanted, strict=False), (0, 1)]
            length = [a == b for a, b in pairs].index(False)
            shared = sum(pair in own_pairs for pair in pairwise(before[length:]))
            (above if before >= wanted else below).append((before, length, text[end + 1], shared))
    above, below = (sorted(side, key=lambda x: x[0]) for side in (above, below))
    return sorted((x[1:] for x in above + below[::-1]), key=lambda x: -x[0])


def counted(texts, suffix):
    best, rows = occurrences(texts, suffix)[:OCCURRENCES], []
    found = [x[:2] for x in best]
    for token, total in Counter(token for _, token in found).items():
        length = max(n for n, other in found if other == token)
        standing = [sum(n >= least for n, _ in found) for least in (length, length + 1)]
        shared = max(pairs for _, other, pairs in best if other == token)
        rows.append([token, length, found.count((length, token)), total, *standing, shared])
    rows.sort(key=lambda row: (-row[1], -row[3]))
    return (rows + [[0] * 7] * CONTINUATIONS)[:CONTINUATIONS]


def assert_counts(matches, texts, tokens):
    assert matches.tolist() == [counted(texts, tokens[: n + 1]) for n in range(len(tokens))]


def texts_of(store, keep=lambda name: True):
    return [store.document(n)[2].tolist() for n in store.present if keep(store.document_id(n))]

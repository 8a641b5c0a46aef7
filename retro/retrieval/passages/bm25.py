"""BM25 over the shards of a passage index."""

from collections.abc import Iterator, Sequence

import numpy as np

from retro.retrieval.index.kernels import compiled
from retro.retrieval.passages.shard import PassageShard, hashes_of
from retro.retrieval.passages.words import terms_of, weight_of
from retro.store.arrays import Array

# These were chosen on SQuAD's training set.
K1, B = 0.8, 0.7
# All the terms of a conversation weigh as much as this many of the rarest. That tells a follow-up's
# subject, and is too little to hold a new question to the old one.
_CONVERSATION_TERMS = 1.2


class BM25:
    """Scores the passages of `shards`. `is_present` has a mask for each, or None for all.

    The statistics are of the passages that are present, so edits give the scores of a new database.
    """

    def __init__(self, shards: Sequence[PassageShard], is_present: Sequence[Array | None]) -> None:
        self._shards, self._is_present = shards, is_present
        lengths = [
            shard.lengths if mask is None else shard.lengths[mask]
            for shard, mask in zip(shards, is_present, strict=True)
        ]
        self.num_passages = sum(map(len, lengths))
        total = sum(float(x.sum(dtype=np.float64)) for x in lengths)
        self._mean_length = total / self.num_passages if total else 1.0

    def frequencies(self, terms: Sequence[str]) -> Array:
        """Count the passages that hold each of `terms`."""
        return self._look_up(terms)[1]

    def idf(self, frequencies: Array) -> Array:
        """Return the weights of terms that so many passages hold."""
        return np.log((self.num_passages + 1) / (frequencies + 0.5))

    def scores(self, query: str, conversation: str = "") -> Iterator[Array]:
        """Yield each shard's scores [passages]. One with none of the terms has 0."""
        own = dict.fromkeys(terms_of(query.casefold()))
        terms = list(own | dict.fromkeys(terms_of(conversation.casefold())))
        spans, frequencies = self._look_up(terms)
        weights = self.idf(frequencies) * [*map(weight_of, terms)] * (frequencies > 0)
        if total := weights[len(own) :].sum():
            allowed = _CONVERSATION_TERMS * self.idf(np.array(1))
            weights[len(own) :] *= min(0.7, allowed / total)
        weights = (weights * (K1 + 1)).astype(np.float32)
        for shard, found in zip(self._shards, spans, strict=True):
            scores = np.zeros(len(shard), np.float32)
            norms = shard.lengths * (K1 * B / self._mean_length) + K1 * (1 - B)
            _accumulate(scores, found, weights, shard.postings, shard.counts, norms)
            yield scores

    def _look_up(self, terms: Sequence[str]) -> tuple[list[Array], Array]:
        """Return each shard's spans [terms, 2] of postings, and the terms' frequencies."""
        hashes = hashes_of(terms)
        bounds = np.stack([hashes - 1, hashes], axis=1)
        spans, frequencies = [], np.zeros(len(terms), np.int64)
        for shard, mask in zip(self._shards, self._is_present, strict=True):
            spans.append(found := shard.first_posting[shard.terms.searchsorted(bounds, "right")])
            if mask is None:
                frequencies += found[:, 1] - found[:, 0]
            else:
                _count_present(frequencies, found, shard.postings, mask)
        return spans, frequencies


@compiled(error_model="numpy")
def _accumulate(
    scores: Array, spans: Array, weights: Array, postings: Array, counts: Array, norms: Array
) -> None:
    for term in range(len(spans)):
        start, stop = spans[term]
        weight, holders, times = weights[term], postings[start:stop], counts[start:stop]
        for n in range(len(holders)):
            passage, count = holders[n], np.float32(times[n])
            if passage < len(scores):  # which a damaged file could otherwise write past
                scores[passage] += weight * count / (count + norms[passage])


@compiled()
def _count_present(frequencies: Array, spans: Array, postings: Array, is_present: Array) -> None:
    for term in range(len(spans)):
        for passage in postings[spans[term, 0] : spans[term, 1]]:
            frequencies[term] += passage < len(is_present) and is_present[passage]

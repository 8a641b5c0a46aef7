"""Search by shared token n-grams, weighted by rarity.

A term's weight comes from its count among the chunks that the query may see, and scores are
integers. So results do not depend on how the index is sharded, and an excluded document counts as
if it were not there. The exception is what a large shard leaves out, as `postings.py` says.
"""

from collections.abc import Sequence

import numpy as np

from retro.retrieval.index.kernels import (
    ExcludedRanges,
    Ranking,
    Scratch,
    count_visible,
    find_terms,
    rank_postings,
)
from retro.retrieval.index.postings import ORDERS, hash_terms
from retro.retrieval.index.shard import IndexShard
from retro.store.arrays import Array

# A query reads its rarest terms' postings, up to a budget that bounds its time. Lists of postings
# grow with the corpus, so the budget is a share of its chunks, between these two limits.
FEWEST_POSTINGS, MOST_POSTINGS = 2048, 8192
_CHUNKS_PER_POSTING = 64
_SCORE_UNIT = 256


def search_terms(
    shards: Sequence[tuple[int, IndexShard]],
    queries: Array,
    k: int,
    excluded: ExcludedRanges,
    num_chunks: int,
    continuing: bool,
) -> Ranking:
    """Rank the chunks that share a term with the tokens `queries` [q, length].

    Each of `shards` comes with its first chunk. Rarity is measured against `num_chunks`. With
    `continuing`, a query's last tokens count most, as suits a search for the text that follows it.
    """
    budget = min(MOST_POSTINGS, max(FEWEST_POSTINGS, num_chunks // _CHUNKS_PER_POSTING))
    orders = min((shard.postings.orders for _, shard in shards), key=len, default=ORDERS)
    terms = hash_terms(np.ascontiguousarray(queries, dtype=np.int64), orders)
    counts, found = np.zeros_like(terms), np.empty((len(shards), *terms.shape, 2), np.int64)
    for (first, shard), spans in zip(shards, found, strict=True):
        index = shard.postings
        find_terms(terms, index.bucket_shift, index.buckets, index.keys, index.starts, spans)
        count_visible(spans, index.postings, first, excluded, budget + 1, counts)

    emphasis = _emphasis(queries.shape[1], orders) if continuing else np.ones(terms.shape[1])
    limits = _reading_limits(counts, orders, emphasis, budget)
    rarity = np.log1p(num_chunks / np.maximum(counts, 1))
    weights = np.ceil(rarity * emphasis * _SCORE_UNIT).astype(np.int64)

    ranking, scratch = Ranking.empty(len(queries), k), Scratch.for_postings(budget)
    for (first, shard), spans in zip(shards, found, strict=True):
        postings, passages = shard.postings.postings, shard.passages
        rank_postings(ranking, spans, postings, passages, first, excluded, limits, weights, scratch)
    return ranking._replace(scores=ranking.scores / _SCORE_UNIT)


def _emphasis(length: int, orders: Array) -> Array:
    """Return a factor for each term of a query: less for single tokens, and more near its end."""
    return np.outer(1 + np.exp(-np.arange(length) / 4) / 2, np.where(orders == 1, 0.5, 1)).ravel()


def _reading_limits(counts: Array, orders: Array, emphasis: Array, budget: int) -> Array:
    """Return how many postings to read for each term [q, terms], rarest first, within `budget`."""
    # Counting stops past the budget. Among such common terms, longer ones are guessed to be rarer.
    guesses = 64 * budget / np.resize(orders, len(emphasis)) ** 2
    costs = np.where(counts > budget, guesses, counts) / emphasis
    order = np.argsort(costs, axis=1, kind="stable")
    ranked = np.take_along_axis(counts, order, axis=1)
    left = budget - ranked.cumsum(axis=1) + ranked
    limits = np.empty_like(counts)
    np.put_along_axis(limits, order, left.clip(0, ranked), axis=1)
    return limits

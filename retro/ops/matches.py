"""Attention to the neighbour tokens that follow a copy of the query's own token.

A token's score is the query's for its match length, plus its neighbour's. One more candidate has
the score 0 and no value, so a query that trusts no match reads little.

Shapes: w windows of s queries, each with r neighbours of l tokens, k = r * l in all.
"""

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor


def match_attention(
    by_length: Tensor, by_neighbor: Tensor, match: Tensor, values: Tensor, dropout: float = 0.0
) -> Tensor:
    """Average `values` [w, k, kv heads, size] into [w, s, heads * size].

    The scores are `by_length` [w, s, heads, MAX_MATCH] and `by_neighbor` [w, r, heads]. `match`
    [w, s, k] holds the match lengths, and 0 at tokens that are not to be read.
    """
    lengths = repeat(match, "w s k -> w s h k", h=by_length.shape[2])
    scores = F.pad(by_length, (1, 0), value=-torch.inf).gather(-1, lengths)
    scores = scores.unflatten(-1, (by_neighbor.shape[1], -1)) + by_neighbor.mT[:, None, ..., None]
    weights = F.pad(scores.flatten(-2), (0, 1)).softmax(-1)[..., :-1].to(values.dtype)
    grouped = rearrange(weights, "w s (kv g) k -> w kv (s g) k", kv=values.shape[2])
    attended = F.dropout(grouped, dropout) @ values.transpose(1, 2)
    return rearrange(attended, "w kv (s g) e -> w s (kv g e)", s=match.shape[1])


def sparse_match_attention(
    by_length: Tensor,
    by_neighbor: Tensor,
    match: Tensor,
    tokens: Tensor,
    table: Tensor,
    dropout: float = 0.0,
) -> Tensor:
    """The same for the values `table` [vocabulary, kv heads, size] at `tokens` [w, k].

    It visits only the p matches, a few in a hundred of all pairs, so shapes depend on the text.
    """
    (windows, slots, heads, longest), neighbors = by_length.shape, by_neighbor.shape[1]
    window, slot, place = match.nonzero(as_tuple=True)  # each [p], in the order of their queries
    query, rank = window * slots + slot, place // (match.shape[2] // neighbors)
    length = match[window, slot, place] - 1
    scores = rearrange(by_length, "w s h n -> h (w s n)").index_select(1, query * longest + length)
    scores = scores + by_neighbor.flatten(0, 1).T.index_select(1, window * neighbors + rank)
    weights = F.dropout(_softmax_by_query(scores, query, windows * slots), dropout)

    # One weighted bag of rows for each head and query, so that no value is copied for a match.
    head, kv_heads = torch.arange(heads, device=query.device)[:, None], table.shape[1]
    rows = tokens[window, place] * kv_heads + head // (heads // kv_heads)
    starts = torch.searchsorted(query, torch.arange(windows * slots, device=query.device))
    attended = F.embedding_bag(
        rows.flatten(),
        table.flatten(0, 1).to(weights.dtype),  # as a row's gradient is a long sum
        (head * len(query) + starts).flatten(),
        mode="sum",
        per_sample_weights=weights.flatten(),
    )
    return rearrange(attended, "(h w s) e -> w s (h e)", h=heads, s=slots).to(table.dtype)


def _softmax_by_query(scores: Tensor, query: Tensor, queries: int) -> Tensor:
    """Of `scores` [heads, p], among those with the same `query` [p] and a further score of 0."""
    zeros = scores.new_zeros(len(scores), queries)
    highest = zeros.scatter_reduce(1, query.expand_as(scores), scores.detach(), "amax")
    powers = (scores - highest.index_select(1, query)).exp()
    return powers / (-highest).exp().index_add(1, query, powers).index_select(1, query)

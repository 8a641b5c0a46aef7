"""Sparse match attention. It visits only the matches, a few percent of all query-token pairs."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


def sparse_match_attention(
    by_length: Tensor,
    by_neighbor: Tensor,
    match: Tensor,
    tokens: Tensor,
    table: Tensor,
    dropout: float,
) -> Tensor:
    """Compute `Backend.table_match_attention`. Shapes depend on p, the number of matches."""
    windows, slots, heads, longest = by_length.shape
    neighbors = by_neighbor.shape[1]
    window, slot, column = match.nonzero(as_tuple=True)  # each [p], in the order of their queries
    query = window * slots + slot
    rank = column // (match.shape[2] // neighbors)
    length = match[window, slot, column].long() - 1
    scores = rearrange(by_length, "w s h n -> h (w s n)").index_select(1, query * longest + length)
    scores = scores + by_neighbor.flatten(0, 1).T.index_select(1, window * neighbors + rank)
    weights = F.dropout(_softmax_by_query(scores, query, windows * slots), dropout)

    # `embedding_bag` sums the weighted rows for each head and query without copying them.
    head = torch.arange(heads, device=query.device)[:, None]
    kv_heads = table.shape[1]
    rows = tokens[window, column] * kv_heads + head // (heads // kv_heads)
    starts = torch.searchsorted(query, torch.arange(windows * slots, device=query.device))
    attended = F.embedding_bag(
        rows.flatten(),
        table.flatten(0, 1).to(weights.dtype),  # a row's gradient sums over many matches
        (head * len(query) + starts).flatten(),
        mode="sum",
        per_sample_weights=weights.flatten(),
    )
    return rearrange(attended, "(h w s) e -> w s h e", h=heads, s=slots).to(table.dtype)


def _softmax_by_query(scores: Tensor, query: Tensor, queries: int) -> Tensor:
    """Take a softmax of `scores` [heads, p] for each value of `query` [p], with an extra 0."""
    zeros = scores.new_zeros(len(scores), queries)
    row_max = zeros.scatter_reduce(1, query.expand_as(scores), scores.detach(), "amax")
    powers = (scores - row_max.index_select(1, query)).exp()
    row_sum = (-row_max).exp().index_add(1, query, powers)
    return powers / row_sum.index_select(1, query)

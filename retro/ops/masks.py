"""Padding and documents as ids, and the 3-D masks that those ids describe."""

import torch
from torch import Tensor

PADDING = -1  # the document id of a padded position


def document_ids(tokens: Tensor, pad_id: int, eos_id: int | None) -> Tensor:
    """Number the documents of `tokens` [b, n]. An end-of-text token is in the one that it ends."""
    ends = torch.zeros_like(tokens, dtype=torch.bool) if eos_id is None else tokens == eos_id
    return number_documents(ends, tokens != pad_id)


def number_documents(ends: Tensor, real: Tensor) -> Tensor:
    """As `document_ids`, from flags [b, n] for each document's last token and for real tokens."""
    return (ends.cumsum(-1) - ends.long()).masked_fill(~real, PADDING)


def document_positions(documents: Tensor) -> Tensor:
    """For each position of `documents` [b, n], how many tokens of its document precede it."""
    order = documents.argsort(stable=True)
    ranked = documents.gather(1, order)
    ranks = torch.arange(documents.shape[1], device=documents.device)
    starts = (ranks * (ranked != ranked.roll(1, 1))).cummax(1).values
    return torch.zeros_like(order).scatter(1, order, ranks - starts)


def padding_mask(real_queries: Tensor, real_keys: Tensor) -> Tensor:
    """From [b, q] and [b, k], true at real tokens, make [b, q, k], true where forbidden."""
    return ~(real_queries[:, :, None] & real_keys[:, None, :])


def causal_mask(real_queries: Tensor, real_keys: Tensor) -> Tensor:
    """As `padding_mask`, and key j is also forbidden to query i when j > i."""
    forbidden = padding_mask(real_queries, real_keys)
    return forbidden | torch.ones_like(forbidden).triu(1)


def document_mask(documents: Tensor) -> Tensor:
    """The decoder's mask [b, n, n] for `documents` [b, n]: causal, and within one document."""
    real = documents != PADDING
    return causal_mask(real, real) | (documents[:, :, None] != documents[:, None, :])

"""Padding and documents as ids, and their masks. Every mask is true where a query sees a key."""

import torch
from torch import Tensor

PADDING = -1  # the document id of a padded position


def document_ids(tokens: Tensor, pad_id: int, eos_id: int | None) -> Tensor:
    """Number the documents of `tokens` [b, n]. An end-of-text token is in the one that it ends."""
    ends = torch.zeros_like(tokens, dtype=torch.bool) if eos_id is None else tokens == eos_id
    return number_documents(ends, tokens != pad_id)


def number_documents(ends: Tensor, is_token: Tensor) -> Tensor:
    """As `document_ids`, from flags [b, n] for each document's last token and for real tokens."""
    return (ends.cumsum(-1) - ends.long()).masked_fill(~is_token, PADDING)


def document_positions(documents: Tensor) -> Tensor:
    """For each position of `documents` [b, n], how many tokens of its document precede it."""
    order = documents.argsort(stable=True)
    ranked = documents.gather(1, order)
    ranks = torch.arange(documents.shape[1], device=documents.device)
    starts = (ranks * (ranked != ranked.roll(1, 1))).cummax(1).values
    return torch.zeros_like(order).scatter(1, order, ranks - starts)


def same_document(queries: Tensor, keys: Tensor) -> Tensor:
    """Return the mask [b, q, k] that pairs the document ids `queries` [b, q] and `keys` [b, k]."""
    return (queries[:, :, None] == keys[:, None, :]) & (keys != PADDING)[:, None, :]


def document_mask(documents: Tensor, window: int | None = None) -> Tensor:
    """Return the decoder's mask [b, n, n] for `documents` [b, n]: causal, and within a document.

    With a sliding `window`, a query sees only that many of its document's latest tokens.
    """
    mask = same_document(documents, documents).tril()
    if window is None:
        return mask
    positions = document_positions(documents)
    return mask & (positions[:, None, :] > positions[:, :, None] - window)

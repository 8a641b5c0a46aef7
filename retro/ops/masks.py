"""Padding and documents as ids, and their masks. Every mask is true where a query sees a key."""

import torch
from torch import Tensor

PADDING = -1  # the document id of a padded position


def document_ids(tokens: Tensor, pad_id: int, eos_id: int | None) -> Tensor:
    """Number the documents of `tokens` [b, n]. An end-of-text token is in the one that it ends."""
    if eos_id is None:
        return torch.zeros_like(tokens, dtype=torch.long).masked_fill(tokens == pad_id, PADDING)
    return number_documents(tokens == eos_id, tokens != pad_id)


def number_documents(is_last: Tensor, is_token: Tensor) -> Tensor:
    """Number documents from flags [b, n] for their last tokens, and for what is not padding."""
    return (is_last.cumsum(-1) - is_last.long()).masked_fill(~is_token, PADDING)


def continues_document(documents: Tensor) -> Tensor:
    """Return whether each position of `documents` [b, n] is in the same one as that before it."""
    is_same = torch.nn.functional.pad(documents[:, 1:] == documents[:, :-1], (1, 0))
    return is_same & (documents != PADDING)


def document_positions(documents: Tensor) -> Tensor:
    """Count the tokens of its document that precede each position of `documents` [b, n]."""
    # Sorting brings a document's tokens together, even where padding interrupts it.
    order = documents.argsort(stable=True)
    ordered = documents.gather(1, order)
    indexes = torch.arange(documents.shape[1], device=documents.device)
    is_first = ordered != ordered.roll(1, 1)
    starts = torch.where(is_first, indexes, 0).cummax(1).values
    return torch.zeros_like(order).scatter(1, order, indexes - starts)


def window_starts(documents: Tensor, window: int) -> Tensor:
    """Return the index of the first key in the sliding `window` of each of `documents` [b, n]."""
    order = documents.argsort(stable=True)
    steps_back = document_positions(documents).clamp(max=window - 1)
    return order.gather(1, order.argsort() - steps_back)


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

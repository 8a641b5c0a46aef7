"""The arguments of a back end's attention methods, other than the queries, keys and values."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.ops.masks import PADDING, same_document
from retro.ops.paged import Indexes, Packing, select_segments
from retro.ops.tensors import to_device, wide_dtype


class AttentionParams(NamedTuple):
    """The options of one attention layer."""

    scale: float  # multiplies the dot products of queries and keys
    window: int | None = None  # a sliding window: how many tokens a query sees, itself included
    dropout: float = 0.0
    softcap: float | None = None  # scaled scores s become softcap * tanh(s / softcap)

    def limits(self, length: int) -> bool:
        """Return whether the sliding window hides anything in a sequence of `length` tokens."""
        return self.window is not None and self.window < length


class MatchBias(NamedTuple):
    """A learned attention bias for each head and match length."""

    table: Tensor  # [heads, MAX_MATCH + 1]
    match: Tensor  # [windows, queries, keys], in uint8: each pair's match length

    def expanded(self) -> Tensor:
        """Return each score's bias, [windows, heads, queries, keys]."""
        windows, slots, _ = self.match.shape
        # Unlike indexing, a gather has a backward pass that runs in parallel.
        table = self.table[None, :, None].expand(windows, -1, slots, -1)
        return table.gather(-1, self.match.long()[:, None].expand(-1, len(self.table), -1, -1))


class AttentionMetadata(NamedTuple):
    """How documents are packed into a batch [b, n]. All layers share it, in both passes.

    Taken in `order`, the b * n tokens form segments, as in flash attention's varlen interface. A
    segment is a document and any padding after it, which the causal mask already hides from the
    document. No shape depends on the documents, so one compiled graph serves every batch.
    """

    documents: Tensor  # [b, n]: each token's document id
    order: Tensor  # [b * n]: the indexes that sort the tokens into segments
    cu_seqlens: Tensor  # [b * n + 1], in int32: where each segment begins, then repeats of b * n
    lengths: Tensor  # [b * n], on the host: each segment's length, then zeros
    is_in_order: Tensor  # on the host: whether `order` is the identity

    @classmethod
    def of(cls, documents: Tensor, device: torch.device) -> "AttentionMetadata":
        """Build the metadata for document ids [b, n]. Ids on a GPU force a synchronisation."""
        return cls(to_device(documents, device), *_segments(documents, device))

    def segment_lengths(self) -> Indexes:
        """Return the length of each segment, without the zeros that pad `lengths`."""
        lengths = self.lengths.numpy()
        return lengths[: np.count_nonzero(lengths)]

    def pack(self, x: Tensor) -> Tensor:
        """Lay `x` [b, n, ...] out as segments, [b * n, ...]."""
        x = x.flatten(0, 1)
        return x if self.is_in_order else x.index_select(0, self.order)

    def unpack(self, x: Tensor) -> Tensor:
        """Undo `pack`."""
        if not self.is_in_order:
            x = torch.empty_like(x).index_copy(0, self.order, x)
        return x.unflatten(0, self.documents.shape)


@torch.library.custom_op("retro::segments", mutates_args=())
def _segments(documents: Tensor, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the `order`, `cu_seqlens`, `lengths` and `is_in_order` of an `AttentionMetadata`.

    This is a custom operator so that `torch.compile` does not trace the NumPy code.
    """
    ids = documents.cpu().numpy()
    highest_before = _shifted(np.maximum.accumulate(ids, axis=1))
    is_in_order = bool((ids > highest_before)[_begins_document(ids)].all())
    order = np.arange(ids.size)
    if not is_in_order:  # for example, if a document continues after padding
        columns = np.where(ids == PADDING, ids.max() + 1, ids).argsort(axis=1, kind="stable")
        order = np.take_along_axis(order.reshape(ids.shape), columns, axis=1).flatten()
        ids = np.take_along_axis(ids, columns, axis=1)
    begins = _begins_document(ids)
    begins[:, 0] = True
    starts = np.flatnonzero(begins)
    edges = np.pad(starts, (0, ids.size + 1 - len(starts)), constant_values=ids.size)
    return (
        to_device(torch.from_numpy(order), device),
        to_device(torch.from_numpy(edges.astype(np.int32)), device),
        torch.from_numpy(np.diff(edges)),
        torch.tensor(is_in_order, device="cpu"),
    )


@_segments.register_fake
def _(documents: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    tokens = documents.numel()
    return (
        torch.empty(tokens, dtype=torch.int64, device=device),
        torch.empty(tokens + 1, dtype=torch.int32, device=device),
        torch.empty(tokens, dtype=torch.int64, device="cpu"),
        torch.empty((), dtype=torch.bool, device="cpu"),
    )


def _shifted(ids: Indexes) -> Indexes:
    return np.pad(ids[:, :-1], ((0, 0), (1, 0)), constant_values=PADDING)


def _begins_document(ids: Indexes) -> Indexes:
    return (ids != _shifted(ids)) & (ids != PADDING)


class BlockDocuments:
    """The document ids of the `queries` [b, q] and `keys` [b, k] of one block, on the host."""

    def __init__(self, queries: Indexes, keys: Indexes, device: torch.device) -> None:
        self._ids, self._device = (queries, keys), device

    def mask(self) -> Tensor:
        """Return which keys each query sees, [b, q, k]."""
        return same_document(*map(self._on_device, self._ids))

    @cached_property
    def packings(self) -> list[Packing]:
        """The queries and the keys as segments, one for each document that has both."""
        stride = max(ids.max() for ids in self._ids) + 1

        def unique_across_rows(ids: Indexes) -> Indexes:
            row_offsets = stride * np.arange(len(ids))[:, None]
            return np.where(ids == PADDING, PADDING, ids + row_offsets).flatten()

        queries, keys = map(unique_across_rows, self._ids)
        shared = np.setdiff1d(np.intersect1d(queries, keys), [PADDING])
        return [Packing.of(*select_segments(x, shared), self._device) for x in (queries, keys)]

    def _on_device(self, x: Indexes) -> Tensor:
        return to_device(torch.from_numpy(x.copy()), self._device)


class BlockMask(NamedTuple):
    """The mask of one block of ring attention's scores."""

    is_causal: bool = False  # for a block on the diagonal
    documents: BlockDocuments | None = None  # None if each row is one document, without padding
    attn_bias: Tensor | None = None  # [b or 1, heads or 1, q, k], with -inf at masked keys
    seed: int = 0  # for dropout, so that the backward pass drops the same weights

    def bias(self, dtype: torch.dtype) -> Tensor | None:
        """Return `attn_bias` with -inf between documents, or None if there is neither."""
        bias = self.attn_bias
        if bias is not None:
            bias = bias.to(dtype)
        if self.documents is None:
            return bias
        mask = self.documents.mask()[:, None]
        if bias is None:
            bias = mask.new_zeros((), dtype=dtype)
        return bias.where(mask, -torch.inf)


def empty_attention(query: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    """Allocate an attention operator's output, and its log-sum-exp [b, q, heads]."""
    return query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=wide_dtype(query))


def empty_gradients(grad: Tensor, saved: list[Tensor], *others: object) -> list[Tensor]:
    """Allocate dQ, dK and dV, where `saved` begins with the query, key and value."""
    return [x.new_empty(x.shape) for x in saved[:3]]

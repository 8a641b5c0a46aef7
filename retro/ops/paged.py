"""Reads and writes of a paged cache, [blocks, block size, ...].

A step computes the positions of b sequences from `starts` [b] up to `lengths` [b]. Its t tokens are
packed, one sequence after another, with no padding. A *slot* is a token's index in the flattened
cache. Indexes are worked out in NumPy, which is several times quicker on so few numbers.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from retro.ops.masks import PADDING
from retro.ops.tensors import to_device

Indexes = NDArray[Any]
T = TypeVar("T", Indexes, Tensor)
# Sequences share a call while padding adds at most this many scores, or a quarter of them.
_FREE_SCORES = 512


def on(device: torch.device, x: Indexes) -> Tensor:
    """Return the array `x` as a tensor on `device`."""
    return to_device(torch.from_numpy(x), device)


def packed_positions(starts: Indexes, lengths: Indexes) -> tuple[Indexes, Indexes]:
    """Return each packed token's sequence and its position there, both [t]."""
    counts = lengths - starts
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) + (lengths - counts.cumsum())[rows]


def padded_rows(rows: Sequence[Indexes], fill: int) -> Indexes:
    """Stack `rows` as [b, longest], padded on the right with `fill`."""
    padded = np.full((len(rows), max(map(len, rows))), fill, dtype=np.int64)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row
    return padded


def cache_slots(block_tables: T, rows: T, positions: T, block_size: int) -> T:
    """Return the slots of `positions` in the sequences `rows`. The two broadcast."""
    return block_tables[rows, positions // block_size] * block_size + positions % block_size


def write_cache(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    """Store `values` [t, ...] at `slots` [t]."""
    values, size = values.detach().to(cache.dtype), cache.shape[1]
    if cache.is_contiguous():
        cache.flatten(0, 1).index_copy_(0, slots, values)
    else:
        cache[slots // size, slots % size] = values


def read_cache(cache: Tensor, slots: Tensor) -> Tensor:
    """Return the entries at `slots` [...], as [..., entry]."""
    if not cache.is_contiguous():
        return cache[slots // cache.shape[1], slots % cache.shape[1]]
    return cache.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape)


class CacheIndexes(NamedTuple):
    """What a kernel needs to read the cache in place."""

    block_tables: Tensor  # [b, blocks]
    documents: Tensor  # [b, longest length]
    rows: Tensor  # [t]: each token's sequence
    positions: Tensor  # [t]: and its position there


def previous_slots(indexes: CacheIndexes, block_size: int) -> Tensor:
    """Return the slot [t] of the token before each in its document, or -1 if there is none."""
    block_tables, documents, rows, positions = indexes
    before, own = (positions - 1).clamp(min=0), documents[rows, positions]
    has_previous = (positions > 0) & (own == documents[rows, before]) & (own != PADDING)
    return cache_slots(block_tables, rows, before, block_size).where(has_previous, -1)


class Packing(NamedTuple):
    """A selection of the tokens of a batch [b, n], arranged in segments for flash attention."""

    indexes: Tensor | None  # into the flattened batch; None if it is all tokens, in their order
    cu_seqlens: Tensor  # [segments + 1], in int32
    max_seqlen: int

    @classmethod
    def of(cls, indexes: Indexes | None, edges: Indexes, device: torch.device) -> "Packing":
        """Put the result of `select_segments` on `device`."""
        selected = None if indexes is None else on(device, indexes)
        return cls(selected, on(device, edges.astype(np.int32)), int(np.diff(edges).max()))


class PaddedGroup(NamedTuple):
    """g sequences of similar length with q new tokens each, padded to k keys.

    A back end without a paged kernel gathers the keys of a group, and attends to them in one call.
    """

    tokens: Tensor  # [g, q]: where the queries lie among the packed tokens
    slots: Tensor  # [g, k]: where the keys lie in the cache
    mask: Tensor  # [g, q, k]


class PagedMetadata:
    """Where one step's tokens, and the keys that they see, lie in the cache.

    `block_tables` is [b, blocks], and `documents` [b, longest length].
    """

    def __init__(
        self,
        block_tables: Indexes,
        starts: Indexes,
        lengths: Indexes,
        documents: Indexes,
        block_size: int,
        device: torch.device,
    ) -> None:
        rows, positions = packed_positions(starts, lengths)
        slots = cache_slots(block_tables, rows, positions, block_size)
        self.slot_mapping = on(device, slots)  # [t]: where each token is stored
        arrays = block_tables, documents, rows, positions
        self.indexes = CacheIndexes(
            *(on(device, np.ascontiguousarray(x, np.int64)) for x in arrays)
        )
        self.is_decoding = len(rows) == len(starts)  # so each token is best attended alone
        self._block_size, self._device = block_size, device
        self._arrays = block_tables, starts, lengths, documents

    def _on_host(self) -> tuple[Indexes, ...]:
        """Return the block tables, starts, lengths and documents of the step's sequences."""
        return self._arrays

    def store(self, caches: Tensor | tuple[Tensor, Tensor], key: Tensor, value: Tensor) -> None:
        """Write the step's `key` and `value` [t, kv heads, size] into their two `caches`.

        This comes before attending, so a sequence may read a block that another fills in the step.
        """
        for cache, new in zip(caches, (key, value), strict=True):
            write_cache(cache, self.slot_mapping, new)

    @cached_property
    def grouped(self) -> tuple[list[PaddedGroup], Tensor]:
        """The sequences in padded groups, and each packed token's index [t] among their queries."""
        block_tables, starts, lengths, documents = self._on_host()
        block_size, device = self._block_size, self._device
        _, positions = packed_positions(starts, lengths)
        counts = lengths - starts
        first_tokens = counts.cumsum() - counts
        groups, order = [], []
        for members in _similar_sequences(counts.tolist(), lengths.tolist()):
            rows, longest = np.array(sorted(members))[:, None], members[0]
            tokens = first_tokens[rows] + np.arange(counts[longest])
            queries, keys = positions[tokens], np.arange(lengths[longest])
            query_documents = documents[rows, queries][..., None]
            mask = documents[rows, keys][:, None] == query_documents
            mask &= (keys <= queries[..., None]) & (query_documents != PADDING)
            # An unwritten slot may hold NaN, which no mask would hide, so the first stands in.
            written = np.where(keys < lengths[rows], keys, 0)
            slots = cache_slots(block_tables, rows, written, block_size)
            groups.append(PaddedGroup(*(on(device, x) for x in (tokens, slots, mask))))
            order.append(tokens.flatten())
        return groups, on(device, np.concatenate(order).argsort())

    @cached_property
    def packings(self) -> list[Packing] | None:
        """The packed tokens, and the slots of their keys, with a segment for each document.

        It is None if all tokens are padding.
        """
        block_tables, starts, lengths, documents = self._on_host()
        block_size, device = self._block_size, self._device
        rows, positions = packed_positions(np.zeros_like(starts), lengths)
        ids, is_new = documents[rows, positions], positions >= starts[rows]
        segments = np.where(ids == PADDING, PADDING, ids + rows * (ids.max() + 1))
        wanted = np.setdiff1d(segments[is_new], [PADDING])
        if not len(wanted):
            return None
        queries, query_edges = select_segments(segments[is_new], wanted)
        keys, key_edges = select_segments(segments, wanted)
        slots = cache_slots(block_tables, rows[keys], positions[keys], block_size)
        is_every_token = np.array_equal(queries, np.arange(is_new.sum()))
        return [
            Packing.of(None if is_every_token else queries, query_edges, device),
            Packing.of(slots, key_edges, device),
        ]


class DecodingMetadata(PagedMetadata):
    """The metadata of a decoding step, whose `indexes` are on the device already.

    A back end without a paged kernel has to read them back, so its steps cannot be replayed.
    """

    is_decoding = True

    def __init__(self, indexes: CacheIndexes, slot_mapping: Tensor, block_size: int) -> None:
        self.indexes, self.slot_mapping = indexes, slot_mapping
        self._block_size, self._device = block_size, slot_mapping.device

    def _on_host(self) -> tuple[Indexes, ...]:
        block_tables, documents, rows, positions = self.indexes
        arrays = block_tables[rows], positions, positions + 1, documents[rows]
        return tuple(x.cpu().numpy() for x in arrays)


def select_segments(numbers: Indexes, wanted: Indexes) -> tuple[Indexes, Indexes]:
    """Return the indexes of the `numbers` that are `wanted`, by number, and where each begins."""
    indexes = np.flatnonzero(np.isin(numbers, wanted))
    indexes = indexes[numbers[indexes].argsort(kind="stable")]
    return indexes, np.append(numbers[indexes].searchsorted(wanted), len(indexes))


def _similar_sequences(counts: list[int], lengths: list[int]) -> list[list[int]]:
    """Group sequences with equal `counts` of new tokens and similar `lengths`, longest first."""
    groups: list[list[int]] = []
    useful = 0  # the attention scores of the last group that are not padding
    for sequence in np.lexsort((lengths, counts))[::-1].tolist():
        count, scores = counts[sequence], counts[sequence] * lengths[sequence]
        if groups and counts[groups[-1][0]] == count:
            padded = (len(groups[-1]) + 1) * count * lengths[groups[-1][0]]
            if padded - useful - scores <= max(_FREE_SCORES, useful // 4):
                groups[-1].append(sequence)
                useful += scores
                continue
        groups.append([sequence])
        useful = scores
    return groups

"""Which blocks of the scores a rank of the ring has to compute, and under what mask."""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.ops.blocks import Visibility, wide_dtype
from retro.ops.masks import PADDING
from retro.parallel.groups import Group
from retro.parallel.zigzag import pieces_of


class _Overlap(NamedTuple):
    """The least part of two pieces that holds every query and key of one document."""

    rows: slice
    columns: slice
    is_mixed: bool  # it holds other pairs too


class RingBlocks:
    """For this rank's `query`. The other arguments are `ring_attention`'s."""

    def __init__(
        self,
        query: Tensor,
        group: Group,
        documents: Tensor | None,
        mask: Tensor | None,
        seed: Tensor | None,
        is_causal: bool,
        dropout: float,
    ) -> None:
        self._group, self._mask, self._is_causal, self._dropout = group, mask, is_causal, dropout
        self._size, self._dtype = query.shape[1] // 2, wide_dtype(query)
        self._seed = 0 if seed is None else int(seed)
        self._overlaps = None
        if documents is not None:
            ids = documents.long().numpy().tobytes()
            self._overlaps = _overlaps(ids, len(documents), group.rank, group.size)
            self._documents = documents.to(query.device, non_blocking=True).split(self._size, 1)

    def against(self, source: int) -> Iterator[tuple[slice, slice, Visibility]]:
        """The rows of the queries and of the rank `source`'s keys that meet, and how they do."""
        size, ranks = self._size, self._group.size
        own, theirs = (enumerate(pieces_of(rank, ranks)) for rank in (self._group.rank, source))
        whole = _Overlap(slice(0, size), slice(0, size), False)
        for (half, piece), (key_half, key_piece) in itertools.product(own, theirs):
            overlap = whole if self._overlaps is None else self._overlaps.get((piece, key_piece))
            if overlap is None or (self._is_causal and key_piece > piece):
                continue
            rows = _moved(overlap.rows, half * size)
            offset = self._hide_other_documents(piece, key_piece, overlap)
            if self._mask is not None:
                added = self._mask[:, :, rows, _moved(overlap.columns, key_piece * size)]
                # The least number is a common way to write -inf, and would swamp the log-sum-exp.
                is_hidden = added == torch.finfo(added.dtype).min
                added = added.to(self._dtype).masked_fill(is_hidden, -torch.inf)
                offset = added if offset is None else offset + added
            seed = self._seed + piece * 2 * ranks + key_piece
            seen = Visibility(offset, self._is_causal and key_piece == piece, self._dropout, seed)
            yield rows, _moved(overlap.columns, key_half * size), seen

    def _hide_other_documents(self, piece: int, key_piece: int, overlap: _Overlap) -> Tensor | None:
        if not overlap.is_mixed:
            return None
        queries = self._documents[piece][:, None, overlap.rows, None]
        keys = self._documents[key_piece][:, None, None, overlap.columns]
        is_hidden = (queries != keys) | (queries == PADDING)
        return torch.zeros_like(is_hidden, dtype=self._dtype).masked_fill_(is_hidden, -torch.inf)


def _moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


@lru_cache(maxsize=32)  # every layer asks, in both passes
def _overlaps(ids: bytes, rows: int, rank: int, ranks: int) -> dict[tuple[int, int], _Overlap]:
    """By a piece of this rank and any piece, where those share a document."""
    pieces = np.frombuffer(ids, np.int64).reshape(rows, 2 * ranks, -1).swapaxes(0, 1)

    def shared(own: int, other: int) -> slice | None:
        is_shared = np.stack(list(map(np.isin, pieces[own], pieces[other])))
        (found,) = (is_shared & (pieces[own] != PADDING)).any(0).nonzero()
        return slice(int(found[0]), int(found[-1]) + 1) if len(found) else None

    overlaps = {}
    for own, other in itertools.product(pieces_of(rank, ranks), range(2 * ranks)):
        if (queries := shared(own, other)) and (keys := shared(other, own)):
            both = np.concatenate([pieces[own][:, queries], pieces[other][:, keys]], 1)
            is_mixed = ((both != both[:, :1]) | (both == PADDING)).any()
            overlaps[own, other] = _Overlap(queries, keys, bool(is_mixed))
    return overlaps

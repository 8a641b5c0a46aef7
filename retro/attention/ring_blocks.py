"""Which blocks of the scores a rank of the ring has to compute, and under what mask."""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.ops.attention import BlockDocuments, BlockMask
from retro.ops.masks import PADDING
from retro.parallel.groups import Group
from retro.parallel.zigzag import pieces_of


class _Overlap(NamedTuple):
    """The least part of two pieces that holds every query and key of one document."""

    rows: slice
    columns: slice
    documents: BlockDocuments | None  # if it holds other pairs too


class RingBlocks:
    """For this rank's `query`. The other arguments are `ring_attention`'s."""

    def __init__(
        self,
        query: Tensor,
        group: Group,
        documents: Tensor | None,
        attn_bias: Tensor | None,
        seed: Tensor | None,
        is_causal: bool,
    ) -> None:
        self._group, self._attn_bias, self._is_causal = group, attn_bias, is_causal
        self._size, self._seed = query.shape[1] // 2, 0 if seed is None else int(seed)
        self._overlaps = None
        if documents is not None:
            ids = documents.long().numpy().tobytes()
            self._overlaps = _overlaps(ids, len(documents), group.rank, group.size, query.device)

    def against(self, source: int) -> Iterator[tuple[slice, slice, BlockMask]]:
        """Yield the rows of the queries and of the rank `source`'s keys that meet, and how."""
        size, ranks = self._size, self._group.size
        own, theirs = (enumerate(pieces_of(rank, ranks)) for rank in (self._group.rank, source))
        whole = _Overlap(slice(0, size), slice(0, size), None)
        for (half, piece), (key_half, key_piece) in itertools.product(own, theirs):
            overlap = whole if self._overlaps is None else self._overlaps.get((piece, key_piece))
            if overlap is None or (self._is_causal and key_piece > piece):
                continue
            rows, bias = _moved(overlap.rows, half * size), None
            if self._attn_bias is not None:
                bias = self._attn_bias[:, :, rows, _moved(overlap.columns, key_piece * size)]
                # The least number is a common way to write -inf, and would swamp the log-sum-exp.
                bias = bias.masked_fill(bias == torch.finfo(bias.dtype).min, -torch.inf)
            is_causal = self._is_causal and key_piece == piece
            seed = self._seed + piece * 2 * ranks + key_piece
            mask = BlockMask(is_causal, overlap.documents, bias, seed)
            yield rows, _moved(overlap.columns, key_half * size), mask


def _moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


@lru_cache(maxsize=32)  # every layer asks, in both passes
def _overlaps(
    ids: bytes, rows: int, rank: int, ranks: int, device: torch.device
) -> dict[tuple[int, int], _Overlap]:
    """By a piece of this rank and any piece, where those share a document."""
    pieces = np.frombuffer(ids, np.int64).reshape(rows, 2 * ranks, -1).swapaxes(0, 1)

    def shared(own: int, other: int) -> slice | None:
        is_shared = np.stack(list(map(np.isin, pieces[own], pieces[other])))
        (found,) = (is_shared & (pieces[own] != PADDING)).any(0).nonzero()
        return slice(int(found[0]), int(found[-1]) + 1) if len(found) else None

    overlaps = {}
    for own, other in itertools.product(pieces_of(rank, ranks), range(2 * ranks)):
        if (queries := shared(own, other)) and (keys := shared(other, own)):
            sides = pieces[own][:, queries], pieces[other][:, keys]
            both = np.concatenate(sides, 1)
            is_mixed = ((both != both[:, :1]) | (both == PADDING)).any()
            documents = BlockDocuments(*sides, device) if is_mixed else None
            overlaps[own, other] = _Overlap(queries, keys, documents)
    return overlaps

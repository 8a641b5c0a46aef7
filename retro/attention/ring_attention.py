"""Attention over a sequence whose zigzag pieces lie on the ranks of a group.

Keys and values travel round the ring while each rank works on those that it holds. In the backward
pass their gradients follow them, and are home after a full turn. Outputs and gradients are summed
in fp32. Which blocks run depends on the data, so this is a custom operator.
"""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.ops.attention import (
    AttentionParams,
    BlockDocuments,
    BlockMask,
    empty_attention,
    empty_gradients,
)
from retro.ops.backends import backend_for
from retro.ops.masks import PADDING, document_positions, window_starts
from retro.ops.paged import Indexes, on
from retro.ops.tensors import wide_dtype
from retro.parallel.collectives import send_recv_next
from retro.parallel.groups import Group
from retro.parallel.zigzag import pieces_of

_GRADIENTS_TAG = 1
_TILE_LENGTH = 1024  # the longest side of a block, under a sliding window or a soft cap


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: Group,
    params: AttentionParams,
    *,
    is_causal: bool,
    documents: Tensor | None = None,
    attn_bias: Tensor | None = None,
) -> Tensor:
    """Attend from this rank's `query` [b, n / W, heads, size] to all W ranks' `key` and `value`.

    `documents` [b, n] is on the CPU. `attn_bias` [b or 1, heads or 1, n / W, n] is added to the
    scores. Both have the sequence's own order along n. A row without keys gives zeros.
    """
    window = params.window if params.limits(query.shape[1] * group.size) else None
    assert is_causal or window is None, "a sliding window looks only backwards"
    seed = torch.randint(2**62, (), device="cpu") if params.dropout else None
    options = is_causal, window, params.softcap, params.scale, params.dropout, group.name
    attended, _ = _forward(query, key, value, documents, attn_bias, seed, *options)
    return attended


@torch.library.custom_op("retro::ring_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Tensor | None,
    attn_bias: Tensor | None,
    seed: Tensor | None,
    is_causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
    dropout: float,
    group: str,
) -> tuple[Tensor, Tensor]:
    """Return the output and its log-sum-exp. An operator takes its group by name."""
    ring, backend = Group.named(group), backend_for(query)
    params = AttentionParams(scale, dropout=dropout, softcap=softcap)
    blocks = _RingBlocks(query, ring, documents, attn_bias, seed, is_causal, window, softcap)
    attended = query.new_zeros(query.shape, dtype=wide_dtype(query))
    lse = attended.new_full(query.shape[:3], -torch.inf)
    with torch.autocast(query.device.type, enabled=False):
        for key_rank, held in _round_the_ring(torch.stack([key, value]), ring):
            for rows, columns, mask in blocks.against(key_rank):
                keys, values = held[:, :, columns]
                block = backend.block_attention(query[:, rows], keys, values, mask, params)
                _merge_block(attended[:, rows], lse[:, rows], *block)
    return attended.to(query.dtype), lse


@torch.library.custom_op("retro::ring_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    saved: list[Tensor],
    documents: Tensor | None,
    attn_bias: Tensor | None,
    seed: Tensor | None,
    is_causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
    dropout: float,
    group: str,
) -> list[Tensor]:
    """Return dQ, dK and dV."""
    query, key, value, attended, lse = saved
    ring, backend = Group.named(group), backend_for(query)
    params = AttentionParams(scale, dropout=dropout, softcap=softcap)
    blocks = _RingBlocks(query, ring, documents, attn_bias, seed, is_causal, window, softcap)
    query_grad = query.new_zeros(query.shape, dtype=wide_dtype(query))
    lse, receive = lse.masked_fill(lse == -torch.inf, 0), None
    with torch.autocast(query.device.type, enabled=False):
        for key_rank, held in _round_the_ring(torch.stack([key, value]), ring):
            held_grad = query_grad.new_zeros(held.shape)
            for rows, columns, mask in blocks.against(key_rank):
                keys, values = held[:, :, columns]
                block = [query[:, rows], keys, values, attended[:, rows], lse[:, rows]]
                grads = backend.block_attention_backward(grad[:, rows], block, mask, params)
                sums = query_grad[:, rows], *held_grad[:, :, columns]
                for into, block_grad in zip(sums, grads, strict=True):
                    into += block_grad
            if receive:  # what the ranks before have found for the same keys
                held_grad += receive()
            receive = send_recv_next(held_grad, ring, _GRADIENTS_TAG)
    assert receive is not None
    return [query_grad.to(query.dtype), *(x.to(key.dtype, copy=True) for x in receive())]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:6])
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    *saved, documents, attn_bias, seed = ctx.saved_tensors
    grads = _backward(grad, saved, documents, attn_bias, seed, *ctx.options)
    return *grads, *[None] * 9  # only the query, key and value have gradients


_forward.register_fake(empty_attention)
_backward.register_fake(empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)


def _round_the_ring(held: Tensor, group: Group) -> Iterator[tuple[int, Tensor]]:
    """Yield each rank's number with its `held`, while the next one's is on its way."""
    for turn in range(group.size - 1):
        receive = send_recv_next(held, group)
        yield (group.rank - turn) % group.size, held
        held = receive()
    yield (group.rank + 1) % group.size, held


def _merge_block(attended: Tensor, lse: Tensor, block: Tensor, block_lse: Tensor) -> None:
    """Add a block's output and log-sum-exp to those of the blocks so far, in place."""
    share = (block_lse - lse).sigmoid().nan_to_num(0.0)
    attended.lerp_(block.to(attended.dtype), share[..., None])
    lse.copy_(torch.logaddexp(lse, block_lse))


class _Tile(NamedTuple):
    """Consecutive tokens of one piece, and what decides which keys they see."""

    number: int  # among the sequence's tiles
    span: slice  # in the sequence
    documents: Indexes  # [b, length]
    window_starts: Indexes  # [b, length]: the index in the sequence of the first key in view
    is_limited: Indexes  # [b, length]: whether the window hides some of the token's document


class _Overlap(NamedTuple):
    """The smallest block of two tiles that holds every query and key that see each other."""

    number: int  # unique among all ranks' blocks, to seed its dropout
    is_diagonal: bool
    rows: slice  # in the sequence, as are the columns
    columns: slice
    documents: BlockDocuments | None  # None if all its pairs are of the same document
    window_starts: Indexes | None  # [b, q]; None if the window hides none of its pairs


class _RingBlocks:
    """The blocks of scores that this rank computes. A block pairs two pieces, or parts of them.

    The arguments are those of `_forward`. A sliding window becomes part of the blocks' biases.
    """

    def __init__(
        self,
        query: Tensor,
        group: Group,
        documents: Tensor | None,
        attn_bias: Tensor | None,
        seed: Tensor | None,
        is_causal: bool,
        window: int | None,
        softcap: float | None,
    ) -> None:
        self._group, self._attn_bias, self._is_causal = group, attn_bias, is_causal
        self._query, self._piece_length = query, query.shape[1] // 2
        self._seed = 0 if seed is None else int(seed)
        if documents is None:
            documents = torch.zeros(1, query.shape[1] * group.size, device="cpu")
        ids = documents.long().numpy().tobytes()
        options = is_causal, window, bool(softcap), query.device
        self._overlaps = _overlaps(ids, len(documents), group.rank, group.size, *options)

    def against(self, key_rank: int) -> Iterator[tuple[slice, slice, BlockMask]]:
        """Yield each block's span of this rank's queries and of `key_rank`'s keys, and its mask."""
        length, ranks = self._piece_length, self._group.size
        query_pieces = enumerate(pieces_of(self._group.rank, ranks))
        key_pieces = enumerate(pieces_of(key_rank, ranks))
        for (half, piece), (key_half, key_piece) in itertools.product(query_pieces, key_pieces):
            for overlap in self._overlaps[piece, key_piece]:
                rows = _moved(overlap.rows, (half - piece) * length)
                columns = _moved(overlap.columns, (key_half - key_piece) * length)
                is_causal = self._is_causal and overlap.is_diagonal
                bias, seed = self._bias(overlap, rows), self._seed + overlap.number
                yield rows, columns, BlockMask(is_causal, overlap.documents, bias, seed)

    def _bias(self, overlap: _Overlap, rows: slice) -> Tensor | None:
        """Return the part of `attn_bias` at this rank's `rows`, with -inf outside the window."""
        bias = None
        if self._attn_bias is not None:
            bias = self._attn_bias[:, :, rows, overlap.columns]
            # The least number is a common way to write -inf, and would swamp the log-sum-exp.
            bias = bias.masked_fill(bias == torch.finfo(bias.dtype).min, -torch.inf)
        if overlap.window_starts is None:
            return bias
        if bias is None:
            bias = self._query.new_zeros(())
        starts = on(bias.device, overlap.window_starts)[:, None, :, None]
        columns = torch.arange(overlap.columns.start, overlap.columns.stop, device=bias.device)
        return bias.where(columns >= starts, -torch.inf)


def _moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


@lru_cache(maxsize=32)  # every layer asks, in both passes
def _overlaps(
    ids: bytes,
    rows: int,
    rank: int,
    ranks: int,
    is_causal: bool,
    window: int | None,
    is_capped: bool,
    device: torch.device,
) -> dict[tuple[int, int], list[_Overlap]]:
    """Find the overlaps of each of this rank's pieces with each piece of the sequence."""
    documents = np.frombuffer(ids, np.int64).reshape(rows, -1)
    tiles = _tiles(documents, 2 * ranks, window, is_capped)
    count = sum(map(len, tiles))
    overlaps: dict[tuple[int, int], list[_Overlap]] = {}
    for piece, key_piece in itertools.product(pieces_of(rank, ranks), range(2 * ranks)):
        found = overlaps[piece, key_piece] = []
        for queries, keys in itertools.product(tiles[piece], tiles[key_piece]):
            if is_causal and keys.number > queries.number:
                continue
            if overlap := _overlap(queries, keys, queries.number * count + keys.number, device):
                found.append(overlap)
    return overlaps


def _tiles(
    documents: Indexes, pieces: int, window: int | None, is_capped: bool
) -> list[list[_Tile]]:
    """Cut each of the `pieces` of `documents` [b, n] into tiles.

    A piece is one tile, unless a window or a cap would make its blocks hold a mask or their scores.
    """
    starts, is_limited = np.zeros_like(documents), np.zeros_like(documents, bool)
    if window is not None:
        ids = torch.from_numpy(documents.copy())
        starts = window_starts(ids, window).numpy()
        is_limited = (document_positions(ids).numpy() >= window) & (documents != PADDING)
    length = documents.shape[1] // pieces
    step = _TILE_LENGTH if is_capped or is_limited.any() else length
    numbers = itertools.count()
    tiles = []
    for begin, end in itertools.pairwise(range(0, documents.shape[1] + 1, length)):
        spans = [slice(first, min(first + step, end)) for first in range(begin, end, step)]
        tiles.append(
            [
                _Tile(next(numbers), x, documents[:, x], starts[:, x], is_limited[:, x])
                for x in spans
            ]
        )
    return tiles


def _overlap(queries: _Tile, keys: _Tile, number: int, device: torch.device) -> _Overlap | None:
    """Trim two tiles to the tokens that see each other in any row. Return None if none do."""
    in_reach = queries.window_starts < keys.span.stop
    if not in_reach.any():
        return None
    is_reader = in_reach & _is_among(queries.documents, keys.documents)
    earliest = np.where(is_reader, queries.window_starts, keys.span.stop).min(1, keepdims=True)
    is_read = _is_among(keys.documents, np.where(is_reader, queries.documents, PADDING))
    is_read &= np.arange(keys.span.start, keys.span.stop) >= earliest
    if not is_read.any():
        return None
    rows, columns = _true_span(is_reader), _true_span(is_read)
    sides = queries.documents[:, rows], keys.documents[:, columns]
    both = np.concatenate(sides, 1)
    is_mixed = ((both != both[:, :1]) | (both == PADDING)).any()
    starts = queries.window_starts[:, rows]
    is_cut = (queries.is_limited[:, rows] & (starts > keys.span.start + columns.start)).any()
    return _Overlap(
        number,
        is_diagonal=queries.number == keys.number,
        rows=_moved(rows, queries.span.start),
        columns=_moved(columns, keys.span.start),
        documents=BlockDocuments(*sides, device) if is_mixed else None,
        window_starts=starts if is_cut else None,
    )


def _is_among(documents: Indexes, others: Indexes) -> Indexes:
    """Return whether each of `documents` [b, n] is in its row of `others`. Padding never is."""
    return np.stack(list(map(np.isin, documents, others))) & (documents != PADDING)


def _true_span(flags: Indexes) -> slice:
    """Return the shortest span of columns that holds all the true `flags` [b, n]."""
    found = np.flatnonzero(flags.any(0))
    return slice(int(found[0]), int(found[-1]) + 1)

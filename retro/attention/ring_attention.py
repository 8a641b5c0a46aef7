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
from retro.ops.masks import PADDING
from retro.ops.tensors import wide_dtype
from retro.parallel.collectives import send_recv_next
from retro.parallel.groups import Group
from retro.parallel.zigzag import pieces_of

_GRADIENTS_TAG = 1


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
    assert not params.limits(query.shape[1] * group.size), "a model refuses longer sequences"
    seed = torch.randint(2**62, (), device="cpu") if params.dropout else None
    options = is_causal, params.scale, params.dropout, group.name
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
    scale: float,
    dropout: float,
    group: str,
) -> tuple[Tensor, Tensor]:
    """Return the output and its log-sum-exp. An operator takes its group by name."""
    ring, backend = Group.named(group), backend_for(query)
    params = AttentionParams(scale, dropout=dropout)
    blocks = _RingBlocks(query, ring, documents, attn_bias, seed, is_causal)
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
    scale: float,
    dropout: float,
    group: str,
) -> list[Tensor]:
    """Return dQ, dK and dV."""
    query, key, value, attended, lse = saved
    ring, backend = Group.named(group), backend_for(query)
    params = AttentionParams(scale, dropout=dropout)
    blocks = _RingBlocks(query, ring, documents, attn_bias, seed, is_causal)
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
    return *grads, *[None] * 7  # only the query, key and value have gradients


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


class _Overlap(NamedTuple):
    """The smallest block of two pieces that holds every query and key of the same document."""

    rows: slice
    columns: slice
    documents: BlockDocuments | None  # None if all its pairs are of the same document


class _RingBlocks:
    """The blocks of scores that this rank computes. A block pairs two pieces, or parts of them.

    The arguments are those of `_forward`.
    """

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
        self._piece_length = query.shape[1] // 2
        self._seed = 0 if seed is None else int(seed)
        self._overlaps = None
        if documents is not None:
            ids = documents.long().numpy().tobytes()
            self._overlaps = _overlaps(ids, len(documents), group.rank, group.size, query.device)

    def against(self, key_rank: int) -> Iterator[tuple[slice, slice, BlockMask]]:
        """Yield each block's span of this rank's queries and of `key_rank`'s keys, and its mask."""
        length, ranks = self._piece_length, self._group.size
        query_pieces = enumerate(pieces_of(self._group.rank, ranks))
        key_pieces = enumerate(pieces_of(key_rank, ranks))
        for (half, piece), (key_half, key_piece) in itertools.product(query_pieces, key_pieces):
            overlap = self._overlap(piece, key_piece)
            if overlap is None:
                continue
            rows, bias = _moved(overlap.rows, half * length), None
            if self._attn_bias is not None:
                bias = self._attn_bias[:, :, rows, _moved(overlap.columns, key_piece * length)]
                # The least number is a common way to write -inf, and would swamp the log-sum-exp.
                bias = bias.masked_fill(bias == torch.finfo(bias.dtype).min, -torch.inf)
            is_causal = self._is_causal and key_piece == piece
            seed = self._seed + piece * 2 * ranks + key_piece
            mask = BlockMask(is_causal, overlap.documents, bias, seed)
            yield rows, _moved(overlap.columns, key_half * length), mask

    def _overlap(self, piece: int, key_piece: int) -> _Overlap | None:
        if self._is_causal and key_piece > piece:
            return None
        if self._overlaps is None:
            return _Overlap(slice(0, self._piece_length), slice(0, self._piece_length), None)
        return self._overlaps.get((piece, key_piece))


def _moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


@lru_cache(maxsize=32)  # every layer asks, in both passes
def _overlaps(
    ids: bytes, rows: int, rank: int, ranks: int, device: torch.device
) -> dict[tuple[int, int], _Overlap]:
    """Find the overlap of each of this rank's pieces with each piece that shares a document."""
    pieces = np.frombuffer(ids, np.int64).reshape(rows, 2 * ranks, -1).swapaxes(0, 1)

    def shared_span(piece: int, other: int) -> slice | None:
        """Return the span of `piece` whose documents, in any row, are also in `other`."""
        is_shared = np.stack(list(map(np.isin, pieces[piece], pieces[other])))
        (found,) = (is_shared & (pieces[piece] != PADDING)).any(0).nonzero()
        if not len(found):
            return None
        return slice(int(found[0]), int(found[-1]) + 1)

    overlaps = {}
    for piece, key_piece in itertools.product(pieces_of(rank, ranks), range(2 * ranks)):
        queries = shared_span(piece, key_piece)
        if queries is None:
            continue
        keys = shared_span(key_piece, piece)
        assert keys is not None, "sharing a document is mutual"
        sides = pieces[piece][:, queries], pieces[key_piece][:, keys]
        both = np.concatenate(sides, 1)
        is_mixed = ((both != both[:, :1]) | (both == PADDING)).any()
        documents = BlockDocuments(*sides, device) if is_mixed else None
        overlaps[piece, key_piece] = _Overlap(queries, keys, documents)
    return overlaps

"""Attention over a sequence whose zigzag pieces lie on the ranks of a group.

Keys and values travel round the ring while each rank works on those that it holds. In the backward
pass their gradients follow them, and are home after a full turn. Outputs and gradients are summed
in fp32. Which blocks run depends on the data, so this is a custom operator.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from retro.ops.blocks import Visibility, attend_block, block_gradients, merge_block
from retro.ops.masks import PADDING
from retro.parallel.groups import Group
from retro.parallel.transfers import pass_on
from retro.parallel.zigzag import pieces_of

_GRADIENTS_TAG = 1


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: Group,
    *,
    is_causal: bool,
    documents: Tensor | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend from this rank's `query` [b, n / W, heads, size] to all ranks' `key` and `value`.

    `documents` [b, n] is on the CPU. `mask` [b or 1, heads or 1, n / W, n] is added to the scores.
    Both have the sequence's own order along n. A row without keys gives zeros.
    """
    seed = torch.randint(2**62, ()) if dropout else None
    return _forward(query, key, value, documents, mask, seed, is_causal, dropout, group.name)[0]


@dataclass(frozen=True)
class Ring:
    """Says which blocks of the scores this rank has to compute."""

    group: Group
    documents: Tensor | None = None
    mask: Tensor | None = None
    seed: Tensor | None = None
    is_causal: bool = False
    dropout: float = 0.0

    def turns(self, held: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield each rank's number with its `held`, while the next one is on its way."""
        for turn in range(self.group.size):
            arrival = pass_on(held, self.group) if turn + 1 < self.group.size else None
            yield (self.group.rank - turn) % self.group.size, held
            held = arrival() if arrival else held

    def blocks(self, query: Tensor, source: int) -> Iterator[tuple[slice, slice, Visibility]]:
        """The rows of `query` and of the rank `source`'s keys that meet, and how."""
        size, ranks = query.shape[1] // 2, self.group.size
        own, theirs = (enumerate(pieces_of(rank, ranks)) for rank in (self.group.rank, source))
        for (half, piece), (key_half, key_piece) in itertools.product(own, theirs):
            if self.is_causal and key_piece > piece:
                continue
            rows = columns = slice(0, size)
            offset = None
            if self.documents is not None:
                pieces = self.documents.split(size, 1)
                if not (shared := _shared_documents(pieces[piece], pieces[key_piece], query)):
                    continue
                rows, columns, offset = shared
            rows = _moved(rows, half * size)
            if self.mask is not None:
                added = self.mask[:, :, rows, _moved(columns, key_piece * size)].to(_wide(query))
                offset = added if offset is None else offset + added
            seed = 0 if self.seed is None else int(self.seed) + piece * 2 * ranks + key_piece
            seen = Visibility(offset, self.is_causal and key_piece == piece, self.dropout, seed)
            yield rows, _moved(columns, key_half * size), seen


def _moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _shared_documents(
    queries: Tensor, keys: Tensor, like: Tensor
) -> tuple[slice, slice, Tensor | None] | None:
    """The least rows and columns that hold all pairs of one document, and a mask if others too."""

    def span(own: Tensor, other: Tensor) -> slice | None:
        is_shared = torch.stack([torch.isin(*pair) for pair in zip(own, other, strict=True)])
        found = (is_shared & (own != PADDING)).any(0).nonzero()
        return slice(int(found[0]), int(found[-1]) + 1) if len(found) else None

    rows, columns = span(queries, keys), span(keys, queries)
    if rows is None or columns is None:
        return None
    queries, keys = queries[:, rows], keys[:, columns]
    both = torch.cat([queries, keys], 1)
    if ((both == both[:, :1]) & (both != PADDING)).all():
        return rows, columns, None
    queries, keys = queries.to(like.device)[:, None, :, None], keys.to(like.device)[:, None, None]
    is_hidden = (queries != keys) | (queries == PADDING)
    offset = torch.zeros_like(is_hidden, dtype=_wide(like))
    return rows, columns, offset.masked_fill_(is_hidden, -torch.inf)


@torch.library.custom_op("retro::ring_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    is_causal: bool,
    dropout: float,
    group: str,
) -> list[Tensor]:
    ring = Ring(Group.named(group), documents, mask, seed, is_causal, dropout)
    attended = query.new_zeros(query.shape, dtype=_wide(query))
    total = attended.new_full(query.shape[:3], -torch.inf)
    with torch.autocast(query.device.type, enabled=False):
        for source, held in ring.turns(torch.stack([key, value])):
            for rows, columns, seen in ring.blocks(query, source):
                keys, values = held[:, :, columns]
                block = attend_block(query[:, rows], keys, values, seen)
                merge_block(attended[:, rows], total[:, rows], *block)
    return [attended.to(query.dtype), total]


@torch.library.custom_op("retro::ring_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    saved: list[Tensor],
    documents: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    is_causal: bool,
    dropout: float,
    group: str,
) -> list[Tensor]:
    ring = Ring(Group.named(group), documents, mask, seed, is_causal, dropout)
    query, key, value, attended, total = saved
    query_grad = query.new_zeros(query.shape, dtype=_wide(query))
    arrival = None
    with torch.autocast(query.device.type, enabled=False):
        for source, held in ring.turns(torch.stack([key, value])):
            held_grad = query_grad.new_zeros(held.shape)
            for rows, columns, seen in ring.blocks(query, source):
                keys, values = held[:, :, columns]
                results = attended[:, rows], total[:, rows]
                parts = block_gradients(grad[:, rows], query[:, rows], keys, values, *results, seen)
                sums = query_grad[:, rows], *held_grad[:, :, columns]
                for into, part in zip(sums, parts, strict=True):
                    into += part
            if arrival:  # what the ranks before have found for the same keys
                held_grad += arrival()
            arrival = pass_on(held_grad, ring.group, _GRADIENTS_TAG)
    assert arrival is not None
    return [query_grad.to(query.dtype), *(x.to(key.dtype, copy=True) for x in arrival())]


def _forward_shapes(query: Tensor, *others: Any) -> list[Tensor]:
    return [query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=_wide(query))]


def _backward_shapes(grad: Tensor, saved: list[Tensor], *others: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in saved[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:6])
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    *saved, documents, mask, seed = ctx.saved_tensors
    return *_backward(grads[0], saved, documents, mask, seed, *ctx.options), *[None] * 6


_forward.register_fake(_forward_shapes)
_backward.register_fake(_backward_shapes)
_forward.register_autograd(_differentiate, setup_context=_save)

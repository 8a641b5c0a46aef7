"""Attention over a sequence whose zigzag pieces lie on the ranks of a group.

Keys and values travel round the ring while each rank works on those that it holds. In the backward
pass their gradients follow them, and are home after a full turn. Outputs and gradients are summed
in fp32. Which blocks run depends on the data, so this is a custom operator.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from retro.attention.ring_blocks import RingBlocks
from retro.ops.blocks import (
    attend_block,
    block_gradients,
    empty_gradients,
    empty_results,
    merge_block,
    wide_dtype,
)
from retro.parallel.groups import Group
from retro.parallel.transfers import pass_on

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


def _turns(held: Tensor, group: Group) -> Iterator[tuple[int, Tensor]]:
    """Yield each rank's number with its `held`, while the next one's is on its way."""
    for turn in range(group.size):
        arrival = pass_on(held, group) if turn + 1 < group.size else None
        yield (group.rank - turn) % group.size, held
        held = arrival() if arrival else held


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
    ring = Group.named(group)
    blocks = RingBlocks(query, ring, documents, mask, seed, is_causal, dropout)
    attended = query.new_zeros(query.shape, dtype=wide_dtype(query))
    total = attended.new_full(query.shape[:3], -torch.inf)
    with torch.autocast(query.device.type, enabled=False):
        for source, held in _turns(torch.stack([key, value]), ring):
            for rows, columns, seen in blocks.against(source):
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
    query, key, value, attended, total = saved
    ring = Group.named(group)
    blocks = RingBlocks(query, ring, documents, mask, seed, is_causal, dropout)
    query_grad = query.new_zeros(query.shape, dtype=wide_dtype(query))
    arrival = None
    with torch.autocast(query.device.type, enabled=False):
        for source, held in _turns(torch.stack([key, value]), ring):
            held_grad = query_grad.new_zeros(held.shape)
            for rows, columns, seen in blocks.against(source):
                keys, values = held[:, :, columns]
                results = attended[:, rows], total[:, rows]
                parts = block_gradients(grad[:, rows], query[:, rows], keys, values, *results, seen)
                sums = query_grad[:, rows], *held_grad[:, :, columns]
                for into, part in zip(sums, parts, strict=True):
                    into += part
            if arrival:  # what the ranks before have found for the same keys
                held_grad += arrival()
            arrival = pass_on(held_grad, ring, _GRADIENTS_TAG)
    assert arrival is not None
    return [query_grad.to(query.dtype), *(x.to(key.dtype, copy=True) for x in arrival())]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:6])
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    *saved, documents, mask, seed = ctx.saved_tensors
    return *_backward(grads[0], saved, documents, mask, seed, *ctx.options), *[None] * 6


_forward.register_fake(empty_results)
_backward.register_fake(empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)

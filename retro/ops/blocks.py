"""Attention over one block of the keys, with the log-sum-exp that lets blocks be merged.

Queries are [b, q, heads, size], keys and values [b, k, kv heads, size], and a log-sum-exp is
[b, q, heads]. The kernels below take heads first.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten


@dataclass(frozen=True)
class Visibility:
    """Which keys of a block its queries see."""

    offset: Tensor | None = None  # [b or 1, heads or 1, q, k], added to the scores
    is_causal: bool = False  # for a block on the diagonal
    dropout: float = 0.0
    seed: int = 0  # of dropout, so that the backward pass drops the same weights


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def empty_results(query: Tensor, *others: Any) -> list[Tensor]:
    """Room for an attention operator's output and log-sum-exp."""
    return [query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=wide_dtype(query))]


def empty_gradients(grad: Tensor, saved: list[Tensor], *others: Any) -> list[Tensor]:
    """Room for dQ, dK and dV, where `saved` begins with the query, key and value."""
    return [x.new_empty(x.shape) for x in saved[:3]]


def attend_block(query: Tensor, key: Tensor, value: Tensor, seen: Visibility) -> list[Tensor]:
    """The output and the log-sum-exp, in fp32 at least. A row without keys has 0 and -inf."""
    kernel, wide = _kernel_for(query, seen), wide_dtype(query)
    seen = kernel.prepare(seen, query)
    # Called directly, the kernels take it on trust that a head's channels are adjacent.
    query, key, value = _swapped(*(x.contiguous() for x in (query, key, value)))
    attended, total = kernel.forward(query, key, value, seen)
    if seen.offset is not None:  # fused kernels give such a row a log-sum-exp of 0
        is_seen = seen.offset > -torch.inf
        is_empty = ~(is_seen.tril() if seen.is_causal else is_seen).any(-1)
        attended = attended.masked_fill(is_empty[..., None], 0)
        total = total.masked_fill(is_empty, -torch.inf)
    return _swapped(attended.to(wide), total.to(wide))


def merge_block(attended: Tensor, total: Tensor, block: Tensor, block_total: Tensor) -> None:
    """Add a block's output and log-sum-exp to those of the blocks so far, in place."""
    share = (block_total - total).sigmoid().nan_to_num(0.0)
    attended.lerp_(block, share[..., None])
    total.copy_(torch.logaddexp(total, block_total))


def block_gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attended: Tensor,
    total: Tensor,
    seen: Visibility,
) -> list[Tensor]:
    """This block's part of dQ, dK and dV, given the output and log-sum-exp over all blocks."""
    kernel, total = _kernel_for(query, seen), total.masked_fill(total == -torch.inf, 0)
    tensors = (x.contiguous() for x in (grad, query, key, value, attended, total))
    return _swapped(*kernel.backward(*_swapped(*tensors), seen=kernel.prepare(seen, query)))


def _swapped(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _for_each_query_head(query: Tensor, *others: Tensor) -> list[Tensor]:
    repeats = query.shape[1] // others[0].shape[1]
    return [x.repeat_interleave(repeats, 1) if repeats > 1 else x for x in others]


def _for_each_key_head(key: Tensor, *grads: Tensor) -> list[Tensor]:
    return [grad.unflatten(1, (key.shape[1], -1)).sum(2) for grad in grads]


class PlainKernel:
    """By matrix products. It serves dropout, and devices and shapes without a fused kernel."""

    def prepare(self, seen: Visibility, query: Tensor) -> Visibility:
        return seen

    def forward(self, query: Tensor, key: Tensor, value: Tensor, seen: Visibility) -> list[Tensor]:
        query, key, value = self._widened(query, *_for_each_query_head(query, key, value))
        scores = self._scores(query, key, seen)
        total = scores.logsumexp(-1)
        weights = (scores - total[..., None]).exp().nan_to_num(0.0)
        return [(weights * self._kept(scores, seen)) @ value, total]

    def backward(self, *tensors: Tensor, seen: Visibility) -> list[Tensor]:
        grad, query, grouped_key, value, attended, total = self._widened(*tensors)
        key, value = _for_each_query_head(query, grouped_key, value)
        weights = (self._scores(query, key, seen) - total[..., None]).exp()
        kept = self._kept(weights, seen)
        mean = (grad * attended).sum(-1, keepdim=True)
        score_grad = weights * (grad @ value.mT * kept - mean) * query.shape[-1] ** -0.5
        key_grad, value_grad = score_grad.mT @ query, (weights * kept).mT @ grad
        return [score_grad @ key, *_for_each_key_head(grouped_key, key_grad, value_grad)]

    def _widened(self, *tensors: Tensor) -> list[Tensor]:
        return [x.to(wide_dtype(x)) for x in tensors]

    def _scores(self, query: Tensor, key: Tensor, seen: Visibility) -> Tensor:
        scores = query @ key.mT * query.shape[-1] ** -0.5
        if seen.offset is not None:
            scores += seen.offset
        if seen.is_causal:
            scores += scores.new_full(scores.shape[2:], -torch.inf).triu(1)
        return scores

    def _kept(self, like: Tensor, seen: Visibility) -> Tensor | float:
        if not seen.dropout:
            return 1.0
        generator = torch.Generator(like.device).manual_seed(seen.seed)
        kept = like.new_empty(like.shape).bernoulli_(1 - seen.dropout, generator=generator)
        return kept / (1 - seen.dropout)


class CpuKernel(PlainKernel):
    """In fp32: in half precision it rounds its sums, and on most CPUs is slower too."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, seen: Visibility) -> list[Tensor]:
        return _aten._scaled_dot_product_flash_attention_for_cpu(
            *self._widened(query, key, value), 0.0, seen.is_causal, attn_mask=seen.offset
        )

    def backward(self, *tensors: Tensor, seen: Visibility) -> list[Tensor]:
        return _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *self._widened(*tensors), 0.0, seen.is_causal, attn_mask=seen.offset
        )


class CudaKernel(PlainKernel):
    """The memory-efficient kernel, which takes masks. It needs its rows padded, and equal heads."""

    def prepare(self, seen: Visibility, query: Tensor) -> Visibility:
        if seen.offset is None:
            return seen
        length = seen.offset.shape[-1]
        offset = F.pad(seen.offset.to(query.dtype), (0, -length % 16)).contiguous()[..., :length]
        return replace(seen, offset=offset.expand(len(query), query.shape[2], -1, -1))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, seen: Visibility) -> list[Tensor]:
        attended, total, *_ = _aten._scaled_dot_product_efficient_attention(
            query, *_for_each_query_head(query, key, value), seen.offset, True, 0.0, seen.is_causal
        )
        return [attended, total[..., : query.shape[2]]]

    def backward(self, *tensors: Tensor, seen: Visibility) -> list[Tensor]:
        grad, query, key, value, attended, total = tensors
        total = F.pad(total, (0, -total.shape[-1] % 32), value=torch.inf).contiguous()
        no_seed = torch.zeros((), dtype=torch.long)
        query_grad, *grads, _ = _aten._scaled_dot_product_efficient_attention_backward(
            *(grad, query, *_for_each_query_head(query, key, value), seen.offset, attended, total),
            *(no_seed, no_seed, 0.0, [True, True, True, False], seen.is_causal),
        )
        return [query_grad, *_for_each_key_head(key, *grads)]


def _kernel_for(query: Tensor, seen: Visibility) -> PlainKernel:
    if seen.dropout:
        return PlainKernel()
    if query.is_cuda and query.shape[-1] % 8 == 0 and query.dtype != torch.float64:
        return CudaKernel()
    return CpuKernel() if query.is_cpu else PlainKernel()

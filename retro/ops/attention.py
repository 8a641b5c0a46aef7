"""Attention under a given mask, as the encoder, cross-attention and cached decoding use."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel

from retro.ops.backends.cpu import kernels
from retro.ops.kernels import kernels_for, needs_gradient

# Not cuDNN's, which plans anew for each shape, and so at every step of decoding.
_CUDA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend from `query` [b, q, heads, size] to `key` and `value` [b, k, kv heads, size].

    `allowed` [b, k] or [b, q, k] is false at hidden keys, and `bias` [b, heads, q, k] is added to
    the scores. Returns [b, q, heads, size], with zeros in rows that have no allowed key.
    """
    if not dropout and suits_kernel(query, key, value, allowed):
        if bias is not None:
            bias = bias.expand(len(query), query.shape[2], query.shape[1], key.shape[1])
        run = _Attention.apply if needs_gradient(query, key, value, bias) else kernels.attention
        return run(query, key, value, allowed.bool(), bias)
    allowed = allowed[:, None] if allowed.ndim == 2 else allowed
    # A row without keys attends to its padding instead, which keeps every gradient finite.
    has_keys = allowed.any(-1, keepdim=True)
    hidden = (has_keys & ~allowed)[:, None]
    offset = torch.zeros_like(hidden, dtype=query.dtype).masked_fill(hidden, -torch.inf)
    if bias is not None:
        offset = offset + bias.to(query.dtype)
    # On CPU the fused kernel has no gradient for a bias, and in bf16 is slow on short keys.
    unfused = query.is_cpu and (bias is not None or query.dtype == torch.bfloat16)
    attended = (_by_matmul if unfused else _fused)(query, key, value, offset, dropout)
    return attended * has_keys[..., None]


def suits_kernel(query: Tensor, key: Tensor, value: Tensor, labels: Tensor) -> bool:
    """The C++ kernel takes one flag or document number for each key, and broadcasts nothing."""
    return (
        kernels_for(query) is kernels
        and heads_match(query, key, value)
        and labels.shape == key.shape[:2]
        and len(key) == len(query)
        and key.numel() > 0
    )


def heads_match(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Of tensors [..., heads, size]. Every attention kernel takes this on trust."""
    (heads, size), (kv_heads, key_size) = query.shape[-2:], key.shape[-2:]
    return (
        query.dtype == key.dtype == value.dtype
        and key.shape == value.shape
        and key_size == size
        and kv_heads > 0
        and heads % kv_heads == 0
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, *others: Any) -> Tensor:
        totals = query.new_empty(query.shape[:3], dtype=torch.float32)
        key, value, allowed, bias = others
        attended = kernels.attention(query, key, value, allowed, bias, totals)
        ctx.save_for_backward(query, *others, attended, totals)
        return attended

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = kernels.attention_backward(grad, *ctx.saved_tensors)
        return *grads[:3], None, grads[3] if len(grads) > 3 else None


def _fused(query: Tensor, key: Tensor, value: Tensor, offset: Tensor, dropout: float) -> Tensor:
    (batch, length, heads, size), kv_heads = query.shape, key.shape[2]
    if length == 1 and offset.shape[1] == 1:
        # The heads that share a key become its queries, so that each key is read once.
        query = query.reshape(batch, kv_heads, -1, size).transpose(1, 2)
        offset = offset.expand(-1, -1, query.shape[1], -1)
    elif heads > kv_heads:  # CUDA's kernels take a mask or grouped heads, but not both
        key, value = (x.repeat_interleave(heads // kv_heads, 2) for x in (key, value))
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else nullcontext():
        attended = F.scaled_dot_product_attention(query, key, value, offset, dropout)
    return attended.reshape(batch, 1, heads, size) if length == 1 else attended.transpose(1, 2)


def _by_matmul(query: Tensor, key: Tensor, value: Tensor, offset: Tensor, dropout: float) -> Tensor:
    batch, length, heads, size = query.shape
    grouped = rearrange(query * size**-0.5, "b q (kv g) e -> b kv (g q) e", kv=key.shape[2])
    scores = grouped @ key.permute(0, 2, 3, 1)
    weights = (scores.view(batch, heads, length, -1) + offset).softmax(-1)
    attended = F.dropout(weights, dropout).view(scores.shape) @ value.transpose(1, 2)
    return rearrange(attended, "b kv (g q) e -> b q (kv g) e", q=length)

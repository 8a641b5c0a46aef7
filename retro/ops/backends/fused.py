"""The operations that both the C++ and the Triton kernels have, with their gradients."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from retro.ops.attention import AttentionParams, BlockMask
from retro.ops.backends.base import Backend
from retro.ops.paged import PagedMetadata
from retro.ops.rotary import Rotation
from retro.ops.tensors import KERNEL_DTYPES, is_eager, needs_gradient, sum_duplicates


class Kernels(Protocol):
    """A module of kernels. They know nothing of autograd, sum in fp32, and take any strides."""

    def softmax(self, scores: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
        """Compute `Backend.softmax`, where `mask` has the shape of `scores` [b, heads, q, k]."""

    def softmax_backward(self, grad: Tensor, weights: Tensor, scale: float) -> Tensor:
        """Return the gradient of the scores, from `softmax`'s result and its gradient."""

    def rotate(self, x: Tensor, cos: Tensor, signed_sin: Tensor, backward: bool) -> Tensor:
        """Turn `x` [b, n, heads, size] by fp32 tables [b or 1, n or 1, width], width <= size.

        Channel j < width becomes x[j] cos[j] + x[i] signed_sin[j], where i is (j + width / 2) %
        width. The `backward` pass has signed_sin[i] in that place.
        """

    def paged_attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        block_tables: Tensor,
        documents: Tensor,
        rows: Tensor,
        positions: Tensor,
        scale: float,
    ) -> Tensor:
        """Attend from `query` [t, heads, size] to caches [blocks, block size, kv heads, size].

        Token i is at `positions[i]` of sequence `rows[i]`, and sees the keys up to there that have
        its id in `documents` [b, n]. With the id -1 it has zeros. No other slot is used. The four
        index tensors are contiguous int64, and the caches' last dimension is contiguous.
        """

    def logsumexp(self, logits: Tensor) -> Tensor:
        """Reduce `logits` [n, v] to [n], in fp32."""

    def logsumexp_backward(self, logits: Tensor, lse: Tensor, grad: Tensor) -> Tensor:
        """Return exp(`logits` [n, v] - `lse` [n]) * `grad` [n], in the logits' dtype."""


class FusedBackend(Backend, ABC):
    """Under `torch.compile` it declines these operations, which the compiler fuses by itself."""

    @property
    @abstractmethod
    def kernels(self) -> Kernels: ...

    def accepts(self, operation: str, x: Tensor) -> bool:
        """Return whether the kernel of `operation` may be called on `x` now."""
        return x.dtype in KERNEL_DTYPES and is_eager(x)

    def softmax(
        self, scores: Tensor, scale: float = 1.0, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        if scores.ndim != 4 or not self.accepts("softmax", scores):
            return super().softmax(scores, scale, mask, causal)
        mask = None if mask is None else mask.expand(scores.shape)
        return _Softmax.apply(scores, scale, mask, causal, self.kernels)

    def rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        if not (_fits_rotary_kernel(x, rotation) and self.accepts("rotary", x)):
            return super().rotate(x, rotation)
        rows = x if x.ndim == 4 else x.reshape(x.shape[:-3].numel(), *x.shape[-3:])
        cos, sin = (y.squeeze(2) if y.ndim == 4 else y.transpose(0, 1) for y in rotation)
        if needs_gradient(x):
            rotated = _Rotate.apply(rows, cos, sin, False, self.kernels)
        else:  # where autograd's bookkeeping would take longer than a small call
            rotated = self.kernels.rotate(rows, cos, sin, False)
        return rotated if x.ndim == 4 else rotated.view(x.shape)

    def select_logits(self, logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        if not self.accepts("cross-entropy", logits):
            return super().select_logits(logits, ids)
        return _SelectLogits.apply(logits, ids, self.kernels)

    def paged_attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: PagedMetadata,
        params: AttentionParams,
    ) -> Tensor:
        indexes = metadata.indexes
        if (
            not (
                params.dropout or params.limits(indexes.documents.shape[1]) or needs_gradient(query)
            )
            and heads_match(query, keys, values)
            and keys.stride(-1) == values.stride(-1) == 1
            and self.accepts("paged attention", query)
        ):
            return self.kernels.paged_attention(query, keys, values, *indexes, params.scale)
        return super().paged_attention(query, keys, values, metadata, params)


def heads_match(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Check what every attention kernel takes on trust, of tensors [..., heads, size]."""
    (heads, size), (kv_heads, key_size) = query.shape[-2:], key.shape[-2:]
    return (
        query.dtype == key.dtype == value.dtype
        and key.shape == value.shape
        and key_size == size
        and kv_heads > 0
        and heads % kv_heads == 0
    )


def fits_attention_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> bool:
    """Check that there are queries and keys, one entry of `mask` for each key, and no broadcast."""
    return (
        heads_match(query, key, value)
        and mask.shape == key.shape[:2]
        and len(key) == len(query)
        and query.numel() > 0 < key.numel()
    )


def mark_empty_rows(
    attended: Tensor, lse: Tensor, bias: Tensor | None, mask: BlockMask
) -> tuple[Tensor, Tensor]:
    """Turn the results of PyTorch's kernels, heads first, into those of `block_attention`.

    They give a query that `bias` leaves no key a log-sum-exp of 0.
    """
    if bias is not None:
        is_seen = bias > -torch.inf
        has_keys = (is_seen.tril() if mask.is_causal else is_seen).any(-1)
        attended, lse = attended.where(has_keys[..., None], 0), lse.where(has_keys, -torch.inf)
    return attended.transpose(1, 2), lse.transpose(1, 2)


def _fits_rotary_kernel(x: Tensor, rotation: Rotation) -> bool:
    """Check also that the rotation is neither empty, nor learned, nor larger than `x`."""
    shape, table = x.shape, rotation.cos.shape
    return (
        3 <= len(table) <= len(shape)
        and table[-2] == 1
        and 0 < table[-1] <= shape[-1]
        and table[-1] % 2 == 0
        and all(table[dim] in (1, shape[dim]) for dim in range(-len(table), -2))
        and (len(shape) <= 4 or len(table) == 3)
        and not needs_gradient(*rotation)
    )


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, scale: float, mask: Tensor | None, causal: bool, kernels: Kernels
    ) -> Tensor:
        weights = kernels.softmax(scores, scale, mask, causal)
        ctx.scale, ctx.kernels = scale, kernels
        ctx.save_for_backward(weights)
        return weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weights,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative may follow
            shares = weights.float() * grad
            result = (shares - weights * shares.sum(-1, keepdim=True)) * ctx.scale
        else:
            result = ctx.kernels.softmax_backward(grad, weights, ctx.scale)
        return result, None, None, None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, backward: bool, kernels: Kernels
    ) -> Tensor:
        ctx.options = not backward, kernels
        ctx.save_for_backward(cos, sin)
        return kernels.rotate(x, cos, sin, backward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None


class _SelectLogits(torch.autograd.Function):
    """Reads the logits once in each pass, and never widens them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        chosen, lse = logits.gather(-1, ids).float(), kernels.logsumexp(logits)[:, None]
        ctx.kernels = kernels
        ctx.save_for_backward(logits, ids, chosen, lse)
        return chosen, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, chosen_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, ids, chosen, lse = ctx.saved_tensors
        grad = ctx.kernels.logsumexp_backward(logits, lse[:, 0], lse_grad[:, 0])
        # Summed before any rounding, as a confident token's two terms nearly cancel.
        at_ids = (chosen - lse).exp() * lse_grad + sum_duplicates(ids, chosen_grad)
        return grad.scatter_(-1, ids, at_ids.to(grad.dtype)), None, None

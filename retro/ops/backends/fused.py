"""`FusedBackend`: the autograd and dispatch of the kernels that C++ and Triton both provide."""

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
    """A module of raw kernels. They know nothing of autograd, sum in fp32, and take any strides."""

    def softmax(self, scores: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
        """Compute `Backend.softmax`, where `mask` has the shape of `scores` [b, heads, q, k]."""

    def softmax_backward(self, grad: Tensor, weights: Tensor, scale: float) -> Tensor:
        """Return the gradient of the scores, from `softmax`'s result and its gradient."""

    def rotate(self, x: Tensor, cos: Tensor, signed_sin: Tensor, backward: bool) -> Tensor:
        """Apply RoPE to `x` [b, n, heads, size], with fp32 tables [b or 1, n or 1, width].

        Channel j < width becomes x[j] * cos[j] + x[i] * signed_sin[j], where its partner i is (j +
        width / 2) % width. The `backward` pass uses signed_sin[i] instead.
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
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Attend from `query` [t, heads, size] to caches [blocks, block size, kv heads, size].

        Token i is at `positions[i]` of sequence `rows[i]`. It sees the keys up to there that share
        its id in `documents` [b, n], or the latest `window` of them, and no other slot is read.
        Padding gets zeros. The four index tensors must be int64, and their last dimension and the
        caches' contiguous.
        """

    def sample(self, logits: Tensor, options: Tensor, keys: Tensor) -> Tensor:
        """Compute `Backend.sample`, on contiguous `options` and `keys`, and rows of `logits`."""

    def logsumexp(self, logits: Tensor) -> Tensor:
        """Reduce `logits` [n, v] to [n], in fp32."""

    def logsumexp_backward(self, logits: Tensor, lse: Tensor, grad: Tensor) -> Tensor:
        """Return exp(`logits` [n, v] - `lse` [n]) * `grad` [n], in the logits' dtype."""


class FusedBackend(Backend, ABC):
    """A back end that runs softmax, RoPE, the loss, sampling and paged attention on `kernels`.

    Under `torch.compile` it falls back to PyTorch for these, and the compiler fuses them itself.
    """

    @property
    @abstractmethod
    def kernels(self) -> Kernels:
        """The module that holds this device's kernels."""

    def accepts(self, operation: str, x: Tensor) -> bool:
        """Return whether the kernel of `operation` may be called on `x` now."""
        return x.dtype in KERNEL_DTYPES and is_eager(x)

    def softmax(
        self, scores: Tensor, scale: float = 1.0, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        if scores.ndim != 4 or not self.accepts("softmax", scores):
            return super().softmax(scores, scale, mask, causal)
        if mask is not None:
            mask = mask.expand(scores.shape)
        return _Softmax.apply(scores, scale, mask, causal, self.kernels)

    def rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        if not (_fits_rotary_kernel(x, rotation) and self.accepts("rotary", x)):
            return super().rotate(x, rotation)
        # The kernel takes `x` as [b, n, heads, size], and tables [b or 1, n or 1, width].
        rows = x if x.ndim == 4 else x.reshape(x.shape[:-3].numel(), *x.shape[-3:])
        if rotation.cos.ndim == 4:
            cos, sin = (table.squeeze(2) for table in rotation)
        else:
            cos, sin = (table.transpose(0, 1) for table in rotation)
        if needs_gradient(x):
            rotated = _Rotate.apply(rows, cos, sin, False, self.kernels)
        else:  # autograd's bookkeeping would take longer than a small kernel
            rotated = self.kernels.rotate(rows, cos, sin, False)
        return rotated if x.ndim == 4 else rotated.view(x.shape)

    def select_logits(self, logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        if not self.accepts("cross-entropy", logits):
            return super().select_logits(logits, ids)
        return _SelectLogits.apply(logits, ids, self.kernels)

    def sample(self, logits: Tensor, options: Tensor, keys: Tensor) -> Tensor:
        if logits.stride(-1) != 1 or not self.accepts("sampling", logits):
            return super().sample(logits, options, keys)
        return self.kernels.sample(logits, options.contiguous(), keys.contiguous())

    def paged_attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: PagedMetadata,
        params: AttentionParams,
    ) -> Tensor:
        if (
            not params.dropout
            and not needs_gradient(query)
            and heads_match(query, keys, values)
            and keys.stride(-1) == values.stride(-1) == 1
            and self.accepts("paged attention", query)
        ):
            options = params.scale, params.window, params.softcap
            return self.kernels.paged_attention(query, keys, values, *metadata.indexes, *options)
        return super().paged_attention(query, keys, values, metadata, params)


def heads_match(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether tensors [..., heads, size] fit each other. The kernels do not check."""
    (heads, size), (kv_heads, key_size) = query.shape[-2:], key.shape[-2:]
    return (
        query.dtype == key.dtype == value.dtype
        and key.shape == value.shape
        and key_size == size
        and kv_heads > 0
        and heads % kv_heads == 0
    )


def fits_attention_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> bool:
    """Return whether the inputs are not empty, need no broadcasting, and `mask` is [b, k]."""
    return (
        heads_match(query, key, value)
        and mask.shape == key.shape[:2]
        and len(key) == len(query)
        and query.numel() > 0
        and key.numel() > 0
    )


def mark_empty_rows(
    attended: Tensor, lse: Tensor, bias: Tensor | None, mask: BlockMask
) -> tuple[Tensor, Tensor]:
    """Convert the heads-first results of a PyTorch kernel to those of `block_attention`.

    If `bias` masks all of a query's keys, PyTorch gives it a log-sum-exp of 0, where we need -inf.
    """
    if bias is not None:
        visible = bias > -torch.inf
        if mask.is_causal:
            visible = visible.tril()
        has_keys = visible.any(-1)
        attended = attended.where(has_keys[..., None], 0)
        lse = lse.where(has_keys, -torch.inf)
    return attended.transpose(1, 2), lse.transpose(1, 2)


def _fits_rotary_kernel(x: Tensor, rotation: Rotation) -> bool:
    """Return whether one constant, non-empty table serves all heads, and broadcasts to `x`."""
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
    """`Backend.select_logits`, with one read of the logits in each pass and no fp32 copy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        chosen = logits.gather(-1, ids).float()
        lse = kernels.logsumexp(logits)[:, None]
        ctx.kernels = kernels
        ctx.save_for_backward(logits, ids, chosen, lse)
        return chosen, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, chosen_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, ids, chosen, lse = ctx.saved_tensors
        grad = ctx.kernels.logsumexp_backward(logits, lse[:, 0], lse_grad[:, 0])
        # For a confident prediction these two terms nearly cancel, so add them before rounding.
        at_ids = (chosen - lse).exp() * lse_grad + sum_duplicates(ids, chosen_grad)
        return grad.scatter_(-1, ids, at_ids.to(grad.dtype)), None, None

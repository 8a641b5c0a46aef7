"""Scale, mask and softmax. A row is read twice: for its sum, and then from the cache."""

import triton
import triton.language as tl
from torch import Tensor

from retro.ops.backends.cuda.kernels.tiles import (
    fold,
    launch_on_rows,
    load_wide,
    nothing_folded,
    own_rows,
    reciprocal,
    row_offsets,
    run_from,
    shifted_exp,
)


def softmax(scores: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
    """[b, heads, q, k] -> the same."""
    weights = scores.new_empty(scores.shape)
    mask_strides = None if mask is None else mask.stride()
    arguments = scores, scores.stride(), mask, mask_strides, weights, float(scale)
    launch_on_rows(_softmax, scores.shape, *arguments, causal=causal)
    return weights


def softmax_backward(grad: Tensor, weights: Tensor, scale: float) -> Tensor:
    """[b, heads, q, k] twice -> the same."""
    result = weights.new_empty(weights.shape)
    arguments = grad, grad.stride(), weights, weights.stride(), result, float(scale)
    launch_on_rows(_softmax_backward, weights.shape, *arguments)
    return result


@triton.jit
def _softmax(
    scores: tl.tensor,
    strides: tl.tuple,
    mask: tl.tensor,
    mask_strides: tl.tuple,
    weights: tl.tensor,
    scale: tl.tensor,
    shape: tl.tuple,
    height: tl.constexpr,
    span: tl.constexpr,
    causal: tl.constexpr,
) -> None:
    rows, exists = own_rows(shape, height)
    scores += row_offsets(rows, shape, strides)
    if mask is not None:
        mask += row_offsets(rows, shape, mask_strides)
    queries, length = shape[2], shape[3]
    reach = rows % queries + 1 + length - queries if causal else length

    peak, total = nothing_folded(height)
    for start in range(0, length, span):
        keys = run_from(start, span)[None, :]
        inside = exists & (keys < length)
        x = _masked(scores, strides, mask, mask_strides, keys, inside, reach, scale)
        peak, total = fold(x, peak, total)
    share = reciprocal(total)
    for start in range(0, length, span):
        keys = run_from(start, span)[None, :]
        inside = exists & (keys < length)
        x = _masked(scores, strides, mask, mask_strides, keys, inside, reach, scale)
        tl.store(weights + rows * length + keys, shifted_exp(x, peak) * share, inside)


@triton.jit
def _masked(
    scores: tl.tensor,
    strides: tl.tuple,
    mask: tl.tensor,
    mask_strides: tl.tuple,
    keys: tl.tensor,
    inside: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """The scaled scores of `keys`, or -inf where they are masked or out of `reach`."""
    # Loads that stopped at each row's own reach would not be vectorised.
    x = load_wide(scores + keys * strides[3], inside) * scale
    seen = inside & (keys < reach)
    if mask is not None:
        seen &= tl.load(mask + keys * mask_strides[3], inside, other=0) != 0
    return tl.where(seen, x, float("-inf"))


@triton.jit
def _softmax_backward(
    grad: tl.tensor,
    grad_strides: tl.tuple,
    weights: tl.tensor,
    strides: tl.tuple,
    result: tl.tensor,
    scale: tl.tensor,
    shape: tl.tuple,
    height: tl.constexpr,
    span: tl.constexpr,
) -> None:
    rows, exists = own_rows(shape, height)
    grad += row_offsets(rows, shape, grad_strides)
    weights += row_offsets(rows, shape, strides)
    length = shape[3]

    mean = tl.zeros((height, 1), tl.float32)
    for start in range(0, length, span):
        keys = run_from(start, span)[None, :]
        inside = exists & (keys < length)
        g = load_wide(grad + keys * grad_strides[3], inside)
        w = load_wide(weights + keys * strides[3], inside)
        mean += tl.sum(g * w, 1, keep_dims=True)
    for start in range(0, length, span):
        keys = run_from(start, span)[None, :]
        inside = exists & (keys < length)
        g = load_wide(grad + keys * grad_strides[3], inside)
        w = load_wide(weights + keys * strides[3], inside)
        tl.store(result + rows * length + keys, scale * w * (g - mean), inside)

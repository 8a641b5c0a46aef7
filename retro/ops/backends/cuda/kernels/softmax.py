"""Fused scale, mask and softmax. Each row is read twice: to sum it, and then to normalise it."""

import triton
import triton.language as tl
from torch import Tensor

from retro.ops.backends.cuda.kernels.tiles import (
    arange_from,
    launch_on_rows,
    load_fp32,
    online_softmax_init,
    online_softmax_update,
    program_rows,
    reciprocal,
    row_offsets,
    shifted_exp,
)


def softmax(scores: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
    """Compute `Kernels.softmax`."""
    weights = scores.new_empty(scores.shape)
    mask_strides = None if mask is None else mask.stride()
    arguments = scores, scores.stride(), mask, mask_strides, weights, float(scale)
    launch_on_rows(_softmax, scores.shape, *arguments, causal=causal)
    return weights


def softmax_backward(grad: Tensor, weights: Tensor, scale: float) -> Tensor:
    """Compute `Kernels.softmax_backward`."""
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
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    causal: tl.constexpr,
) -> None:
    rows, exists = program_rows(shape, block_m)
    scores += row_offsets(rows, shape, strides)
    if mask is not None:
        mask += row_offsets(rows, shape, mask_strides)
    queries, length = shape[2], shape[3]
    limit = rows % queries + 1 + length - queries if causal else length

    row_max, row_sum = online_softmax_init(block_m)
    for start in range(0, length, block_n):
        keys = arange_from(start, block_n)[None, :]
        in_bounds = exists & (keys < length)
        x = _load_scores(scores, strides, mask, mask_strides, keys, in_bounds, limit, scale)
        row_max, row_sum = online_softmax_update(x, row_max, row_sum)
    inverse_sum = reciprocal(row_sum)
    for start in range(0, length, block_n):
        keys = arange_from(start, block_n)[None, :]
        in_bounds = exists & (keys < length)
        x = _load_scores(scores, strides, mask, mask_strides, keys, in_bounds, limit, scale)
        tl.store(weights + rows * length + keys, shifted_exp(x, row_max) * inverse_sum, in_bounds)


@triton.jit
def _load_scores(
    scores: tl.tensor,
    strides: tl.tuple,
    mask: tl.tensor,
    mask_strides: tl.tuple,
    keys: tl.tensor,
    in_bounds: tl.tensor,
    limit: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """Load and scale the scores of `keys`, with -inf where masked or past the causal `limit`."""
    # Loads that stopped at each row's limit would not be vectorised.
    x = load_fp32(scores + keys * strides[3], in_bounds) * scale
    visible = in_bounds & (keys < limit)
    if mask is not None:
        visible &= tl.load(mask + keys * mask_strides[3], in_bounds, other=0) != 0
    return tl.where(visible, x, float("-inf"))


@triton.jit
def _softmax_backward(
    grad: tl.tensor,
    grad_strides: tl.tuple,
    weights: tl.tensor,
    strides: tl.tuple,
    result: tl.tensor,
    scale: tl.tensor,
    shape: tl.tuple,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    rows, exists = program_rows(shape, block_m)
    grad += row_offsets(rows, shape, grad_strides)
    weights += row_offsets(rows, shape, strides)
    length = shape[3]

    delta = tl.zeros((block_m, 1), tl.float32)
    for start in range(0, length, block_n):
        keys = arange_from(start, block_n)[None, :]
        in_bounds = exists & (keys < length)
        g = load_fp32(grad + keys * grad_strides[3], in_bounds)
        w = load_fp32(weights + keys * strides[3], in_bounds)
        delta += tl.sum(g * w, 1, keep_dims=True)
    for start in range(0, length, block_n):
        keys = arange_from(start, block_n)[None, :]
        in_bounds = exists & (keys < length)
        g = load_fp32(grad + keys * grad_strides[3], in_bounds)
        w = load_fp32(weights + keys * strides[3], in_bounds)
        tl.store(result + rows * length + keys, scale * w * (g - delta), in_bounds)

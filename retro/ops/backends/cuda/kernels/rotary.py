"""Rotary embedding. Each channel is read once, together with its partner."""

import triton
import triton.language as tl
from torch import Tensor

from retro.ops.backends.cuda.kernels.tiles import (
    launch_on_rows,
    load_wide,
    own_rows,
    row_offsets,
    run_from,
)


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor, backward: bool) -> Tensor:
    """`x` [b, n, heads, size] and tables [b or 1, n or 1, width] -> the shape of `x`."""
    turned, rows, size, half = x.new_empty(x.shape), x.shape[:3], x.shape[3], cos.shape[2] // 2
    cos, sin = (table[:, :, None].expand(*rows, -1) for table in (cos, signed_sin))
    arguments = x, x.stride(), cos, cos.stride(), sin, sin.stride(), turned, size
    launch_on_rows(_rotate, (*rows, half), *arguments, backward=backward)
    return turned


@triton.jit
def _rotate(
    x: tl.tensor,
    strides: tl.tuple,
    cos: tl.tensor,
    cos_strides: tl.tuple,
    sin: tl.tensor,
    sin_strides: tl.tuple,
    turned: tl.tensor,
    size: tl.tensor,
    shape: tl.tuple,
    height: tl.constexpr,
    span: tl.constexpr,
    backward: tl.constexpr,
) -> None:
    rows, exists = own_rows(shape, height)
    x += row_offsets(rows, shape, strides)
    cos += row_offsets(rows, shape, cos_strides)
    sin += row_offsets(rows, shape, sin_strides)
    turned += rows * size
    half = shape[3]

    for start in range(0, half, span):
        low = run_from(start, span)[None, :]
        high, inside = low + half, exists & (low < half)
        x_low, x_high = _load_pair(x, strides, low, high, inside)
        cos_low, cos_high = _load_pair(cos, cos_strides, low, high, inside)
        sin_low, sin_high = _load_pair(sin, sin_strides, low, high, inside)
        if backward:
            sin_low, sin_high = sin_high, sin_low
        tl.store(turned + low, x_low * cos_low + x_high * sin_low, inside)
        tl.store(turned + high, x_high * cos_high + x_low * sin_high, inside)
    for start in range(2 * half, size, span):
        rest = run_from(start, span)[None, :]
        inside = exists & (rest < size)
        tl.store(turned + rest, tl.load(x + rest * strides[3], inside), inside)


@triton.jit
def _load_pair(
    rows: tl.tensor, strides: tl.tuple, low: tl.tensor, high: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return load_wide(rows + low * strides[3], inside), load_wide(rows + high * strides[3], inside)

"""Rotary position embedding. Each channel is read once, together with its partner."""

import triton
import triton.language as tl
from torch import Tensor

from retro.ops.backends.cuda.kernels.tiles import (
    arange_from,
    launch_on_rows,
    load_fp32,
    program_rows,
    row_offsets,
)


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor, backward: bool) -> Tensor:
    """Compute `Kernels.rotate`."""
    rotated = x.new_empty(x.shape)
    rows, size, half = x.shape[:3], x.shape[3], cos.shape[2] // 2
    cos, sin = (table[:, :, None].expand(*rows, -1) for table in (cos, signed_sin))
    arguments = x, x.stride(), cos, cos.stride(), sin, sin.stride(), rotated, size
    launch_on_rows(_rotate, (*rows, half), *arguments, backward=backward)
    return rotated


@triton.jit
def _rotate(
    x: tl.tensor,
    strides: tl.tuple,
    cos: tl.tensor,
    cos_strides: tl.tuple,
    sin: tl.tensor,
    sin_strides: tl.tuple,
    rotated: tl.tensor,
    size: tl.tensor,
    shape: tl.tuple,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    backward: tl.constexpr,
) -> None:
    rows, exists = program_rows(shape, block_m)
    x += row_offsets(rows, shape, strides)
    cos += row_offsets(rows, shape, cos_strides)
    sin += row_offsets(rows, shape, sin_strides)
    rotated += rows * size
    half = shape[3]

    for start in range(0, half, block_n):
        low = arange_from(start, block_n)[None, :]
        high, in_bounds = low + half, exists & (low < half)
        x_low, x_high = _load_pair(x, strides, low, high, in_bounds)
        cos_low, cos_high = _load_pair(cos, cos_strides, low, high, in_bounds)
        sin_low, sin_high = _load_pair(sin, sin_strides, low, high, in_bounds)
        if backward:
            sin_low, sin_high = sin_high, sin_low
        tl.store(rotated + low, x_low * cos_low + x_high * sin_low, in_bounds)
        tl.store(rotated + high, x_high * cos_high + x_low * sin_high, in_bounds)
    for start in range(2 * half, size, block_n):
        rest = arange_from(start, block_n)[None, :]
        in_bounds = exists & (rest < size)
        tl.store(rotated + rest, tl.load(x + rest * strides[3], in_bounds), in_bounds)


@triton.jit
def _load_pair(
    rows: tl.tensor, strides: tl.tuple, low: tl.tensor, high: tl.tensor, in_bounds: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return load_fp32(rows + low * strides[3], in_bounds), load_fp32(
        rows + high * strides[3], in_bounds
    )

"""Helpers that the Triton kernels share: launching, indexing, and the online softmax.

Each program takes `block_m` rows, and walks along them `block_n` columns at a time. All indexes are
int64, so that no offset can overflow.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_SIZE = 2048  # elements: 16 for each thread of four warps
_MIN_DOT_SIZE = 16  # the shortest side that `tl.dot` takes


def dot_size(length: int) -> int:
    """Return the side of the smallest tile that holds `length` values and suits `tl.dot`."""
    return max(_MIN_DOT_SIZE, triton.next_power_of_2(length))


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its `first` argument. Triton would use the current one."""
    if programs:
        with torch.cuda.device_of(first):
            kernel[(programs,)](first, *arguments, **constants)


def launch_on_rows(kernel: Any, shape: Sequence[int], *arguments: Any, **constants: Any) -> None:
    """Launch a program for every `block_m` rows of `shape`, whose last dimension is a row."""
    block_n = min(TILE_SIZE, triton.next_power_of_2(max(1, shape[-1])))
    block_m = TILE_SIZE // block_n
    programs = triton.cdiv(torch.Size(shape[:-1]).numel(), block_m)
    launch(
        kernel, programs, *arguments, tuple(shape), block_m=block_m, block_n=block_n, **constants
    )


@triton.jit
def arange_from(start: tl.tensor, length: tl.constexpr) -> tl.tensor:
    return start + tl.arange(0, length).to(tl.int64)


@triton.jit
def program_rows(shape: tl.tuple, block_m: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's indexes [block_m, 1] into the flattened rows, and which are valid."""
    rows = arange_from(tl.program_id(0).to(tl.int64) * block_m, block_m)[:, None]
    outermost = rows
    for dim in tl.static_range(1, len(shape) - 1):
        outermost //= shape[dim]
    return rows, outermost < shape[0]


@triton.jit
def row_offsets(rows: tl.tensor, shape: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Return the offsets at which `rows` begin in a tensor of four dimensions."""
    outer = rows // shape[2]
    return (
        outer // shape[1] * strides[0]
        + outer % shape[1] * strides[1]
        + rows % shape[2] * strides[2]
    )


@triton.jit
def shifted_exp(x: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Return exp(x - row_max), without the NaN that an infinite maximum would give."""
    return tl.exp(x - tl.where(tl.abs(row_max) == float("inf"), 0.0, row_max))


@triton.jit
def online_softmax_update(
    x: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return each row's running maximum and sum of exp(x - maximum), after the tile `x`."""
    new_max = tl.maximum(row_max, tl.max(x, 1, keep_dims=True))
    added = tl.sum(shifted_exp(x, new_max), 1, keep_dims=True)
    return new_max, row_sum * shifted_exp(row_max, new_max) + added


@triton.jit
def online_softmax_init(rows: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the running maximum and sum [rows, 1] before the first tile."""
    return tl.full((rows, 1), float("-inf"), tl.float32), tl.zeros((rows, 1), tl.float32)


@triton.jit
def reciprocal(row_sum: tl.tensor) -> tl.tensor:
    """Return 1 / `row_sum`, or 1 for a fully masked row, whose weights then stay zero."""
    return 1 / tl.where(row_sum == 0, 1.0, row_sum)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x). Triton's own is in libdevice, which its interpreter cannot run."""
    power, square = tl.exp(-2 * tl.abs(x)), x * x
    far = tl.where(x < 0, power - 1, 1 - power) / (1 + power)
    # Near zero that difference cancels, so a Taylor series takes over.
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(tl.abs(x) < 0.25, x * series, far)


@triton.jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load as fp32, with zeros outside `mask`."""
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiply in the dtype of `b`, and sum in fp32. By default, fp32 would keep 10 bits."""
    if b.dtype == tl.float32:
        result = tl.dot(a, b, input_precision="ieee")
    else:
        result = tl.dot(a.to(b.dtype), b)
    return result

"""What the kernels share. Each program takes a few rows, and walks along them a tile at a time.

All indexes are int64, so every product with a stride is too.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048  # elements: 16 for each thread of four warps
_LEAST_SIDE = 16  # of a matrix that `tl.dot` takes


def tile_side(length: int) -> int:
    """Return the side of the smallest tile that holds `length` values and suits `tl.dot`."""
    return max(_LEAST_SIDE, triton.next_power_of_2(length))


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its `first` argument. Triton would use the current one."""
    if programs:
        with torch.cuda.device_of(first):
            kernel[(programs,)](first, *arguments, **constants)


def launch_on_rows(kernel: Any, shape: Sequence[int], *arguments: Any, **constants: Any) -> None:
    """Cover `shape` with tiles [height, span], which lie along its last dimension."""
    span = min(TILE, triton.next_power_of_2(max(1, shape[-1])))
    height = TILE // span
    programs = triton.cdiv(torch.Size(shape[:-1]).numel(), height)
    launch(kernel, programs, *arguments, tuple(shape), height=height, span=span, **constants)


@triton.jit
def run_from(start: tl.tensor, length: tl.constexpr) -> tl.tensor:
    return start + tl.arange(0, length).to(tl.int64)


@triton.jit
def own_rows(shape: tl.tuple, height: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows [height, 1], counted over all but the last dimension, and which exist."""
    rows = run_from(tl.program_id(0).to(tl.int64) * height, height)[:, None]
    outermost = rows
    for dim in tl.static_range(1, len(shape) - 1):
        outermost //= shape[dim]
    return rows, outermost < shape[0]


@triton.jit
def row_offsets(rows: tl.tensor, shape: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Where `rows` begin in a tensor of four dimensions."""
    outer = rows // shape[2]
    return (
        outer // shape[1] * strides[0]
        + outer % shape[1] * strides[1]
        + rows % shape[2] * strides[2]
    )


@triton.jit
def shifted_exp(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """exp(x - peak), without the NaN that an infinite peak would give."""
    return tl.exp(x - tl.where(tl.abs(peak) == float("inf"), 0.0, peak))


@triton.jit
def fold(x: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Add `x` [rows, span] to each row's running maximum, and to its sum of exp(x - maximum)."""
    higher = tl.maximum(peak, tl.max(x, 1, keep_dims=True))
    added = tl.sum(shifted_exp(x, higher), 1, keep_dims=True)
    return higher, total * shifted_exp(peak, higher) + added


@triton.jit
def nothing_folded(rows: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.full((rows, 1), float("-inf"), tl.float32), tl.zeros((rows, 1), tl.float32)


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    """Finite for a row that sees nothing, whose weights then stay zero."""
    return 1 / tl.where(total == 0, 1.0, total)


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In fp32, with zeros outside `mask`."""
    return tl.load(pointers, mask, other=0.0).to(tl.float32)

"""Room for kernels' results."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LARGE_BYTES, _ALIGNMENT = 1 << 20, 64


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A large tensor is allocated by NumPy, which asks for huge pages and for no alignment.

    glibc cannot fit an aligned block into the hole that its like has left, so PyTorch's own would
    make the heap grow by a third.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.__array_interface__["data"][0] % _ALIGNMENT
    integers = np.ndarray(shape, f"i{dtype.itemsize}", block, start)  # as NumPy has no bf16
    return torch.from_numpy(integers).view(dtype)


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return empty(x.shape, dtype or x.dtype)

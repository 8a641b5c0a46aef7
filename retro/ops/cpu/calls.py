"""Passing arguments to a compiled kernel, as one array of 64-bit words."""

import struct
from array import array
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from retro.ops.cpu.build import library

_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.bool: 3, torch.int64: 4}


def call(kernel: str, *arguments: Tensor | float | None) -> None:
    """The kernel takes shapes on trust. A float parameter must be given a `float`."""
    words = [torch.get_num_threads()]
    for x in arguments:
        if x is None:
            words += (0, 0, 0)
        elif isinstance(x, int):
            words.append(x)
        elif isinstance(x, float):
            words += struct.unpack("q", struct.pack("d", x))
        elif x.is_cpu:
            words += (x.data_ptr(), _TYPES[x.dtype], x.ndim, *x.shape, *x.stride())
        else:
            raise RuntimeError(f"{kernel} was given tensors on both the CPU and {x.device}")
    _entry_point(kernel)(array("q", words).tobytes())


@cache
def _entry_point(kernel: str) -> Callable[[bytes], object]:
    return getattr(library(), f"retro_{kernel}")

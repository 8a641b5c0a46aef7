"""Calling a C++ kernel through ctypes.

All arguments travel in one array of 64-bit slots, which `source/runtime.h` decodes. The first slot
is the number of threads. An integer, a float or a dtype takes one slot. A tensor takes its address,
dtype and number of dimensions, followed by its sizes and strides. None is a tensor with a null
address.
"""

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial

import torch
from torch import Tensor

from retro.ops.backends.cpu.build import library

_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.bool: 3, torch.int64: 4}

Listener = Callable[[Callable[[], object], Sequence[object]], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def call(kernel: str, *arguments: Tensor | torch.dtype | float | None) -> None:
    """Run `kernel`. It checks no shapes, and a float parameter must be given a `float`."""
    slots = [torch.get_num_threads()]
    copies = []  # kept alive until the kernel returns
    for x in arguments:
        if x is None:
            slots += (0, 0, 0)
        elif isinstance(x, int):
            slots.append(x)
        elif isinstance(x, float):
            slots += struct.unpack("q", struct.pack("d", x))
        elif isinstance(x, torch.dtype):
            slots.append(_TYPES[x])
        elif x.is_cpu:
            if x.is_neg() or (not x.data_ptr() and x.numel()):
                x = _materialize(x)
                copies.append(x)
            slots += (x.data_ptr(), _TYPES[x.dtype], x.ndim, *x.shape, *x.stride())
        else:
            raise RuntimeError(f"{kernel} was given tensors on both the CPU and {x.device}")
    entry_point, packed = _entry_point(kernel), array("q", slots).tobytes()
    entry_point(packed)
    if listener := _listener.get():
        listener(partial(entry_point, packed), arguments)


def _materialize(x: Tensor) -> Tensor:
    """Copy into real memory a tensor that PyTorch has only flagged as negated or as all zeros."""
    copy = x.clone()
    if not copy.data_ptr():
        raise RuntimeError(f"a {type(x).__name__} has no memory; set RETRO_KERNELS=reference")
    return copy


@contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    """Tell `listener` of each kernel call in this context: how to repeat it, and its arguments."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@cache
def _entry_point(kernel: str) -> Callable[[bytes], object]:
    return getattr(library(), f"retro_{kernel}")

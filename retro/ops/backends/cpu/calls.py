"""Passing arguments to a compiled kernel, as one array of 64-bit words."""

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
    """The kernel takes shapes on trust. A float parameter must be given a `float`."""
    slots, copies = [torch.get_num_threads()], []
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
                copies.append(x := _materialize(x))
            slots += (x.data_ptr(), _TYPES[x.dtype], x.ndim, *x.shape, *x.stride())
        else:
            raise RuntimeError(f"{kernel} was given tensors on both the CPU and {x.device}")
    entry_point, packed = _entry_point(kernel), array("q", slots).tobytes()
    entry_point(packed)
    if listener := _listener.get():
        listener(partial(entry_point, packed), arguments)


def _materialize(x: Tensor) -> Tensor:
    """PyTorch may only note that a tensor is negated, or that it is all zeros."""
    copy = x.clone()
    if not copy.data_ptr():
        raise RuntimeError(f"a {type(x).__name__} has no memory; set RETRO_KERNELS=reference")
    return copy


@contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    """Give `listener` a way to repeat each call made within, and its arguments."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@cache
def _entry_point(kernel: str) -> Callable[[bytes], object]:
    return getattr(library(), f"retro_{kernel}")

"""Arrays in files: mapped to be read, and written a piece at a time."""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
ABSENT = -1  # in arrays of tokens, documents or chunks: nothing is here
# Linux caches a file in pieces as large as the writes, up to 2 MB, and maps a piece whole. A search
# reads only the start of a long list of postings, and should not hold the rest in memory.
_BYTES_PER_WRITE = 1 << 16
_ALIGNMENT = 64  # of arrays that share a file, which is also that of NumPy's headers

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


class _Mapping:
    """A read-only memory map that keeps no file descriptor, as a process often has just 1024."""

    def __init__(self, descriptor: int) -> None:
        size = os.fstat(descriptor).st_size
        address = _libc.mmap(
            None, ctypes.c_size_t(size), mmap.PROT_READ, mmap.MAP_SHARED, descriptor, None
        )
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.extent = ctypes.c_void_p(address), ctypes.c_size_t(size)
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, _libc.munmap, *self.extent).atexit = False


def map_bytes(path: Path) -> Array:
    """Map a file as an array of bytes, which stay readable after the file is deleted."""
    with path.open("rb") as file:
        return np.asarray(_Mapping(file.fileno()))


def map_array(path: Path) -> Array:
    """Map a `.npy` file, read-only."""
    with path.open("rb") as file:
        return _next_array(file, np.asarray(_Mapping(file.fileno())))


def map_arrays(path: Path, names: Iterable[str]) -> dict[str, Array]:
    """Map the arrays that `save_arrays` wrote, and give them `names`. They share one mapping."""
    with path.open("rb") as file:
        content = np.asarray(_Mapping(file.fileno()))
        return {name: _next_array(file, content) for name in names}


def _next_array(file: IO[bytes], content: Array) -> Array:
    """Return the array at `file`'s position as a view of `content`, and move on past it."""
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    start, size = file.tell(), math.prod(shape) * dtype.itemsize
    file.seek(start + size + -size % _ALIGNMENT)
    return content[start : start + size].view(dtype).reshape(shape)


def release(*arrays: Array) -> None:
    """Drop the resident pages of mapped arrays. They come back when they are read again."""
    for array in arrays:
        owner: object = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, _Mapping):
            _libc.madvise(*owner.extent, mmap.MADV_DONTNEED)


@contextmanager
def appending(
    path: Path, dtype: DTypeLike, row_shape: Sequence[int] = ()
) -> Iterator[Callable[[Array], None]]:
    """Yield a function that adds rows to a new `.npy` file."""
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (0, *row_shape)}
    count = 0

    def append(rows: Array) -> None:
        nonlocal count
        data = np.ascontiguousarray(rows, dtype).reshape(-1).view(np.uint8)
        for start in range(0, len(data), _BYTES_PER_WRITE):
            file.write(data[start : start + _BYTES_PER_WRITE].data)
        count += len(rows)

    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)  # which leaves room for any count
        yield append
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (count, *row_shape)})


def save_array(path: Path, array: Array) -> None:
    """Write a `.npy` file. `np.save` would change the name, and not say that a disk is full."""
    with appending(path, array.dtype, array.shape[1:]) as append:
        append(array)


def join_arrays(
    path: Path, files: Iterable[Path], dtype: DTypeLike, row_shape: Sequence[int] = ()
) -> None:
    """Write the rows of the `.npy` `files` into one, with only one of them mapped at a time."""
    with appending(path, dtype, row_shape) as append:
        for file in files:
            append(map_array(file))


def save_arrays(path: Path, arrays: Iterable[Array]) -> None:
    """Write `arrays` into one file, each as a `.npy` file would hold it."""
    with path.open("wb") as file:
        for array in arrays:
            header = np.lib.format.header_data_from_array_1_0(array)
            np.lib.format.write_array_header_1_0(file, header)
            file.write(array.tobytes() + bytes(-array.nbytes % _ALIGNMENT))


def batches(count: int, size: int) -> list[slice]:
    """Cut `range(count)` into slices of up to `size`."""
    size = max(1, size)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def numbers_in(rows: slice) -> Array:
    """Return the numbers that a slice from `batches` covers."""
    return np.arange(rows.start, rows.stop)

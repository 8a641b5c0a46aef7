"""Letting a reader on one host ask the others not to delete a folder's files.

NFS keeps a deleted file only for the processes of the host that deleted it. On any other host, a
process that has it mapped is killed. So such a reader locks its host's byte of a shared file.
"""

import fcntl
import os
import socket
import struct
import weakref
import zlib
from contextlib import suppress
from pathlib import Path

from retro.storage.paths import LEASES

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length (0 is to the end), process


def allow_leases(folder: Path) -> None:
    if not (folder / LEASES).exists():
        (folder / LEASES).touch()


class Lease:
    """Lasts as long as this object. Where the disk has no locks, it does nothing."""

    def __init__(self, folder: Path) -> None:
        with suppress(OSError):
            descriptor = os.open(folder / LEASES, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            request = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, _own_byte(), 1, 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)


def is_leased_elsewhere(folder: Path) -> bool:
    """Return whether a process on another host holds a `Lease` on `folder`."""
    with suppress(OSError), (folder / LEASES).open("rb") as file:
        for start, length in ((0, _own_byte()), (_own_byte() + 1, 0)):
            request = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
            kind, *_ = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, request))
            if kind != fcntl.F_UNLCK:
                return True
    return False


def _own_byte() -> int:
    return 1 + zlib.crc32(socket.gethostname().encode()) // 4  # which NFS version 3 can address

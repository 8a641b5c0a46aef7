"""Locks that keep two writers out of a folder, and leases that keep its files for a reader."""

import errno
import fcntl
import logging
import os
import socket
import struct
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from retro.errors import require
from retro.storage.digests import fingerprint
from retro.storage.paths import COMMITTING, LEASES, LOCK, is_vacant

log = logging.getLogger(__name__)

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre without `-o flock`
_COMMIT_SECONDS, _POLL_SECONDS = 30, 0.02

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length (0 is to the end), process


@contextmanager
def locked(folder: Path, shown_as: Path | None = None, waits: bool = False) -> Iterator[None]:
    """Keep other processes, on any host, from writing `folder`. The lock ends with its process.

    The lock is on a regular file that is open for writing, as NFS shares no other kind between
    hosts. That file stays while the folder holds anything, so that all processes lock the same one.
    If the lock is taken, this raises an error that calls the folder `shown_as`, unless it `waits`.
    """
    path = folder / LOCK
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        with suppress(OSError):  # whoever may write the folder may lock it
            os.fchmod(descriptor, folder.stat().st_mode & 0o666)
        _acquire(descriptor, shown_as or folder, waits)
        try:
            yield
        finally:
            if is_vacant(folder):
                path.unlink(missing_ok=True)
    finally:
        os.close(descriptor)


def lock_domain(folder: Path) -> str:
    """Return a name for this host's mount of `folder`.

    Some shared disks enforce a lock only among the processes of one such domain.
    """
    return fingerprint(socket.gethostname(), folder.stat().st_dev)[:6]


@contextmanager
def committing(folder: Path) -> Iterator[None]:
    """Keep other hosts out during a brief commit, even where `locked` does not reach them.

    The caller must hold `locked`. The claim is a file that only one process can create.
    """
    claim, domain = folder / COMMITTING, lock_domain(folder)
    deadline = time.monotonic() + _COMMIT_SECONDS
    while True:
        with suppress(FileExistsError), claim.open("x") as file:
            file.write(domain)
            break
        with suppress(FileNotFoundError):
            # A claim from this domain, or one that lasts too long, was left by a killed process.
            if claim.read_text() == domain or time.monotonic() > deadline:
                claim.unlink()
                continue
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        claim.unlink(missing_ok=True)


def clear_dead_claim(folder: Path) -> None:
    """Delete what `committing` has left if it was killed here. The caller must hold `locked`."""
    with suppress(FileNotFoundError):
        if (folder / COMMITTING).read_text() == lock_domain(folder):
            (folder / COMMITTING).unlink()


def _acquire(descriptor: int, shown_as: Path, waits: bool) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        require(waits, f"another process is writing {shown_as}; wait for it, or write elsewhere")
        log.info("Waiting, as another process is writing %s", shown_as)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        log.warning("%s is on a disk without locks; let one command write it at a time", shown_as)


def allow_leases(folder: Path) -> None:
    """Create the file that a `Lease` locks, which a reader may have no right to create."""
    if not (folder / LEASES).exists():
        (folder / LEASES).touch()


class Lease:
    """Asks other hosts not to delete a folder's files, for as long as this object lives.

    NFS keeps a deleted file only for the processes of the host that deleted it. On any other host,
    a process that has it mapped is killed. So a reader locks its host's byte of a shared file.
    Where the disk has no locks, this does nothing.
    """

    def __init__(self, folder: Path) -> None:
        with suppress(OSError):
            descriptor = os.open(folder / LEASES, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            request = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, _host_byte(), 1, 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)


def is_leased_elsewhere(folder: Path) -> bool:
    """Return whether a process on another host holds a `Lease` on `folder`."""
    with suppress(OSError), (folder / LEASES).open("rb") as file:
        for start, length in ((0, _host_byte()), (_host_byte() + 1, 0)):
            request = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
            kind, *_ = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, request))
            if kind != fcntl.F_UNLCK:
                return True
    return False


def _host_byte() -> int:
    """Return the offset in the file of leases that stands for this host."""
    return 1 + zlib.crc32(socket.gethostname().encode()) // 4  # which NFS version 3 can address

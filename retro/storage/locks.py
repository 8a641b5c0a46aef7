"""Keeping two writers out of one folder."""

import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from retro.errors import require
from retro.storage.digests import fingerprint
from retro.storage.paths import COMMITTING, LOCK, is_vacant

log = logging.getLogger(__name__)

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre without `-o flock`
_COMMIT_SECONDS, _POLL_SECONDS = 30, 0.02


@contextmanager
def locked(folder: Path, shown_as: Path | None = None, waits: bool = False) -> Iterator[None]:
    """Keep other processes, on any host, from writing `folder`. The lock ends with its process.

    It is on a regular file that is open for writing, as NFS shares no other lock between hosts.
    That file stays while the folder holds anything, so that all processes lock the same one.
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
    """Return a name for this host's mount of `folder`, within which locks hold if any do."""
    return fingerprint(socket.gethostname(), folder.stat().st_dev)[:6]


@contextmanager
def committing(folder: Path) -> Iterator[None]:
    """Keep out, for a moment, the other hosts that `locked` may not reach. It is held meanwhile."""
    claim, own = folder / COMMITTING, lock_domain(folder)
    deadline = time.monotonic() + _COMMIT_SECONDS
    while True:
        with suppress(FileExistsError), claim.open("x") as file:
            file.write(own)
            break
        with suppress(FileNotFoundError):
            if claim.read_text() == own or time.monotonic() > deadline:  # its process was killed
                claim.unlink()
                continue
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        claim.unlink(missing_ok=True)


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

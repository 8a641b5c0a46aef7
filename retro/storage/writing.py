"""Writing files whole or not at all, and deleting those that may still be open.

NFS and FUSE do not delete an open file. They rename it, and so its folder cannot go either.
"""

import errno
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from retro.storage.locks import locked
from retro.storage.paths import (
    DELETED_WHILE_OPEN,
    INNER_STAGING,
    LOCK,
    TRASH,
    is_vacant,
    partial_name,
)

_IN_USE = (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY)


def delete(*paths: Path) -> None:
    """Delete files or folders, if they exist. Their names are free at once.

    A folder that is still in use is emptied and renamed, and left for `empty_trash`.
    """
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            _delete_folder(path)
        elif not path.name.startswith(DELETED_WHILE_OPEN):  # which go when they are closed
            path.unlink(missing_ok=True)


def _delete_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        shutil.rmtree(folder)  # to learn why anything is left
    except FileNotFoundError:  # it is gone, or a file in it was closed just now
        shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        if error.errno not in _IN_USE:
            raise
    if not folder.name.startswith(TRASH):
        with suppress(FileNotFoundError):  # as nothing was in use
            folder.rename(folder.with_name(TRASH + secrets.token_hex(4)))


def empty_trash(*folders: Path) -> None:
    """Delete what `delete` had to leave directly in `folders`, if it is no longer in use."""
    for folder in folders:
        for path in list(folder.glob(f"{TRASH}*")):
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder, whose files may still be mapped when the block ends."""
    with tempfile.TemporaryDirectory(prefix="retro-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_all(path: Path) -> None:
    """Sync a file or a whole folder. Hidden files are skipped, as they may vanish meanwhile."""
    if path.is_dir():
        for inner in path.glob("[!.]*"):
            _sync_all(inner)
    sync(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds."""
    partial = partial_name(path)
    delete(partial)
    try:
        yield partial
        _sync_all(partial)
        partial.replace(path)
    except BaseException:
        delete(partial)
        raise


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    """Write a JSON file atomically."""
    write_text(path, json.dumps(value, indent=1) + "\n")


@contextmanager
def made_folder(folder: Path) -> Iterator[None]:
    """Create `folder` and its parents. If the block fails, remove those that are new and empty."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            if new and is_vacant(folder):
                empty_trash(folder)
            for path in new:
                path.rmdir()
        raise


@contextmanager
def staged_folder(folder: Path, replaces: Sequence[str] = ()) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder` if the block succeeds.

    If `folder` exists, the new files are moved in once all are written, and old ones that match
    the patterns `replaces` go. What a killed process left is cleared. A failure leaves nothing
    behind, not even the parent folders made for it.
    """
    target = folder.resolve()
    # A folder that exists may be a mount point or in use, so it is filled and not replaced.
    work_dir = target / INNER_STAGING if target.is_dir() else partial_name(target)
    staging = work_dir / "new"  # so that the lock does not move with it
    with made_folder(work_dir):
        with locked(work_dir, shown_as=folder):
            try:
                delete(*(path for path in work_dir.iterdir() if path.name != LOCK))
                staging.mkdir()
                yield staging
                _sync_all(staging)
                _move_in(staging, target, replaces)
            finally:
                delete(staging)
        if is_vacant(work_dir):  # or another process has begun
            delete(work_dir)
    empty_trash(work_dir.parent)


def _move_in(staging: Path, target: Path, replaces: Sequence[str]) -> None:
    if not target.exists():
        staging.rename(target)
        return
    outdated = {path for pattern in replaces for path in target.glob(pattern)}
    # Manifests go last, as they are what makes a folder open.
    for path in sorted(staging.glob("[!.]*"), key=lambda path: path.suffix == ".json"):
        outdated.discard(path.replace(target / path.name))
    delete(*outdated)

"""Deleting what may still be open or mapped.

NFS and FUSE do not delete an open file. They rename it, and so its folder cannot go either.
"""

import errno
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from retro.storage.paths import DELETED_WHILE_OPEN, TRASH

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

"""Questions about paths, and the names of our own bookkeeping files."""

import os
import re
from pathlib import Path

from retro.errors import require

StrPath = str | os.PathLike[str]

INNER_STAGING = ".partial"
LOCK = ".lock"
LEASES = ".leases"
COMMITTING = ".committing"
TRASH = ".deleted-"
# NFS and FUSE keep a deleted file under such a name for as long as it is open.
DELETED_WHILE_OPEN = (".nfs", ".fuse_hidden")


def require_path(value: object, argument: str, remedy: str = "give a path") -> None:
    """Refuse an `argument` whose `value` is no path."""
    require(
        isinstance(value, str | os.PathLike), f"`{argument}` is a {type(value).__name__}; {remedy}"
    )


def partial_name(path: Path) -> Path:
    """Return the name under which `path` is written until it is whole."""
    return path.with_name(f".{path.name}.partial")


def is_vacant(folder: Path) -> bool:
    """Return whether `folder` is absent, or holds nothing but bookkeeping."""
    if not folder.is_dir():
        return not folder.exists()
    return all(map(_is_bookkeeping, os.listdir(folder)))


def is_deleted(name: str) -> bool:
    """Return whether `name` is that of something that was deleted while it was still open."""
    return name.startswith((TRASH, *DELETED_WHILE_OPEN))


def _is_bookkeeping(name: str) -> bool:
    return is_deleted(name) or name in (INNER_STAGING, LOCK, LEASES, COMMITTING, "lost+found")


def nearest_folder(path: Path) -> Path:
    """Return `path` or the closest existing folder above it, which is on the same disk."""
    return next(folder for folder in (path, *path.resolve().parents) if folder.is_dir())


def is_hub_name(name: StrPath) -> bool:
    """Return whether something that is not on disk is spelt like the Hub's NAME[@REVISION]."""
    found = re.fullmatch(r"(\w[\w.-]*(/[\w.-]+)?)(@\w[\w.+-]*(/\w[\w.+-]*)*)?", os.fspath(name))
    return found is not None and Path(found[1]).suffix not in (".model", ".json", ".nemo", ".ckpt")


def split_revision(name: str) -> tuple[str, str | None]:
    """Split NAME@REVISION on the Hub into its two parts. A folder has no revision."""
    if Path(name).is_dir():
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def cache_folder() -> Path:
    """Return where to keep what can be made again, such as built kernels. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "retro")

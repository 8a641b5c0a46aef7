"""Versioned manifests, and writes that happen whole or not at all."""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retro.errors import RetroError, one_line, require

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
INNER_STAGING = ".partial"
_UNCOUNTED = {INNER_STAGING, "lost+found"}
PARSE_ERRORS = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError)


class NewerFormatError(RetroError):
    """Unlike a damaged folder, this one is sound, and must not be passed over."""


@dataclass(frozen=True)
class Format:
    """A kind of folder that we store, recognised by a JSON manifest that carries a version."""

    name: str
    manifest: str
    version: int
    made_by: str

    @property
    def header(self) -> dict[str, Any]:
        return {"format": f"retro {self.name}", "version": self.version}

    def write(self, folder: Path, content: Mapping[str, Any]) -> None:
        write_json(folder / self.manifest, {**self.header, **content})

    def is_in(self, folder: Path) -> bool:
        return (folder / self.manifest).is_file()

    def require_room(self, folder: Path) -> None:
        require(
            is_vacant(folder) or self.is_in(folder),
            f"{folder} already holds something else; remove it, or choose another --out",
        )

    def read(self, folder: Path) -> dict[str, Any]:
        wrong_kind = f"{folder} is not a retro {self.name}; {self.made_by} makes one"
        require(folder.exists(), f"{folder} does not exist; {self.made_by} makes a {self.name}")
        require(self.is_in(folder), wrong_kind)
        with self.reading(folder):
            content: dict[str, Any] = json.loads((folder / self.manifest).read_bytes())
            require(content.pop("format", None) == f"retro {self.name}", wrong_kind)
            version = content.pop("version")
            if version > self.version:
                raise NewerFormatError(
                    f"{folder} has {self.name} format {version}, and this release reads up to "
                    f"{self.version}; upgrade retro-lm"
                )
        return content

    @contextmanager
    def reading(self, folder: Path, *also: type[Exception]) -> Iterator[None]:
        """Report a failure to parse the folder's files as damage to the folder."""
        signs_of_damage: tuple[type[Exception], ...] = (*PARSE_ERRORS, *also)
        try:
            yield
        except RetroError:
            raise
        except signs_of_damage as error:
            raise RetroError(
                f"the {self.name} in {folder} is damaged ({one_line(error)}); restore it, or make "
                f"it again with {self.made_by}"
            ) from error


def is_our_output(folder: Path) -> bool:
    """Whether `folder` is a database, model, run or quickstart, by how its manifest begins."""
    for name in ("database.json", "build.json", "config.json", "run.json", "report.json"):
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                if b'"format": "retro ' in file.read(32):
                    return True
    return False


def is_hub_name(source: StrPath) -> bool:
    """Whether something that is not on disk is spelt like a model on Hugging Face."""
    is_spelt_so = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", os.fspath(source))
    return bool(is_spelt_so) and Path(source).suffix not in (".model", ".json", ".nemo")


def cache_folder() -> Path:
    """Return where to keep what can be made again, such as built kernels. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "retro")


def fingerprint(*parts: object) -> str:
    """A short digest of bytes and JSON values."""
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        digest.update(hashlib.sha256(data).digest())
    return digest.hexdigest()[:16]


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def delete(*paths: Path) -> None:
    """Files or folders, if they exist."""
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds."""
    partial = partial_name(path)
    delete(partial)
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            sync(written)
        partial.replace(path)
    finally:
        delete(partial)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def is_vacant(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and set(os.listdir(folder)) <= _UNCOUNTED)


def require_vacant(folder: Path) -> None:
    require(is_vacant(folder), f"{folder} exists already; remove it, or choose another --out")


def nearest_folder(path: Path) -> Path:
    """`path` or the closest existing folder above it: a place on the disk that will hold it."""
    return next(folder for folder in (path, *path.resolve().parents) if folder.is_dir())


@contextmanager
def locked(folder: Path, shown_as: Path | None = None, waits: bool = False) -> Iterator[None]:
    """Keep other processes from writing `folder`. The lock ends with its process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            busy = f"another process is writing {shown_as or folder}"
            require(waits, f"{busy}; wait for it, or write elsewhere")
            log.info("Waiting, as %s", busy)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def made_folder(folder: Path) -> Iterator[None]:
    """If the block fails, the folders made for it go again, unless they hold something."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for path in new:
                path.rmdir()
        raise


@contextmanager
def staged_folder(
    folder: Path, staging: Path | None = None, replaces: Sequence[str] = ()
) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder` if the block succeeds.

    If `folder` exists, the new files are moved in once all are written, and old ones that
    match the patterns `replaces` go. What a killed process left at the staging name is cleared. A
    failure leaves nothing behind, not even the parent folders made for it.
    """
    target = folder.resolve()
    # A folder that exists may be a mount point or in use, so it is filled and not replaced.
    staging = staging or (target / INNER_STAGING if target.is_dir() else partial_name(target))
    with made_folder(target.parent):
        staging.mkdir(exist_ok=True)
        with locked(staging, shown_as=folder):
            try:
                delete(*staging.iterdir())
                yield staging
                for path in staging.rglob("*"):
                    sync(path)
                _move_in(staging, target, replaces)
            except BaseException:
                shutil.rmtree(staging, ignore_errors=True)
                raise


def _move_in(staging: Path, target: Path, replaces: Sequence[str]) -> None:
    if not target.exists():
        staging.rename(target)
        return
    outdated = {path for pattern in replaces for path in target.glob(pattern)}
    # Manifests go last, as they are what makes a folder open.
    for path in sorted(staging.iterdir(), key=lambda path: path.suffix == ".json"):
        outdated.discard(path.replace(target / path.name))
    for path in outdated:
        path.unlink()
    staging.rmdir()

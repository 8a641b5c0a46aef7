"""The kinds of folder that we store, their versioned manifests, and what may be overwritten."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retro.errors import RetroError, is_out_of_memory, one_line, require
from retro.storage.paths import is_vacant
from retro.storage.writing import write_json, write_text

PARSE_ERRORS = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError)

_HEAD_BYTES = 1024


class FormatVersionError(RetroError):
    """A folder of a version that this release cannot read. It must not be skipped as damaged."""


@dataclass(frozen=True)
class Format:
    """A kind of stored folder, which is recognised by a JSON manifest with a version."""

    name: str  # such as "database"
    manifest: str  # the name of its JSON file
    version: int  # the one that is written
    made_by: str  # the function to name in errors
    oldest: int = 1  # the oldest version that is read
    upgrade: str = ""  # what to do about an older one

    @property
    def header(self) -> dict[str, Any]:
        """The keys that every manifest starts with."""
        return {"format": f"retro {self.name}", "version": self.version}

    @property
    def signature(self) -> str:
        """The text with which its manifest begins, after the brace."""
        return f'"format": "retro {self.name}"'

    def write(self, folder: Path, content: Mapping[str, Any]) -> None:
        """Write the manifest into `folder`, atomically."""
        write_json(folder / self.manifest, {**self.header, **content})

    def is_in(self, folder: Path) -> bool:
        """Return whether `folder` has a file with the manifest's name."""
        return (folder / self.manifest).is_file()

    def require_room(self, folder: Path) -> None:
        """Refuse a folder that holds anything but a thing of this kind."""
        _require_folders_above(folder, "`out`")
        require(
            is_vacant(folder) or self.is_in(folder),
            f"{folder} already holds something else; choose another `out`",
        )

    def read(self, folder: Path) -> dict[str, Any]:
        """Check the manifest's kind and version, and return the rest of it."""
        wrong_kind = f"{folder} is not a retro {self.name}; {self.made_by} makes one"
        require(folder.exists(), f"{folder} does not exist; {self.made_by} makes a {self.name}")
        require(self.is_in(folder), wrong_kind)
        with self.reading(folder):
            content: dict[str, Any] = json.loads((folder / self.manifest).read_bytes())
            require(content.pop("format", None) == f"retro {self.name}", wrong_kind)
            self._check_version(folder, content.pop("version"))
        return content

    def _check_version(self, folder: Path, version: int) -> None:
        found = f"{folder} has {self.name} format {version}"
        if version > self.version:
            raise FormatVersionError(
                f"{found}, and this release reads up to {self.version}; upgrade retro-lm"
            )
        if version < self.oldest:
            raise FormatVersionError(f"{found}, from before the first release; {self.upgrade}")

    @contextmanager
    def reading(self, folder: Path, *other_errors: type[Exception]) -> Iterator[None]:
        """Report a failure to parse the folder's files as damage to the folder."""
        signs_of_damage: tuple[type[Exception], ...] = (
            *PARSE_ERRORS,
            RecursionError,
            *other_errors,
        )
        try:
            yield
        except RetroError:
            raise
        except signs_of_damage as error:
            if is_out_of_memory(error):
                raise
            raise RetroError(
                f"the {self.name} in {folder} is damaged ({one_line(error)}); restore it, or make "
                f"it again with {self.made_by}"
            ) from error


def is_our_output(folder: Path) -> bool:
    """Return whether `folder` is a database, model, run or quickstart, by its manifest."""
    names = "database", "build", "config", "run", "checkpoint", "report"
    for path in (folder / f"{name}.json" for name in names):
        if path.is_file():
            with path.open("rb") as file:
                if b'"format": "retro ' in file.read(32):
                    return True
    return False


def _require_folders_above(path: Path, option: str) -> None:
    for above in path.parents:
        is_sound = above.is_dir() or not above.exists()
        require(is_sound, f"{path} is inside the file {above}; give {option} another name")


def require_vacant(folder: Path) -> None:
    """Refuse an output folder that holds anything."""
    require(is_vacant(folder), f"{folder} exists already; choose another `out`")


def require_replaceable(path: Path, signature: str, option: str) -> None:
    """Refuse an output file's `path` unless it is new, empty, a stream, or one of the same kind.

    Files of that kind have `signature` near their start. `option` is how the user chose `path`.
    """
    require(not path.is_dir(), f"{path} is a folder; give {option} another name")
    _require_folders_above(path, option)
    if _is_stream(path):
        return
    resolved = path.resolve()
    for database in (above for above in resolved.parents if (above / "database.json").is_file()):
        # Users may keep files at the top of a database, but not in its folders or hidden.
        is_internal = resolved.parent != database or resolved.name.startswith(".")
        require(
            not (is_internal and is_our_output(database)),
            f"{path} is among a database's files, and would be lost; give {option} another name",
        )
    if not path.exists():
        return
    require(path.is_file(), f"{path} is a device or a socket; give {option} another name")
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    require(
        not head or signature.encode() in head,
        f"{path} holds something else, which would be lost; give {option} another name",
    )


def write_output(path: Path, text: str, signature: str, option: str) -> None:
    """Write a file that the user has named. A link, a pipe or a terminal is written through."""
    require_replaceable(path, signature, option)
    if _is_stream(path) or _is_standard_output(path):
        with path.open("a", encoding="utf-8") as stream:
            stream.write(text)
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    write_text(target, text)


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def _is_standard_output(path: Path) -> bool:
    """Return whether `path` is the file that the shell has sent our output to."""
    return path.exists() and os.path.samestat(path.stat(), os.fstat(1))

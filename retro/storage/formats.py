"""Kinds of folder that we store, each with a manifest that carries a version."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retro.errors import RetroError, is_out_of_memory, one_line, require
from retro.storage.paths import is_vacant
from retro.storage.writing import write_json

PARSE_ERRORS = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError)


class FormatVersionError(RetroError):
    """Unlike a damaged folder, this one is sound, and must not be passed over."""


@dataclass(frozen=True)
class Format:
    name: str
    manifest: str
    version: int  # the one that is written
    made_by: str
    oldest: int = 1  # that is read
    upgrade: str = ""  # what to do about an older one

    @property
    def header(self) -> dict[str, Any]:
        return {"format": f"retro {self.name}", "version": self.version}

    @property
    def signature(self) -> str:
        """The text with which its manifest begins, after the brace."""
        return f'"format": "retro {self.name}"'

    def write(self, folder: Path, content: Mapping[str, Any]) -> None:
        write_json(folder / self.manifest, {**self.header, **content})

    def is_in(self, folder: Path) -> bool:
        return (folder / self.manifest).is_file()

    def require_room(self, folder: Path) -> None:
        """Refuse a folder that holds anything but a thing of this kind."""
        require(
            is_vacant(folder) or self.is_in(folder),
            f"{folder} already holds something else; choose another --out",
        )

    def read(self, folder: Path) -> dict[str, Any]:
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
    def reading(self, folder: Path, *also: type[Exception]) -> Iterator[None]:
        """Report a failure to parse the folder's files as damage to the folder."""
        signs_of_damage: tuple[type[Exception], ...] = (*PARSE_ERRORS, RecursionError, *also)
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

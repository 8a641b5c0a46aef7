"""What may be overwritten: only what we wrote ourselves, for the same purpose."""

import os
from pathlib import Path

from retro.errors import require
from retro.storage.formats import is_our_output
from retro.storage.paths import is_vacant
from retro.storage.writing import write_text

_HEAD_BYTES = 1024


def require_vacant(folder: Path) -> None:
    require(is_vacant(folder), f"{folder} exists already; choose another --out")


def require_replaceable(path: Path, signature: str, option: str) -> None:
    """Refuse an output file's `path` unless it is new, empty, a stream, or one of the same kind.

    Files of that kind have `signature` near their start. `option` is how the user chose `path`.
    """
    require(not path.is_dir(), f"{path} is a folder; give {option} another name")
    for above in path.parents:
        is_sound = above.is_dir() or not above.exists()
        require(is_sound, f"{path} is inside the file {above}; give {option} another name")
    if _is_stream(path):
        return
    real = path.resolve()
    for database in (above for above in real.parents if (above / "database.json").is_file()):
        is_its_own = real.parent != database or real.name.startswith(".")
        require(
            not (is_its_own and is_our_output(database)),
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

"""Expanding paths, folders and patterns into files, each with its name in the corpus."""

import functools
import glob
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from retro.corpus.input_file import STANDARD_INPUT, InputFile, printable
from retro.corpus.read_log import ReadLog
from retro.errors import RetroError, require
from retro.storage import is_our_output

MAX_FOLDER_DEPTH = 200
_METADATA = ("dataset_info.json", "state.json")  # which `datasets` saves beside the rows


def require_exists(path: str) -> None:
    """Refuse a path that does not exist, or a pattern that matches nothing."""
    if _is_pattern(path):
        found = any(_glob(path))
        require(found, f"no file matches {path}; correct the pattern, or give a folder")
    elif path != STANDARD_INPUT:
        require(os.path.exists(path), f"{path} does not exist; give a text file or a folder")


def find_files(
    paths: Sequence[str], encoding: str, pipe_suffix: str, read_log: ReadLog
) -> Iterator[InputFile]:
    """Yield the files of each path in turn, and those of a folder or pattern in name order."""
    folders = {path: folder for path in paths if (folder := _folder_of(path))}
    are_several = len({folder.resolve() for folder in folders.values()}) > 1
    for path in paths:
        if path not in folders:
            yield _named_file(path, encoding, pipe_suffix)
            continue
        folder = folders[path]
        # Several folders may hold the same names, so then the folder is part of the id.
        prefix = Path()
        if are_several:
            prefix = Path(folder.resolve().name)
        matches = _matches(path, folder) if _is_pattern(path) else [folder]
        for match in matches:
            below = match.relative_to(folder)
            ancestors = tuple(os.path.realpath(folder / parent) for parent in below.parents)
            for file_path, name in _walk(
                str(match), (prefix / below).as_posix(), read_log, ancestors
            ):
                yield InputFile(file_path, printable(name), encoding, is_named=False)


class Scope:
    """The places that some paths and patterns stand for, whether or not a file is there now."""

    def __init__(self, paths: Sequence[str]) -> None:
        # What must follow each folder or file, as it was spelt and with its links resolved.
        self._spelt: dict[Path, list[tuple[str, ...]]] = defaultdict(list)
        self._resolved: dict[Path, list[tuple[str, ...]]] = defaultdict(list)
        for path in paths:
            top = (_folder_of(path) if _is_pattern(path) else None) or Path(path)
            patterns = Path(path).relative_to(top).parts
            self._spelt[Path(os.path.abspath(top))].append(patterns)
            self._resolved[Path(os.path.realpath(top))].append(patterns)

    def holds(self, file: str) -> bool:
        """Return whether the absolute path `file` is within the scope."""
        return self.spells(file) or _is_below(Path(file), self._resolved)

    def spells(self, file: str) -> bool:
        """Return whether it is, without resolving any link."""
        return _is_below(Path(file), self._spelt)


def _is_below(file: Path, tops: dict[Path, list[tuple[str, ...]]]) -> bool:
    return any(
        _starts_with_match(file.relative_to(top).parts, patterns)
        for top in (file, *file.parents)
        for patterns in tops.get(top, ())
    )


def _starts_with_match(parts: Sequence[str], patterns: Sequence[str]) -> bool:
    """Return whether the first of a path's `parts` match `patterns`, as `glob` would have it."""
    if not patterns or not parts:
        return not patterns
    if patterns[0] == "**":
        return _starts_with_match(parts[1:], patterns) or _starts_with_match(parts, patterns[1:])
    return fnmatchcase(parts[0], patterns[0]) and _starts_with_match(parts[1:], patterns[1:])


def _named_file(path: str, encoding: str, pipe_suffix: str) -> InputFile:
    name = "stdin" if path == STANDARD_INPUT else printable(Path(path).name)
    file = InputFile(path, name, encoding, is_named=True)
    if file.is_pipe:
        file.name += pipe_suffix
    return file


def _is_pattern(path: str) -> bool:
    return glob.has_magic(path) and not os.path.exists(path)


def _glob(pattern: str) -> Iterator[str]:
    try:
        yield from glob.iglob(pattern, recursive=True)
    except RecursionError:
        raise _too_deep(pattern) from None


def _too_deep(path: str) -> RetroError:
    return RetroError(
        f"{printable(path)} goes past the limit of {MAX_FOLDER_DEPTH} nested folders; move the "
        "files up, or give a folder nearer to them"
    )


def _folder_of(path: str) -> Path | None:
    """Return the folder that ids are relative to, or None if `path` is one file."""
    if _is_pattern(path):
        return Path(*itertools.takewhile(lambda part: not glob.has_magic(part), Path(path).parts))
    if path != STANDARD_INPUT and os.path.isdir(path):
        return Path(path)
    return None


def _matches(pattern: str, top: Path) -> Iterator[Path]:
    """Yield a pattern's matches in name order.

    A match is passed over if it is inside an earlier one, or if `_walk` would not reach it from
    `top`.
    """

    @functools.cache
    def is_reached(folder: Path) -> bool:
        if folder == top:
            return True
        is_loop = folder.resolve() in folder.parent.resolve().joinpath("_").parents
        return is_reached(folder.parent) and not is_loop and not is_our_output(folder)

    last = None
    for match in sorted(map(Path, _glob(pattern))):
        if len(match.parts) - len(top.parts) > MAX_FOLDER_DEPTH + 1:
            raise _too_deep(pattern)
        is_new = last is None or not match.is_relative_to(last)
        folder = match if match.is_dir() else match.parent
        if is_new and is_reached(folder):
            last = match
            yield match


def _walk(
    path: str, name: str, read_log: ReadLog, ancestors: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    """Yield the path and name of each file at or below `path`, in name order.

    `ancestors` are the real paths of the folders above it, by which link loops are seen.
    """
    if os.path.isfile(path):
        if not _is_dataset_metadata(Path(path)):
            yield path, name
        elif name.endswith(".arrow"):
            read_log.left_out("no part of the dataset saved beside it", printable(name))
    elif not os.path.isdir(path):
        read_log.left_out("a broken link, a pipe or a device", printable(name))
    elif ancestors and is_our_output(Path(path)):
        read_log.left_out("retro's own output", printable(name))
    elif ancestors and _is_stale_split(Path(path)):
        read_log.left_out("no part of the dataset saved beside it", printable(name))
    elif (real_path := os.path.realpath(path)) not in ancestors:  # else it is a link loop
        if len(ancestors) > MAX_FOLDER_DEPTH:
            raise _too_deep(min(ancestors, key=len))
        for entry in _entries(path):
            below = entry if name == "." else f"{name}/{entry}"
            if entry.startswith("."):
                read_log.left_out("hidden", printable(below))
            else:
                yield from _walk(
                    os.path.join(path, entry), below, read_log, (*ancestors, real_path)
                )


def _entries(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        raise RetroError(
            f"cannot read {folder} ({error.strerror}); make it readable, or leave it out"
        ) from None


def _is_dataset_metadata(path: Path) -> bool:
    """Return whether a file is a saved dataset's metadata, or holds a stale copy of its rows."""
    if path.name == "dataset_dict.json":
        return any(path.parent.glob("*/dataset_info.json"))
    if path.name not in _METADATA and path.suffix != ".arrow":
        return False
    if not path.with_name("dataset_info.json").is_file():
        return False
    files = _listed(path.with_name("state.json"), "_data_files")
    if path.name in _METADATA:
        return files is not None or any(path.parent.glob("*.arrow"))
    if files is None:  # the folder is the cache of `datasets`
        return path.name.startswith("cache-")
    return {"filename": path.name} not in files


def _is_stale_split(folder: Path) -> bool:
    """Return whether a split was left behind when its dataset was saved again without it."""
    splits = _listed(folder.parent / "dataset_dict.json", "splits")
    return splits is not None and folder.name not in splits and (folder / "state.json").is_file()


def _listed(path: Path, key: str) -> list[Any] | None:
    """Return a list in a JSON file, or None if there is no such list."""
    try:
        return list(json.loads(path.read_bytes())[key])
    except (OSError, ValueError, LookupError, TypeError):
        return None

"""The folders that Hugging Face's `datasets` writes, whose rows are in Arrow files."""

import json
from pathlib import Path
from typing import Any

_METADATA = ("dataset_info.json", "state.json")


def is_bookkeeping(path: Path) -> bool:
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
    if files is None:  # as in the library's cache
        return path.name.startswith("cache-")
    return {"filename": path.name} not in files


def is_stale_split(folder: Path) -> bool:
    """Return whether a split was left behind when its dataset was saved again without it."""
    splits = _listed(folder.parent / "dataset_dict.json", "splits")
    return splits is not None and folder.name not in splits and (folder / "state.json").is_file()


def _listed(path: Path, key: str) -> list[Any] | None:
    """Return a list in a JSON file, or None if there is no such list."""
    try:
        return list(json.loads(path.read_bytes())[key])
    except (OSError, ValueError, LookupError, TypeError):
        return None

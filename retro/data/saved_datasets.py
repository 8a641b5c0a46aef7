"""The folders that Hugging Face's `datasets` writes, whose rows are in Arrow files."""

import json
from pathlib import Path

_METADATA = ("dataset_info.json", "state.json")


def is_bookkeeping(path: Path) -> bool:
    """Return whether a file is a saved dataset's metadata, or holds a stale copy of its rows."""
    if path.name == "dataset_dict.json":
        return any(path.parent.glob("*/dataset_info.json"))
    if path.name not in _METADATA and path.suffix != ".arrow":
        return False
    if not path.with_name("dataset_info.json").is_file():
        return False
    if path.name in _METADATA:
        return any(path.parent.glob("*.arrow"))
    try:
        state = json.loads(path.with_name("state.json").read_bytes())
        return path.name not in (file["filename"] for file in state["_data_files"])
    except (OSError, ValueError, LookupError, TypeError):  # the library's cache lists no files
        return path.name.startswith("cache-")

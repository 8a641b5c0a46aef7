"""Samples of a folder of text."""

import hashlib
from pathlib import Path

from retro.corpus.corpus import Corpus


def sample(folder: Path, megabytes: float) -> list[str]:
    """The ids of documents that have this much text. A smaller sample is part of a larger one."""
    sizes = {name: len(text.encode()) for name, text in Corpus((folder,))}
    chosen, left = [], megabytes * 1e6
    for name in sorted(sizes, key=lambda name: hashlib.sha256(name.encode()).digest()):
        if left <= 0:
            return chosen
        chosen.append(name)
        left -= sizes[name]
    raise SystemExit(f"{folder} has less than {megabytes} MB of text")


def megabytes_in(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def link(folder: Path, names: list[str], out: Path) -> Path:
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).symlink_to((folder / name).resolve())
    return out

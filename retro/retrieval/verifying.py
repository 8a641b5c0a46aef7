"""Checking a database's files against their checksums."""

from functools import partial
from pathlib import Path

from retro.errors import require
from retro.progress import progress
from retro.retrieval.manifest import DATABASE_FORMAT, SPLITS, Manifest
from retro.retrieval.snapshot import Snapshot, between_edits
from retro.storage import file_digest
from retro.store.build_group import count_cores, in_threads


def verify(folder: Path) -> dict[str, int]:
    """Count the files and bytes checked, or raise an error that names the damaged ones."""
    return between_edits(folder, partial(_verify, folder))


def _verify(folder: Path) -> dict[str, int]:
    manifest = Manifest.read(folder)
    require_sound(folder, manifest)
    snapshot = Snapshot.open(folder)
    for split in SPLITS:
        snapshot.table(split)
    sizes = [(folder / name).stat().st_size for name in manifest.files]
    return {"files": len(sizes), "bytes": sum(sizes)}


def require_sound(folder: Path, manifest: Manifest) -> None:
    require_sound_manifest(folder, manifest)
    _refuse(folder, _faults(folder, manifest))


def require_sound_manifest(folder: Path, manifest: Manifest) -> None:
    if manifest.checksum != manifest.content_checksum:
        _refuse(folder, [f"{DATABASE_FORMAT.manifest} has changed"])


def _refuse(folder: Path, faults: list[str]) -> None:
    others = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
    require(
        not faults,
        f"{folder} is damaged: {', '.join(faults[:3])}{others}; restore it, or make it again "
        "with `retro.prepare`",
    )


def _faults(folder: Path, manifest: Manifest) -> list[str]:
    def fault(name: str) -> str | None:
        if not (folder / name).is_file():
            return f"{name} is missing"
        is_sound = file_digest(folder / name).hex() == manifest.files[name]
        return None if is_sound else f"{name} has changed"

    found = in_threads(fault, manifest.files, count_cores())
    return [*filter(None, progress("Verifying", found, total=len(manifest.files), unit=" files"))]

"""`database.json`: which files make up a database now. Replacing it is what commits a change."""

import dataclasses
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from retro.config.database import NearDuplicates
from retro.errors import RetroError, require
from retro.progress import progress
from retro.retrieval.index.builtin import BUILTIN
from retro.storage import (
    Format,
    allow_leases,
    committing,
    delete,
    empty_trash,
    file_digest,
    fingerprint,
    is_deleted,
    is_leased_elsewhere,
    sync,
)
from retro.store.build_group import count_cores, in_threads
from retro.store.token_store import TokenStore
from retro.tokenizer import TOKENIZER_FORMAT

DATABASE_FORMAT = Format(
    "database",
    "database.json",
    3,
    made_by="`retro.prepare`",
    oldest=2,
    upgrade="make it again with `retro.prepare` or retro convert",
)
SPLITS = ("train", "validation")
# Documents to retrieve from, in an imported database that keeps them apart from its splits.
RETRIEVAL = "retrieval"
EMBEDDER, EXCLUDED = "embedder", "excluded.npy"
ADDED = "added-to-"  # starts the name of an index that is not of a whole set
EDITED_FOLDERS = ("segments", "indexes", "neighbors", "passages", "suffixes")
# These are stored only if they are not at their defaults, so that earlier checksums still hold.
_OPTIONAL_KEYS = (
    *("custom_indexes", "num_neighbors", "passage_words"),
    *("passages", "suffixes", "migrated_from"),
)


@dataclass(frozen=True)
class DocumentSet:
    """The folders that hold one split, and the documents that were removed from it.

    `indexes` and `neighbors` map each folder to its number of segments. The first folder covers the
    first segments, the second folder the next ones, and so on.
    """

    segments: list[str] = field(default_factory=list)
    indexes: dict[str, int] = field(default_factory=dict)
    neighbors: dict[str, int] = field(default_factory=dict)
    removed: list[int] = field(default_factory=list)

    @property
    def folders(self) -> list[str]:
        return [*self.segments, *self.indexes, *self.neighbors]

    @property
    def built_shards(self) -> int:
        """The number of index shards from when the set was built or compacted. They come first."""
        return sum(not name.startswith(f"indexes/{ADDED}") for name in self.indexes)

    @property
    def added_segments(self) -> int:
        """The number of segments added since the set was built or compacted. They come last."""
        return sum(x for name, x in self.indexes.items() if name.startswith(f"indexes/{ADDED}"))


def covered_segments(
    store: TokenStore, counts: Mapping[str, int]
) -> Iterator[tuple[str, TokenStore]]:
    """Yield the name of each of a set's indexes or tables, with the segments that it covers."""
    start = 0
    for name, count in counts.items():
        yield name, store.with_segments(store.segments[start : start + count])
        start += count


def searched_sets(names: Container[str]) -> tuple[str, ...]:
    """Return which of the sets `names` are searched. Stored neighbours come from the first."""
    return (RETRIEVAL,) if RETRIEVAL in names else SPLITS


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A database's settings, and the files of one revision with their checksums."""

    chunk_size: int
    retriever: str = "lexical"  # the `stored_name` of the one that found the stored neighbours
    custom_indexes: list[str] | None = None  # the `stored_indexes` of one that is not built in
    num_neighbors: int = 10  # stored for each chunk
    passage_words: int = 250  # what a manifest without it means, whatever `prepare`'s default
    faiss_index: str | None = None
    near_duplicates: NearDuplicates = "ignore"
    revision: int = 0  # the number of edits
    inputs: str | None = None  # a fingerprint of what `prepare` was given, until the first edit
    neighbor_maps: list[str] = field(default_factory=list)
    sets: dict[str, DocumentSet] = field(default_factory=dict)
    # The folder of passages of each searched segment. Version 2 has none.
    passages: dict[str, str] | None = None
    # The segments of each folder of the suffix index, in order. Version 2 has none.
    suffixes: dict[str, list[str]] | None = None
    migrated_from: str | None = None  # the checksum that this revision had in version 2
    files: dict[str, str] = field(default_factory=dict)  # with their SHA-256
    checksum: str | None = None  # of all the above

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        content = DATABASE_FORMAT.read(folder)
        with DATABASE_FORMAT.reading(folder):
            sets = {name: DocumentSet(**x) for name, x in content.pop("sets").items()}
            manifest = cls(**content, sets=sets)
            if manifest.custom_indexes is None and manifest.retriever not in BUILTIN:
                raise ValueError(f"unknown retriever {manifest.retriever}")
            return manifest

    def _to_dict(self) -> dict[str, Any]:
        content = dataclasses.asdict(self)
        for key in _OPTIONAL_KEYS:
            if content[key] == getattr(Manifest, key):
                del content[key]
        return content

    @property
    def stored_indexes(self) -> frozenset[str]:
        """The kinds of index that each shard holds."""
        if self.custom_indexes is None:
            return BUILTIN[self.retriever].stored_indexes
        return frozenset(self.custom_indexes)

    @property
    def content_checksum(self) -> str:
        """What `checksum` is if the manifest has not been changed."""
        return fingerprint(dataclasses.replace(self, checksum=None)._to_dict())

    @property
    def folders(self) -> set[str]:
        """The folders that edits write and delete."""
        of_sets = {name for found in self.sets.values() for name in found.folders}
        return of_sets | set((self.passages or {}).values()) | set(self.suffixes or {})

    @property
    def has_additions(self) -> bool:
        """Whether documents were added since the database was built or compacted."""
        return any(found.added_segments for found in self.sets.values())

    def commit(self, folder: Path) -> None:
        """Make this the database in `folder`, in place of the revision that it was derived from.

        Files never change, so those that `files` has already are not read again.
        """

        def digest(name: str) -> str:
            return self.files.get(name) or file_digest(folder / name).hex()

        names = sorted(set(self._file_names(folder)))
        files = dict(zip(names, in_threads(digest, names, count_cores()), strict=True))
        new = [folder / name for name in names if name not in self.files]
        for made in {path for file in new for path in file.parents if path.is_relative_to(folder)}:
            sync(made)  # so that a power cut cannot keep the manifest and lose what it names
        complete = dataclasses.replace(self, files=files)
        content = complete._to_dict() | {"checksum": complete.content_checksum}
        allow_leases(folder)
        with committing(folder):
            if self.checksum:  # which is still that of the revision before
                self.require_current(folder)
            DATABASE_FORMAT.write(folder, content)
        sync(folder)

    def require_current(self, folder: Path) -> None:
        """Refuse to go on after another process's edit, which a disk without locks lets in."""
        require(
            Manifest.read(folder).checksum == self.checksum,
            f"another process changed {folder} meanwhile, so this edit was not made; repeat it",
        )

    def require_checksum(self, folder: Path) -> None:
        """Refuse a manifest that has changed since it was committed."""
        if self.checksum != self.content_checksum:
            raise _damaged(folder, [f"{DATABASE_FORMAT.manifest} has changed"])

    def require_sound(self, folder: Path) -> None:
        """Check the manifest and every file against its checksum, and name the damaged ones."""

        def fault(name: str) -> str | None:
            if not (folder / name).is_file():
                return f"{name} is missing"
            if file_digest(folder / name).hex() != self.files[name]:
                return f"{name} has changed"
            return None

        self.require_checksum(folder)
        results = in_threads(fault, self.files, count_cores())
        shown = progress("Verifying", results, total=len(self.files), unit=" files")
        if faults := [result for result in shown if result]:
            raise _damaged(folder, faults)

    def _file_names(self, folder: Path) -> Iterator[str]:
        """Yield the path within `folder` of each file of this revision."""
        roots = self.folders
        roots |= {TOKENIZER_FORMAT.manifest, TOKENIZER_FORMAT.read(folder)["file"]}
        roots |= {EMBEDDER, EXCLUDED}
        # One that has gone missing stays listed, for `verify` to find.
        yield from (name for name in self.files if _root_of(name) in roots)
        for root in roots - set(map(_root_of, self.files)):
            for path in (folder / root, *(folder / root).rglob("[!.]*")):
                if path.is_file():
                    yield path.relative_to(folder).as_posix()

    def unused(self, folder: Path) -> set[Path]:
        """Return what earlier revisions have left, and what unfinished edits have written."""
        used = {folder / name for name in self.folders}
        found = (path for name in EDITED_FOLDERS for path in folder.glob(f"{name}/*"))
        return {path for path in found if not is_deleted(path.name)} - used

    def sweep(self, folder: Path) -> None:
        """Delete what no revision will use. Another edit may yet commit the next revision's."""
        if is_leased_elsewhere(folder):
            return
        delete(*(x for x in self.unused(folder) if _revision_of(x.name) <= self.revision))
        empty_trash(folder, *(folder / name for name in EDITED_FOLDERS))


def _damaged(folder: Path, faults: list[str]) -> RetroError:
    others = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
    return RetroError(
        f"{folder} is damaged: {', '.join(faults[:3])}{others}; restore it, or make it again "
        "with `retro.prepare`"
    )


def _root_of(name: str) -> str:
    """Return the folder or file that was written in one step, and is or holds the file `name`."""
    parts = name.split("/")
    if parts[0] in EDITED_FOLDERS:
        return "/".join(parts[:2])
    return parts[0]


def _revision_of(name: str) -> int:
    """Return the revision that a folder was written for, which ends the names that edits give."""
    found = re.search(r"-(\d+)(\.partial)?$", name)
    return int(found[1]) if found else 0

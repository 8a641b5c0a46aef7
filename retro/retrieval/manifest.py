"""`database.json`: which files make up a database now. Replacing it is what commits a change."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from retro.config.database import NearDuplicates, Retriever
from retro.data.team import count_cores, in_threads
from retro.storage import Format, delete, file_digest, fingerprint, partial_name, sync
from retro.tokenizer import TOKENIZER_FORMAT

DATABASE_FORMAT = Format("database", "database.json", 2, made_by="retro prepare")
SPLITS = ("train", "validation")
# Documents to retrieve from, in an imported database that keeps them apart from its splits.
RETRIEVAL = "retrieval"
EMBEDDER, EXCLUDED = "embedder", "excluded.npy"
ADDED = "added-to-"  # starts the name of an index that is not of a whole set
EDITED_FOLDERS = ("segments", "indexes", "neighbors")


@dataclass(frozen=True)
class DocumentSet:
    """An index or table is a folder, with the number of segments that it covers in its turn."""

    segments: list[str] = field(default_factory=list)
    indexes: dict[str, int] = field(default_factory=dict)
    neighbors: dict[str, int] = field(default_factory=dict)
    removed: list[int] = field(default_factory=list)

    @property
    def folders(self) -> list[str]:
        return [*self.segments, *self.indexes, *self.neighbors]

    @property
    def last_part_is_added(self) -> bool:
        return next(reversed(self.indexes), "").startswith(f"indexes/{ADDED}")

    @property
    def added_segments(self) -> int:
        """The last so many came after the set was built or compacted."""
        return sum(x for name, x in self.indexes.items() if name.startswith(f"indexes/{ADDED}"))


def searched_sets(names: Any) -> tuple[str, ...]:
    """Of the sets `names`. Stored neighbours come from the first."""
    return (RETRIEVAL,) if RETRIEVAL in names else SPLITS


@dataclass(frozen=True, kw_only=True)
class Manifest:
    chunk_size: int
    retriever: Retriever = "lexical"
    faiss_index: str | None = None
    near_duplicates: NearDuplicates = "ignore"
    revision: int = 0  # the number of edits
    inputs: str | None = None  # a fingerprint of what `prepare` was given, until the first edit
    neighbor_maps: list[str] = field(default_factory=list)
    sets: dict[str, DocumentSet] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # with their SHA-256. Format 1 has none
    checksum: str | None = None  # of all the above

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        content = DATABASE_FORMAT.read(folder)
        with DATABASE_FORMAT.reading(folder):
            if "sets" not in content:
                sets = _sets_of_format_1(content)
            else:
                sets = {name: DocumentSet(**x) for name, x in content.pop("sets").items()}
            return cls(**content, sets=sets)

    @property
    def content_checksum(self) -> str:
        return fingerprint(dataclasses.asdict(dataclasses.replace(self, checksum=None)))

    @property
    def has_additions(self) -> bool:
        """Since it was built or compacted."""
        return any(found.last_part_is_added for found in self.sets.values())

    def commit(self, folder: Path) -> None:
        """Files never change, so those that `files` has already are not read again."""

        def digest(name: str) -> str:
            return self.files.get(name) or file_digest(folder / name).hex()

        names = sorted(set(self._file_names(folder)))
        files = dict(zip(names, in_threads(digest, names, count_cores()), strict=True))
        new = [folder / name for name in names if name not in self.files]
        for made in {path for file in new for path in file.parents if path.is_relative_to(folder)}:
            sync(made)  # so that a power cut cannot keep the manifest and lose what it names
        complete = dataclasses.replace(self, files=files)
        content = dataclasses.asdict(complete) | {"checksum": complete.content_checksum}
        DATABASE_FORMAT.write(folder, content)
        sync(folder)

    def _file_names(self, folder: Path) -> Iterator[str]:
        roots = {name for found in self.sets.values() for name in found.folders}
        roots |= {TOKENIZER_FORMAT.manifest, TOKENIZER_FORMAT.read(folder)["file"]}
        roots |= {EMBEDDER, EXCLUDED}
        # One that has gone missing stays listed, for `verify` to find.
        yield from (name for name in self.files if _root_of(name) in roots)
        for root in roots - set(map(_root_of, self.files)):
            for path in (folder / root, *(folder / root).rglob("[!.]*")):
                if path.is_file():
                    yield path.relative_to(folder).as_posix()

    def sweep(self, folder: Path) -> None:
        """Delete what earlier revisions and killed edits have left."""
        used = {folder / name for found in self.sets.values() for name in found.folders}
        found = {path for name in EDITED_FOLDERS for path in folder.glob(f"{name}/*")}
        delete(*(found - used), partial_name(folder / DATABASE_FORMAT.manifest))


def _root_of(name: str) -> str:
    """The folder or file that was written in one go, and is or holds the file `name`."""
    parts = name.split("/")
    return "/".join(parts[: 2 if parts[0] in EDITED_FOLDERS else 1])


def _sets_of_format_1(content: dict[str, Any]) -> dict[str, DocumentSet]:
    """They are taken out of `content`. Each segment had its own index, and each split one table."""
    sets, searched = {}, searched_sets(content)
    for name in dict.fromkeys((*SPLITS, *searched)):
        segments = [f"segments/{folder}" for folder in content.pop(name)]
        indexes = dict.fromkeys(segments, 1) if name in searched else {}
        neighbors = {f"neighbors/{name}": len(segments)} if name in SPLITS else {}
        sets[name] = DocumentSet(segments, indexes, neighbors)
    return sets

"""Opening and reading a blend's corpora, and storing them with their neighbours."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from retro.config.blend import BlendEntry, names_of, shares_of
from retro.corpus.corpus import Corpus
from retro.corpus.inputs import open_material
from retro.datasets.blend.splitting import Splits, split_corpora, without_leaks
from retro.errors import RetroError, require
from retro.retrieval.database import Database
from retro.retrieval.manifest import DATABASE_FORMAT, SPLITS
from retro.retrieval.tables import NeighborTables
from retro.storage import is_our_output, replacing
from retro.store.arrays import map_array, save_array
from retro.store.spool import Spool, spooled

log = logging.getLogger(__name__)

# Each corpus's `text`, as a fingerprint or None for the database, and its `share`.
BlendIdentity = list[dict[str, Any]]


def is_database(entry: BlendEntry) -> bool:
    """Return whether `entry` stands for the database's own splits."""
    return len(entry.paths) == 1 and _holds_database(_paths_of(entry)[0])


def _holds_database(path: str) -> bool:
    return DATABASE_FORMAT.is_in(Path(path)) and is_our_output(Path(path))


def _paths_of(entry: BlendEntry) -> list[str]:
    return [os.path.expanduser(path) for path in entry.paths]  # no shell has seen them


@dataclass(frozen=True)
class Blend:
    """A blend whose paths have been checked. Its text is yet to be read."""

    entries: Sequence[BlendEntry]
    corpora: Mapping[int, Corpus]  # by their entries' numbers. The database is not among them

    @classmethod
    def open(
        cls,
        entries: Sequence[BlendEntry],
        database: Database | None,
        data_kind: str | None = None,
        **reading: Any,
    ) -> "Blend":
        """Open the corpora as `open_material` does, and refuse any that cannot be blended."""
        require(data_kind in (None, "text"), "data.blend takes only text; leave `data_kind` out")
        _require_distinct(entries)
        for entry in entries:
            _check_databases(entry, database)
        texts = {number: x for number, x in enumerate(entries) if not is_database(x)}
        if not texts:
            open_material(None, data_kind, **reading)  # refuses options, as nothing is read
        elif database:
            database.tables.index_for_other_text()  # refuses one that cannot be searched
        options = {**reading, "shares_options": len(texts) > 1}
        return cls(entries, {n: _open_text(x, data_kind, options) for n, x in texts.items()})

    @contextmanager
    def read(self, folder: Path) -> Iterator["BlendText"]:
        """Read the corpora into nameless files on the disk that holds `folder`."""
        with ExitStack() as stack:
            corpora = self.corpora.items()
            yield BlendText(
                self.entries, {n: stack.enter_context(spooled(x, folder)) for n, x in corpora}
            )


def _require_distinct(entries: Iterable[BlendEntry]) -> None:
    seen: set[frozenset[str]] = set()
    for entry in entries:
        paths = frozenset(map(os.path.realpath, _paths_of(entry)))
        require(
            paths not in seen,
            f"data.blend names {entry} twice; name it once, with the sum of the weights",
        )
        seen.add(paths)


def _check_databases(entry: BlendEntry, database: Database | None) -> None:
    for path in filter(_holds_database, _paths_of(entry)):
        require(
            database is None or os.path.samefile(path, database.tables.snapshot.folder),
            f"data.blend names {path}, which is another database than `db`; name the text that it "
            "was prepared from",
        )
        require(
            is_database(entry),
            f"data.blend lists the database {path} with other paths; give it a weight of its own",
        )


def _open_text(entry: BlendEntry, data_kind: str | None, options: Mapping[str, Any]) -> Corpus:
    try:
        material = open_material(_paths_of(entry), data_kind, **options)
    except RetroError as error:
        raise RetroError(f"in data.blend, {error}") from error
    if not isinstance(material, Corpus):
        raise RetroError(
            f"data.blend takes only text, and {entry} holds pairs or questions; train on those in "
            "a run of their own, with `data`"
        )
    return material


@dataclass(frozen=True)
class BlendText:
    """A blend whose corpora have been read."""

    entries: Sequence[BlendEntry]
    spools: Mapping[int, Spool]  # as `Blend.corpora`

    def identity(self) -> BlendIdentity:
        """Return what a resumed run must keep. The paths may change."""
        texts = {number: spool.fingerprint for number, spool in self.spools.items()}
        return [{"text": texts.get(n), "share": x} for n, x in enumerate(shares_of(self.entries))]

    def split(self, tables: NeighborTables, earlier: Splits | None = None) -> Splits:
        """Choose the documents to hold out, and refuse a corpus that has no others.

        `earlier` are the splits for another state of the database. No document then changes sides.
        """
        has_database = any(map(is_database, self.entries))
        if earlier is None:
            splits = split_corpora(self.spools, tables.snapshot, has_database)
        else:
            splits = without_leaks(earlier, self.spools, tables.snapshot, has_database)
        for number, documents in splits.items():
            require(
                len(documents["train"]),
                f"data.blend cannot train on {self.entries[number]}, as the database or another "
                "corpus holds out all of its documents; leave it out",
            )
        return splits

    def write_splits(self, splits: Splits, path: Path) -> None:
        """Store `splits` as each document's index in `SPLITS`, or -1 for one in neither."""
        codes = {n: np.full(len(spool), -1, np.int8) for n, spool in self.spools.items()}
        for number, documents in splits.items():
            for code, split in enumerate(SPLITS):
                codes[number][documents[split]] = code
        with replacing(path) as partial:
            save_array(partial, np.concatenate([np.zeros(0, np.int8), *codes.values()]))

    def read_splits(self, path: Path) -> Splits:
        """Return what `write_splits` stored for the same text."""
        require(path.is_file(), f"{path} is missing; restore it, or choose another `out`")
        rest, splits = map_array(path), {}
        for number, spool in self.spools.items():
            codes, rest = rest[: len(spool)], rest[len(spool) :]
            splits[number] = {x: np.flatnonzero(codes == code) for code, x in enumerate(SPLITS)}
        return splits

    def join(
        self, splits: Splits, tables: NeighborTables, folder: Path, num_neighbors: int
    ) -> None:
        """Tokenize each corpus's splits into `folder`, and find their neighbours."""
        folder.mkdir(parents=True)
        names = names_of(self.entries)
        for number, spool in self.spools.items():
            counts = (f"{len(splits[number][split]):,}" for split in SPLITS)
            log.info("Tokenizing %s: %s documents to train on, %s held out", names[number], *counts)
            for split, documents in splits[number].items():
                own_folder = joined_folder(folder, number, split)
                tables.for_documents(spool[documents], own_folder, num_neighbors)


def joined_folder(folder: Path, number: int, split: str) -> Path:
    """Return where in `folder` `BlendText.join` puts a split of the corpus `number`."""
    return folder / f"{number}-{split}"


def blend_change(
    stored: BlendIdentity | None, wanted: BlendIdentity | None, entries: Sequence[BlendEntry] | None
) -> str | None:
    """Describe how the blend `entries`, whose identity is `wanted`, differs from a `stored` one."""
    if stored == wanted:
        return None
    if not (stored and wanted and entries):
        return f"it began with {'a' if stored else 'no'} data.blend"
    old, new = ([corpus["text"] for corpus in blend] for blend in (stored, wanted))
    if len(old) != len(new):
        return f"the number of corpora in data.blend was {len(old)} and is now {len(new)}"
    if old != new and set(old) == set(new):
        return "data.blend lists its corpora in another order than the run began with"
    for entry, before, now in zip(entries, old, new, strict=True):
        if before != now:
            return f"{entry} in data.blend holds other text than the run began with"
    shares = [", ".join(f"{100 * x['share']:g}%" for x in blend) for blend in (stored, wanted)]
    return f"the weights in data.blend gave the shares {shares[0]} and now give {shares[1]}"

"""Reading files again as they were read before, to learn what has changed and what is gone."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any, Self

from retro.corpus.corpus import REMEMBERED, Corpus
from retro.corpus.documents import DocumentReader, LocatedDocument, Source
from retro.corpus.finding import Scope
from retro.corpus.input_file import InputFile, printable
from retro.corpus.read_log import ReadLog
from retro.errors import RetroError, require

_NEEDS_FILES = "only files and folders can be synced; give their paths, or use `Database.add`"
_Options = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class SyncedCorpus(Corpus):
    """A corpus whose files keep the names and options that they have among the `known` sources.

    A new file takes them from the nearest folder with known files. `given` options override those.
    A file that cannot be read is passed over.
    """

    known: Collection[Source]
    given: Mapping[str, Any]
    read_whole: set[str] = field(default_factory=set)  # real paths, filled as it is iterated over

    @classmethod
    def of(cls, corpus: Corpus, given: Collection[str], known: Collection[Source]) -> Self:
        """Return `corpus`, of whose options the user has chosen those named in `given`."""
        require(corpus.paths, _NEEDS_FILES)
        return cls(
            corpus.paths,
            metadata_fields=corpus.metadata_fields,  # so that a misspelt one is refused
            skip_bad_records=corpus.skip_bad_records,
            known=known,
            given={name: getattr(corpus, name) for name in REMEMBERED if name in given},
        )

    @cached_property
    def scope(self) -> Scope:
        return Scope(self._paths)

    def covers(self, source: Source) -> bool:
        """Return whether a file is or was at one of the paths."""
        return self.scope.holds(source.location) or self.scope.holds(source.path)

    def accounted_for(self, moves: Mapping[Source, Source]) -> set[Source]:
        """Return the known sources whose documents are gone, unless they were just read.

        `moves` has the new source of each file whose text was found unchanged.
        """
        roots = _moved_roots(self.known, moves)

        def is_accounted_for(source: Source) -> bool:
            if source.root in roots:
                location = roots[source.root] + source.name
                source = source._replace(location=location, path=os.path.realpath(location))
            return source.path in self.read_whole or (self.covers(source) and source.is_gone)

        return set(filter(is_accounted_for, self.known))

    def _read(
        self, file: InputFile, _: DocumentReader, read_log: ReadLog
    ) -> Iterator[LocatedDocument]:
        require(not file.is_pipe, _NEEDS_FILES)
        earlier = self._earlier(file)
        file.name, options = self._as_known(file, earlier)
        corpus = Corpus((), **{**options, **self.given}, skip_bad_records=self.skip_bad_records)
        file.encoding, unread_before = corpus.encoding, read_log.num_unread
        try:
            for location, document in corpus.reader(read_log).documents(file):
                assert document.source is not None
                had_records = bool(earlier and earlier.has_records)
                if had_records and not document.source.has_records and document.text.strip():
                    raise RetroError(f"{file}, which no longer has the field with the text")
                name = printable(corpus.id_prefix) + document.id
                source = document.source._replace(is_named=(earlier or file).is_named)
                yield location, replace(document, id=name, source=source)
        except RetroError as error:
            read_log.left_out("unreadable, keeping what was stored of it", error)
        if read_log.num_unread == unread_before:
            self.read_whole.add(str(file.real_path))

    def _earlier(self, file: InputFile) -> Source | None:
        """Return the known source that is this file, or that had its name and has gone."""
        by_place, by_name = self._indexes
        if source := by_place.get(os.path.abspath(file.path)):
            return source
        # The same file by another route, unless this is a new link beside its known target.
        source = by_place.get(str(file.real_path))
        if source and not self.scope.spells(source.location):
            return source
        source = by_name.get(file.name)
        is_moved = source and source.is_gone and not self.covers(source)
        return source if is_moved and not self._folder_of(file) else None

    def _as_known(self, file: InputFile, earlier: Source | None) -> tuple[str, _Options]:
        """Return a file's name and options."""
        if earlier:
            return earlier.name, json.loads(earlier.options)
        if not (found := self._folder_of(file)):
            return file.name, {}
        below, folder = found
        return printable((folder.name / below).as_posix()), folder.options_for(below.suffix)

    def _folder_of(self, file: InputFile) -> tuple[PurePath, "_Folder"] | None:
        """Return the nearest folder with known files, after the path of `file` below it."""
        for path in map(PurePath, (os.path.abspath(file.path), str(file.real_path))):
            for parent in path.parents:
                if parent in self._folders:
                    return path.relative_to(parent), self._folders[parent]
        return None

    @cached_property
    def _indexes(self) -> tuple[dict[str, Source], dict[str, Source]]:
        by_place = {x.path: x for x in self.known} | {x.location: x for x in self.known}
        return by_place, {source.name: source for source in self.known}

    @cached_property
    def _folders(self) -> dict[PurePath, "_Folder"]:
        folders: dict[PurePath, _Folder] = defaultdict(_Folder)
        # A file that was named by itself says nothing of the folders around it.
        for source in sorted(x for x in self.known if self.covers(x) or not x.is_named):
            parents = PurePath(source.location).parents, PurePath(source.name).parents
            for parent, name in zip(*parents, strict=False):
                folders[parent].add(name, source)
        return dict(folders)


class _Folder:
    """How the known files below a folder were named and read."""

    def __init__(self) -> None:
        self._names: Counter[PurePath] = Counter()
        self._options: dict[str, set[str]] = defaultdict(set)  # as JSON, by the files' suffix

    def add(self, name: PurePath, source: Source) -> None:
        self._names[name] += 1
        self._options[PurePath(source.name).suffix.lower()].add(source.options)

    @property
    def name(self) -> PurePath:
        """What their names start with."""
        return self._names.most_common(1)[0][0]

    def options_for(self, suffix: str) -> _Options:
        """Return the options that all its files with `suffix` agree on, or else all its files."""
        texts = self._options.get(suffix.lower()) or set().union(*self._options.values())
        first, *others = map(json.loads, texts)
        return {key: x for key, x in first.items() if all(y.get(key) == x for y in others)}


def _moved_roots(known: Iterable[Source], moves: Mapping[Source, Source]) -> dict[str, str]:
    """Return the new place of each folder that is gone, and half of whose files are found there."""
    sizes = Counter(source.root for source in known)
    votes = Counter((old.root, new.root) for old, new in moves.items() if old.name == new.name)
    return {
        old: new
        for (old, new), count in votes.items()
        if old and new and 2 * count >= sizes[old] and not os.path.lexists(old)
    }

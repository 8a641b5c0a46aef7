"""Reading files again as they were read before, to learn what has changed and what is gone."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from retro.corpus.corpus import REMEMBERED, Corpus
from retro.corpus.documents import DocumentReader, LocatedDocument, Source
from retro.corpus.finding import lies_within
from retro.corpus.input_file import InputFile
from retro.corpus.read_log import ReadLog
from retro.errors import RetroError, require


@dataclass(frozen=True)
class SyncedCorpus(Corpus):
    """A corpus that goes on past a file which cannot be read, and notes those that were read."""

    read_whole: set[str] = field(default_factory=set)  # real paths, filled as it is iterated over

    @classmethod
    def of(cls, corpus: Corpus, known: Collection[Source]) -> "SyncedCorpus":
        """Return `corpus` with the names and the options that its files have among `known`."""
        paths = [os.fspath(path) for path in corpus.paths]
        files = {path: list(Corpus((path,)).files(ReadLog())) for path in paths}
        require(
            paths and not any(file.is_pipe for found in files.values() for file in found),
            "only files and folders can be synced; give their paths, or use `Database.add`",
        )
        names = {source.path: source.name for source in known}
        prefixes = {path: _name_prefix(found, names) for path, found in files.items()}
        earlier = {x.options for x in known if any(lies_within(x.path, path) for path in paths)}
        given = {
            x: getattr(corpus, x) for x in REMEMBERED if getattr(corpus, x) != getattr(Corpus, x)
        }
        return cls(
            corpus.paths,
            **_remembered([json.loads(options) for options in earlier], given),
            skip_bad_records=corpus.skip_bad_records,
            shares_options=not given,
            name_prefixes={path: x for path, x in prefixes.items() if x is not None},
        )

    def accounts_for(self, source: Source) -> bool:
        """Return whether a document from `source` is gone, if it was not among those just read."""
        if source.path in self.read_whole:
            return True
        is_ours = any(lies_within(source.path, os.fspath(path)) for path in self.paths)
        return is_ours and not os.path.isfile(source.path)

    def _read(
        self, file: InputFile, reader: DocumentReader, read_log: ReadLog
    ) -> Iterator[LocatedDocument]:
        unread_before = read_log.num_unread
        try:
            yield from reader.documents(file)
        except RetroError as error:
            read_log.left_out("unreadable, keeping what was stored of it", error)
        if read_log.num_unread == unread_before:
            self.read_whole.add(str(file.real_path))


def _name_prefix(files: Sequence[InputFile], names: dict[str, str]) -> str | None:
    """Return the folders that started the names of `files`, as when a parent folder was read."""
    for file in files:
        name = names.get(str(file.real_path), "")
        if f"/{name}".endswith(f"/{file.name}"):
            return name.removesuffix(file.name)
    return None


def _remembered(earlier: Sequence[dict[str, Any]], given: dict[str, Any]) -> dict[str, Any]:
    """Return the options `given`, and for the others what the `earlier` readings agree on."""
    options = dict(given)
    for name in set(REMEMBERED) - set(given):
        # The others are harmless to a file that was read without them.
        values = [x.get(name, "") for x in earlier if name in x or name == "id_prefix"]
        require(
            all(value == values[0] for value in values),
            f"these files were read with different values of `{name}`; sync each kind by itself",
        )
        if values:
            options[name] = values[0]
    return options

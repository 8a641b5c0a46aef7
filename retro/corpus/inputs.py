"""What `Database.add` takes, as documents."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from retro.corpus.corpus import Corpus, Document
from retro.corpus.records import clean_text
from retro.errors import require
from retro.storage import StrPath

Additions = StrPath | Mapping[str, str] | Iterable[StrPath] | Iterable[tuple[str, str]]


def documents_of(given: Additions, reading: dict[str, Any]) -> Iterable[Document]:
    """`reading` has the options of `Corpus`, which are for paths."""
    if isinstance(given, Corpus):
        return given
    if isinstance(given, str | os.PathLike):
        return Corpus((given,), **reading)
    if isinstance(given, list | tuple) and given and all(map(_is_path, given)):
        return Corpus(tuple(given), **reading)
    require(not reading, f"{next(iter(reading), '')} is for files; leave it out")
    return _checked(given.items() if isinstance(given, Mapping) else given)


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _checked(pairs: Iterable[Any]) -> Iterator[Document]:
    seen = set()
    for pair in pairs:
        require(
            isinstance(pair, Document | tuple | list)
            and [isinstance(x, str) for x in pair] == [True, True],
            "give a list of paths, or documents as pairs of strings: an id and a text",
        )
        name, text = pair
        require(name not in seen, f"two documents have the id {name!r}; make the ids unique")
        require(name and text.strip(), f"the document {name!r} has no id or no text; give it both")
        seen.add(name)
        clean_text(name, f"the id {name!r}")
        yield Document(name, str(clean_text(text, f"the document {name!r}")))

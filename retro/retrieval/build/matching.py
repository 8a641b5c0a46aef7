"""Matching the documents that are added with those that a database has, by their files."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath

import numpy as np

from retro.corpus.documents import Source
from retro.errors import require
from retro.retrieval.passages.search import StoredDocuments
from retro.store.arrays import ABSENT, Array
from retro.store.spool import Spool

_ROW_ID = re.compile(r"(.*):\d+", flags=re.DOTALL)


def refuse_name_clashes(
    spool: Spool, stored: StoredDocuments, known: Array, is_unchanged: Array
) -> None:
    """Refuse a document whose id was made from its file's name, if that id is another file's.

    `known` has, for each document of `spool`, the one of `stored` with its id, or `ABSENT`.
    """
    has_known_name = (known != ABSENT) & ~spool.has_own_ids
    if is_unchanged[has_known_name].all():
        return
    old_paths, named = _paths(stored.sources()), spool[has_known_name]
    documents = zip(
        named.ids(),
        _paths(named.sources()),
        known[has_known_name],
        is_unchanged[has_known_name],
        strict=True,
    )
    # A folder or file counts as moved if more of its documents are unchanged than changed.
    votes: Counter[object] = Counter()
    suspects: dict[tuple[str, str | None], tuple[str, object]] = {}
    for name, path, number, is_same in documents:
        old, is_row = old_paths[number], _ROW_ID.fullmatch(name)
        if path is None or old == path or (old is None and not is_row):  # 0.1.0 kept no paths
            continue
        move: object = path if is_row or old is None else _differing_folders(old, path)
        if is_same:
            votes[move] += 1
        else:
            votes[move] -= 1
            suspects.setdefault((path, old), (name, move))
    for (path, old), (name, move) in suspects.items():
        if old is not None and os.path.exists(old):
            is_same_file = os.path.samefile(old, path)
        else:
            is_same_file = votes[move] > 0
        require(
            is_same_file,
            f"{path} would replace {name!r}, which came from {old or 'another file'}, so "
            "nothing was added; give `id_prefix` to keep both, or `replace=True`",
        )


def lost_rows(spool: Spool, stored: StoredDocuments, known: Array) -> Array:
    """Return the stored rows `FILE:N` that came from the files of `spool`, which lack them now."""
    named = spool[(known != ABSENT) & ~spool.has_own_ids]
    rows = zip(map(_ROW_ID.fullmatch, named.ids()), _paths(named.sources()), strict=True)
    files = {(row[1], path) for row, path in rows if row and path}
    if not files:
        return np.zeros(0, np.int64)
    store = stored.store
    old = zip(map(_ROW_ID.fullmatch, store.ids()), _paths(stored.sources()), strict=True)
    of_those_files = [
        number for number, (row, path) in enumerate(old) if row and (row[1], path) in files
    ]
    return np.setdiff1d(np.array(of_those_files, np.int64), np.union1d(known, store.removed))


def _paths(sources: Iterable[Source | None]) -> list[str | None]:
    return [source.path if source else None for source in sources]


def _differing_folders(old: str, new: str) -> tuple[tuple[str, ...], ...]:
    """Return both paths without the end that they share."""
    first, second = PurePath(old).parts, PurePath(new).parts
    while first and first[-1:] == second[-1:]:
        first, second = first[:-1], second[:-1]
    return first, second

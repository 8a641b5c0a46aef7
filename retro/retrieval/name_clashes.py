"""Telling an update of a file from another file that happens to have its name."""

import os
import re
from collections import Counter
from pathlib import PurePath

import numpy as np

from retro.data.arrays import ABSENT, Array
from retro.data.spool import Spool
from retro.data.store import TokenStore
from retro.errors import RetroError

_ROW_ID = re.compile(r"(.*):\d+", flags=re.DOTALL)


def refuse_name_clashes(spool: Spool, store: TokenStore, known: Array, is_unchanged: Array) -> None:
    """Refuse a document whose id we made from its file's name, if that id is another file's.

    `known` has, for each document of `spool`, the one of `store` with its id, or `ABSENT`.
    """
    is_named_so = (known != ABSENT) & ~spool.has_own_ids
    if is_unchanged[is_named_so].all():
        return
    old_paths, named = store.paths(), spool[is_named_so]
    documents = zip(named.ids(), named.paths(), known[is_named_so], strict=True)
    # What was moved, or is mounted elsewhere, shows itself by what has not changed in it.
    lead_of_unchanged: Counter[object] = Counter()
    suspects: dict[tuple[str, str | None], tuple[str, object]] = {}
    for (name, path, number), is_same in zip(documents, is_unchanged[is_named_so], strict=True):
        old, is_row = old_paths[number], _ROW_ID.fullmatch(name)
        if path is None or old == path or (old is None and not is_row):  # 0.1.0 kept no paths
            continue
        moved: object = path if is_row or old is None else _differing_folders(old, path)
        lead_of_unchanged[moved] += 1 if is_same else -1
        if not is_same:
            suspects.setdefault((path, old), (name, moved))
    for (path, old), (name, moved) in suspects.items():
        is_there = old is not None and os.path.exists(old)
        if not (os.path.samefile(old or "", path) if is_there else lead_of_unchanged[moved] > 0):
            raise RetroError(
                f"{path} would replace {name!r}, which came from {old or 'another file'}, so "
                "nothing was added; give --id-prefix to keep both, or --replace"
            )


def lost_rows(spool: Spool, store: TokenStore, known: Array) -> Array:
    """Return the numbered rows that came from the very files of `spool`, and are there no more."""
    named = spool[(known != ABSENT) & ~spool.has_own_ids]
    rows = zip(map(_ROW_ID.fullmatch, named.ids()), named.paths(), strict=True)
    files = {(row[1], path) for row, path in rows if row and path}
    if not files:
        return np.zeros(0, np.int64)
    stored = enumerate(zip(map(_ROW_ID.fullmatch, store.ids()), store.paths(), strict=True))
    of_those_files = [number for number, (row, path) in stored if row and (row[1], path) in files]
    return np.setdiff1d(np.array(of_those_files, np.int64), np.union1d(known, store.removed))


def _differing_folders(old: str, new: str) -> tuple[tuple[str, ...], ...]:
    """Return both paths without the end that they share."""
    first, second = PurePath(old).parts, PurePath(new).parts
    while first and first[-1:] == second[-1:]:
        first, second = first[:-1], second[:-1]
    return first, second

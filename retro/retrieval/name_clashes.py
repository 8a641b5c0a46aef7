"""Telling an update of a file from another file that happens to have its name."""

import os
import re
from collections.abc import Sequence

import numpy as np

from retro.data.arrays import ABSENT, Array
from retro.data.spool import Spool
from retro.data.store import TokenStore
from retro.errors import RetroError


def refuse_name_clashes(spool: Spool, store: TokenStore, known: Array, is_unchanged: Array) -> None:
    """Refuse a document whose id we made from its file's name, if that id is another file's.

    `known` has, for each document of `spool`, the one of `store` with its id, or `ABSENT`.
    """
    is_known = known != ABSENT
    suspects = np.flatnonzero(is_known & ~is_unchanged & ~spool.has_own_ids)
    if not len(suspects):
        return
    # A folder that was moved, or is mounted elsewhere, shows itself by what has not changed.
    is_mostly_unchanged = 2 * is_unchanged.sum() >= is_known.sum()
    old_paths: Sequence[str | None] = [x for segment in store.segments for x in segment.paths()]
    replacing = spool[suspects]
    for name, path, number in zip(replacing.ids(), replacing.paths(), known[suspects], strict=True):
        old = old_paths[number]
        if path is None or old == path:
            continue
        if old is None:  # no path was recorded, so only a line's number is suspicious
            is_update = is_unchanged.any() or not re.search(r":\d+$", name)
        elif os.path.exists(old):
            is_update = os.path.samefile(old, path)
        else:
            is_update = is_mostly_unchanged
        if not is_update:
            raise RetroError(
                f"{path} would replace {name!r}, which came from {old or 'another file'}, so "
                "nothing was added; give --id-prefix to keep both, or --replace"
            )

"""Matching the documents that are added with those that a database has, by their files."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import PurePath

import numpy as np

from retro.corpus.corpus import Corpus
from retro.corpus.documents import Document, Source
from retro.corpus.syncing import SyncedCorpus
from retro.errors import require
from retro.retrieval.passages.search import StoredDocuments
from retro.store.arrays import ABSENT, Array
from retro.store.spool import Spool

log = logging.getLogger(__name__)

_ROW_ID = re.compile(r"(.*):\d+", flags=re.DOTALL)


class Matches:
    """The stored document with the id of each document of `spool`, which was read from `corpus`.

    Unless it may `replace` them, it refuses documents that would displace another file's.
    """

    def __init__(
        self, spool: Spool, stored: StoredDocuments, corpus: Iterable[Document], replace: bool
    ) -> None:
        self._spool, self._store, self._corpus = spool, stored.store, corpus
        self.known = known = stored.store.find_ids(list(spool.ids()))  # or `ABSENT`
        self._rows = np.flatnonzero(known != ABSENT)
        self.is_unchanged = np.zeros(len(spool), bool)
        digests = stored.store.digests[known[self._rows]]
        self.is_unchanged[self._rows] = digests == spool.digests[self._rows]
        is_synced = isinstance(corpus, SyncedCorpus)
        self._sources = stored.sources if len(self._rows) or is_synced else []
        # Whether the stored one's own file is still there, and has not been read along with it.
        self.is_held_elsewhere = np.zeros(len(spool), bool)
        if not replace:
            is_elsewhere = cache(self._is_elsewhere)
            self.is_held_elsewhere[self._rows] = [
                is_elsewhere(x, y) for _, _, x, y in self._pairs()
            ]
            self._refuse_clashes(is_synced)

    def lost(self) -> Array:
        """Return the stored documents that their files no longer have."""
        if isinstance(self._corpus, SyncedCorpus):
            return self._lost_to_sync(self._corpus)
        may_lack_rows = isinstance(self._corpus, Corpus) and self._corpus.skip_bad_records
        return self.known[:0] if may_lack_rows else self._lost_rows()

    def _pairs(self) -> Iterator[tuple[int, str, Source | None, Source | None]]:
        """Yield the row and the id of each known document, with its old and its new source."""
        known = self._spool[self._rows]
        for row, name, new in zip(self._rows.tolist(), known.ids(), known.sources(), strict=True):
            yield row, name, self._sources[self.known[row]], new

    def _is_elsewhere(self, old: Source | None, new: Source | None) -> bool:
        if old is None or new is None or old.is_same_file(new) or old.is_gone:
            return False
        return not (isinstance(self._corpus, SyncedCorpus) and self._corpus.covers(old))

    def _refuse_clashes(self, is_synced: bool) -> None:
        """Refuse a changed document whose id is another file's. `add` lets a record's own id by."""
        # A folder or file counts as moved if more of its documents are unchanged than changed.
        votes: Counter[object] = Counter()
        suspects: dict[tuple[str, str | None], tuple[str, object]] = {}
        has_own_ids = self._spool.has_own_ids
        for row, name, old, new in self._pairs():
            is_row = _ROW_ID.fullmatch(name)
            if has_own_ids[row] and not (is_synced and self.is_held_elsewhere[row]):
                continue
            if new is None or (old.is_same_file(new) if old else not is_row):  # 0.1.0 kept none
                continue
            move = new.path if is_row or old is None else _differing_folders(old.path, new.path)
            if self.is_unchanged[row]:
                votes[move] += 1
            else:
                votes[move] -= 1
                suspects.setdefault((new.path, old.path if old else None), (name, move))
        for (path, earlier), (name, moved) in suspects.items():
            if earlier is not None and os.path.exists(earlier):
                is_same_file = os.path.samefile(earlier, path)
            else:
                is_same_file = votes[moved] > 0
            require(
                is_same_file,
                f"{path} would replace {name!r}, which came from {earlier or 'another file'}, so "
                "nothing was added; give `id_prefix` to keep both, or `replace=True`",
            )

    def _lost_rows(self) -> Array:
        """Return the stored rows `FILE:N` that came from the files read, which lack them now."""
        has_own_ids, store = self._spool.has_own_ids, self._store
        rows = ((_ROW_ID.fullmatch(x), new) for n, x, _, new in self._pairs() if not has_own_ids[n])
        files = {(row[1], source.path) for row, source in rows if row and source}
        if not files:
            return np.zeros(0, np.int64)
        stored = enumerate(zip(map(_ROW_ID.fullmatch, store.ids()), self._sources, strict=True))
        theirs = [n for n, (row, old) in stored if row and old and (row[1], old.path) in files]
        return np.setdiff1d(np.array(theirs, np.int64), np.union1d(self.known, store.removed))

    def _lost_to_sync(self, corpus: SyncedCorpus) -> Array:
        moves = {
            old: new for n, _, old, new in self._pairs() if old and new and self.is_unchanged[n]
        }
        accounted_for = corpus.accounted_for(moves)
        unseen = np.setdiff1d(self._store.present, self.known).tolist()
        kept = Counter(self._sources[n] for n in unseen if self._sources[n] not in accounted_for)
        if count := sum(n for source, n in kept.items() if source is None or source.is_gone):
            message = "Kept %d documents that came from other paths, and have no known file now"
            log.info(message, count)
        return np.array([n for n in unseen if self._sources[n] in accounted_for], np.int64)


def _differing_folders(old: str, new: str) -> tuple[tuple[str, ...], ...]:
    """Return both paths without the end that they share."""
    first, second = PurePath(old).parts, PurePath(new).parts
    while first and first[-1:] == second[-1:]:
        first, second = first[:-1], second[:-1]
    return first, second

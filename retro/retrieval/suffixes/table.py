"""Look-ups for training and scoring, which follow the rules of stored neighbours."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from retro.retrieval.dedup.duplicates import Exclusions
from retro.retrieval.index.kernels import ExcludedRanges
from retro.retrieval.suffixes.index import SuffixIndex
from retro.store.arrays import Array


@dataclass(frozen=True)
class SuffixTable:
    """The suffix index as a text's documents see it: without themselves and their near-duplicates.

    Nothing is opened until it is needed, as most of a database's readers never look a suffix up.
    """

    open_index: Callable[[], SuffixIndex]
    find_exclusions: Callable[[], Exclusions]

    @cached_property
    def _opened(self) -> tuple[SuffixIndex, Exclusions]:
        index = self.open_index()
        return index, self.find_exclusions().counted_by(index.starts)

    def open(self) -> SuffixIndex:
        """Return the index, which a database of version 2 gains at the first call."""
        return self._opened[0]

    def matches(self, suffixes: Array, documents: Array) -> Array:
        """Return `SuffixIndex.look_up`'s matches for `suffixes` that stand in `documents` [...]."""
        return self.open().look_up(suffixes, self._excluded(documents)).matches

    def count_longest(self, suffixes: Array, targets: Array, documents: Array, most: int) -> Array:
        """Return `SuffixIndex.count_longest` for `suffixes` that stand in `documents` [...]."""
        return self.open().count_longest(suffixes, targets, most, self._excluded(documents))

    def may_read(self, document: int, indexed: Array) -> Array:
        """Return whether one of the text's documents may read each of the documents `indexed`."""
        index, excluded = self.open(), self._excluded(np.array([document]))
        edges = excluded.per_query[slice(*excluded.spans[0])]
        return edges.searchsorted(index.starts[indexed], side="right") % 2 == 0

    def _excluded(self, documents: Array) -> ExcludedRanges:
        return self._opened[1].for_documents(documents.ravel())

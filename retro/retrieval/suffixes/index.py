"""`SuffixIndex`, which looks suffixes up in a database's shards, or in a few passages."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from retro.config.model import CONTINUATIONS
from retro.retrieval.index.kernels import ExcludedRanges
from retro.retrieval.index.retriever import REMEMBERED_FILTERS, filtered_edges
from retro.retrieval.passages.passage import Passage
from retro.retrieval.suffixes import kernels
from retro.retrieval.suffixes.shard import SuffixShard, text_type
from retro.retrieval.suffixes.sorting import MAX_SUFFIX
from retro.store.arrays import ABSENT, Array
from retro.store.token_store import TokenStore
from retro.tokenizer import Tokenizer

MATCH_SHAPE = CONTINUATIONS, 7
# A look-up steps over what is excluded. Where that is nearly all, the rest is sorted apart.
_MOST_NARROWED_POSITIONS = 1 << 20
_NARROWED_SHARE = 1 / 256
_NO_EDGES = np.zeros(0, np.int64)


class Found(NamedTuple):
    """The result of `SuffixIndex.look_up`."""

    matches: Array  # [..., CONTINUATIONS, 7]
    positions: Array  # [..., CONTINUATIONS]: where each token's longest match ends


class SuffixIndex:
    """Shards that are searched as one, without the positions that `edges` exclude.

    Positions count through all the shards' texts. `starts` has that of the separator before each
    document, and then the total. Any thread may look up.
    """

    def __init__(
        self,
        shards: Sequence[SuffixShard],
        starts: Array,
        vocab_size: int,
        document_id: Callable[[int], str],
        edges: Array = _NO_EDGES,
    ) -> None:
        self.starts, self._document_id = starts, document_id
        self._vocab_size, self._edges = vocab_size, edges
        self._firsts = [0, *itertools.accumulate(len(shard.text) for shard in shards)]
        self._shards = list(map(self._narrowed, shards, self._firsts))  # which keeps them mapped
        self._verdicts = [np.zeros(len(shard.blocks), np.uint32) for shard in self._shards]
        self._table = np.zeros((max(1, len(shards)), 6), np.int64)  # as `kernels.py` describes
        for number, shard in enumerate(self._shards):
            arrays = shard.text, shard.order, shard.blocks, self._verdicts[number]
            addresses = (array.ctypes.data for array in arrays)
            self._table[number] = *addresses, len(shard.order), self._firsts[number]
        kind = text_type(vocab_size)
        self._separator = np.array([np.iinfo(kind).max], kind)

    @classmethod
    def of_texts(
        cls, texts: Sequence[Sequence[int]] | Array, vocab_size: int, ids: Sequence[str] = ()
    ) -> Self:
        """Index a few `texts` in memory, as documents with `ids`."""
        offsets = np.cumsum([0, *map(len, texts)])
        tokens = np.concatenate([[], *texts]).astype(np.int64)
        tokens[tokens >= vocab_size] = ABSENT  # which becomes a separator
        shards = [SuffixShard.in_memory(tokens, offsets[:-1], vocab_size)] if len(texts) else []
        return cls(shards, offsets + np.arange(len(offsets)), vocab_size, ids.__getitem__)

    def _narrowed(self, shard: SuffixShard, first: int) -> SuffixShard:
        """Return `shard` without the excluded positions if they are nearly all, or else whole."""
        if not len(self._edges):
            return shard
        size = len(shard.text)
        starts, stops = np.r_[0, self._edges - first, size].clip(0, size).reshape(-1, 2).T
        if (stops - starts).sum() > min(_MOST_NARROWED_POSITIONS, _NARROWED_SHARE * size):
            return shard
        return shard.narrowed(starts, stops, self._vocab_size)

    def look_up(self, suffixes: Array, excluded: ExcludedRanges | None = None) -> Found:
        """Find what followed the 64 longest occurrences of `suffixes` [..., MAX_SUFFIX].

        Each of the `matches` has a different token, with the fields of the suffix head's
        `Continuations`. The longest comes first, and among equals the commonest. Where there are
        too few, the rest are zeros.

        `excluded` has further ranges of positions to skip for each suffix.
        """
        shape = suffixes.shape[:-1]
        found = Found(
            np.zeros((*shape, *MATCH_SHAPE), np.int32), np.zeros((*shape, CONTINUATIONS), np.int64)
        )
        rows = found.matches.reshape(-1, *MATCH_SHAPE), found.positions.reshape(-1, CONTINUATIONS)
        kernels.look_up(*self._arguments(suffixes, excluded), *rows)
        return found

    def count_longest(
        self, suffixes: Array, targets: Array, most: int, excluded: ExcludedRanges | None = None
    ) -> Array:
        """Count up to `most` occurrences of the longest match of each of `suffixes`.

        Returns [..., 3]: its length, how often it stands, and how often `targets` [...] followed.
        """
        counts = np.zeros((*targets.shape, 3), np.int64)
        wanted = targets.astype(np.int64).ravel()
        kernels.count_longest(
            *self._arguments(suffixes, excluded), most, wanted, counts.reshape(-1, 3)
        )
        return counts

    def _arguments(self, suffixes: Array, excluded: ExcludedRanges | None) -> tuple[Any, ...]:
        rows = np.where(suffixes < self._vocab_size, suffixes, ABSENT).reshape(-1, MAX_SUFFIX)
        if excluded is None:
            excluded = ExcludedRanges(self._edges, _NO_EDGES, np.zeros((len(rows), 2), np.int64))
        else:
            excluded = excluded._replace(for_all=self._edges)
        return self._table, self._separator, np.ascontiguousarray(rows, np.int64), excluded

    def document_at(self, position: int) -> str:
        """Return the id of the document that holds `position`."""
        return self._document_id(int(self.starts.searchsorted(position, side="right")) - 1)

    def passage_at(self, position: int, length: int, tokenizer: Tokenizer | None) -> Passage:
        """Return the match of `length` tokens that ends at `position`, and the token after it."""
        number = bisect_right(self._firsts, position) - 1
        end = position - self._firsts[number] + 1
        ids = self._shards[number].text[end - length : end + 1].tolist()
        text = tokenizer.decode_excerpt(ids) if tokenizer else ""
        return Passage(self.document_at(position), text, ids, float(length))


def filtered_indexes(
    store: TokenStore, shards: Sequence[SuffixShard]
) -> Callable[[tuple[str, ...] | None], SuffixIndex]:
    """Return a function from document prefixes to the index of those documents of `store`."""
    starts = np.concatenate([[0], np.cumsum(store.stored.lengths + 1)])
    index = partial(SuffixIndex, shards, starts, store.tokenizer.vocab_size, store.document_id)
    return lru_cache(REMEMBERED_FILTERS)(lambda x: index(filtered_edges(store, starts, x)))


def suffixes_of(tokens: Array, documents: Array | None = None) -> Array:
    """Return the suffix [..., n, MAX_SUFFIX] that ends at each of `tokens` [..., n].

    None reaches past an `ABSENT` token, or into another of the `documents` [..., n].
    """

    def windows(x: Array) -> Array:
        before = np.full((*x.shape[:-1], MAX_SUFFIX), ABSENT, x.dtype)
        return sliding_window_view(np.concatenate([before, x], -1), MAX_SUFFIX, -1)[..., 1:, :]

    if documents is None:
        return windows(tokens)
    return np.where(windows(documents) == documents[..., None], windows(tokens), ABSENT)

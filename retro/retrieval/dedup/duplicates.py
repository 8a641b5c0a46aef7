"""What follows from near-duplicates: the split, and which documents a chunk must not be given.

Documents with the same label are related: the same, or joined by near-duplicates.
"""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from retro.retrieval.dedup.minhash import SIGNATURE_BYTES, bands_of, group_labels, signatures_of
from retro.retrieval.index.kernels import ExcludedRanges
from retro.store.arrays import ABSENT, Array, batches
from retro.store.build_group import BuildGroup
from retro.store.spool import Spool, count_held_out
from retro.store.token_store import TokenStore

_DOCUMENTS_PER_STEP = 1 << 12
_DOCUMENTS_PER_PASS = 1 << 16
_FILTER_BITS = 24


def write_signatures(spool: Spool, path: Path, group: BuildGroup) -> Array:
    """Store and return the MinHash signatures of `spool`'s documents."""

    def compute(rows: slice) -> Array:
        return signatures_of(text for _, text in spool[rows])

    shape = len(spool), SIGNATURE_BYTES
    return group.array(
        "Comparing documents", path, compute, shape, np.uint8, _DOCUMENTS_PER_STEP, group.threads
    )


def joined(signatures: Sequence[Array]) -> Array:
    """Concatenate arrays of signatures, of which there may be none."""
    return np.concatenate([np.zeros((0, SIGNATURE_BYTES), np.uint8), *signatures])


def relate(
    many: Sequence[Array], few: Array, same: Array | None = None, removed: Array | None = None
) -> tuple[Array, Array]:
    """Label two sets of signatures so that related documents have the same label.

    `many` is read in passes, and only relations that reach one of `few` are looked for. `same`
    [few] gives the one of `many` that each is related to in any case, or `ABSENT`. Those of `many`
    that are `removed` are related to none.
    """
    bits = max(_FILTER_BITS, few.size.bit_length())
    is_wanted = np.zeros(1 << bits, bool)
    is_wanted[_slots(few, bits)] = True
    passes = [x[rows] for x in many for rows in batches(len(x), _DOCUMENTS_PER_PASS)]
    hits = [is_wanted[_slots(signatures, bits)].any(axis=1) for signatures in passes]
    is_near = np.concatenate([np.zeros(0, bool), *hits])
    if same is None:
        same = np.full(len(few), ABSENT)
    linked = np.flatnonzero(same != ABSENT)
    partners = same[linked]
    is_near[partners] = True
    if removed is not None:
        is_near[removed] = False

    near, starts = np.flatnonzero(is_near), np.cumsum([0, *map(len, passes)])
    chosen = (x[is_near[start : start + len(x)]] for start, x in zip(starts, passes, strict=False))
    links = np.stack([near.searchsorted(partners), len(near) + linked], axis=1)
    labels = np.arange(len(is_near) + len(few))
    members = np.concatenate([near, labels[len(is_near) :]])
    labels[members] = members[group_labels(joined([*chosen, few]), links)]
    return labels[: len(is_near)], labels[len(is_near) :]


def _slots(signatures: Array, bits: int) -> Array:
    return bands_of(signatures) >> (64 - bits)


def resemble(signatures: Array, others: Array) -> Array:
    """Return whether each of `signatures` is related to one of `others`."""
    return np.isin(*relate([signatures], others))


def hold_out(labels: Array, digests: Array, fraction: float) -> Array:
    """Return whether each document is among the `fraction` to validate on, by whole groups.

    The choice follows the texts' digests, so it ignores names and order.
    """
    order = np.lexsort((digests, labels))
    groups, texts = np.unique(labels, return_inverse=True)[1], digests[order]
    is_first = np.diff(groups[order], prepend=-1).astype(bool) | (texts != np.roll(texts, 1))
    keys = np.zeros(groups.max(initial=-1) + 1, np.int64)
    np.add.at(keys, groups[order][is_first], texts[is_first])
    return np.isin(keys, np.sort(keys)[: count_held_out(len(keys), fraction)])[groups]


def sort_by_group(labels: Array, documents: Array) -> Array:
    """Order `documents` by their labels, so that one range of chunks excludes a whole group."""
    return documents[np.argsort(labels[documents], kind="stable")]


class Exclusions:
    """The chunks of `source` that each document of a text must not read: those with its label."""

    def __init__(self, source: TokenStore, source_labels: Array, text_labels: Array) -> None:
        documents = sort_by_group(
            source_labels, np.flatnonzero(np.isin(source_labels, text_labels))
        )
        labels = source_labels[documents]
        follows = (np.diff(documents, prepend=-2) == 1) & (labels == np.roll(labels, 1))
        firsts, lasts = documents[~follows], documents[~np.roll(follows, -1)]
        self._document_edges = np.stack([firsts, lasts + 1], axis=1).flatten()
        self._edges = source.stored.first_chunk[self._document_edges]
        ends = [labels[~follows].searchsorted(text_labels, side) for side in ("left", "right")]
        self._spans = 2 * np.stack(ends, axis=1)

    def counted_by(self, starts: Array) -> "Exclusions":
        """Return these in another unit than chunks, in which the documents have these `starts`."""
        other = copy.copy(self)
        other._edges = starts[self._document_edges]
        return other

    def for_documents(self, documents: Array) -> ExcludedRanges:
        """Return the ranges to skip, for queries from the text's `documents` [q]."""
        return ExcludedRanges(self._edges[:0], self._edges, self._spans[documents])


def same_documents(text: TokenStore, source: TokenStore, is_searched: bool) -> Array:
    """Return the number in `source` of each document of `text`, or `ABSENT` if it is not there.

    `is_searched` says that `text` is one of the database's searched sets, which do not overlap.
    """
    if text is source:
        return np.arange(text.num_documents)
    if is_searched:
        return np.full(text.num_documents, ABSENT)
    return source.find_same(text.stored)


def exclusions_for(text: TokenStore, source: TokenStore, same: Array) -> Exclusions:
    """Return the chunks of `source` that each document of `text` must not read.

    Those are in the document that `same` gives for it, if any, and in its near-duplicates. Stores
    have no signatures if their database ignores near-duplicates. A removed document joins no two
    others, so that a run which hides later additions excludes what it did before them.
    """
    if not (text.signatures and source.signatures):
        return Exclusions(source, np.arange(source.num_documents), same)
    present, signatures = text.present, joined(text.signatures)
    labels = np.arange(text.num_documents)
    if text is source:
        labels[present] = present[group_labels(signatures[present])]
        return Exclusions(source, labels, labels)
    same = np.where(np.isin(same, source.removed), ABSENT, same)[present]
    labels[text.removed] = ABSENT
    theirs, labels[present] = relate(source.signatures, signatures[present], same, source.removed)
    return Exclusions(source, theirs, labels)

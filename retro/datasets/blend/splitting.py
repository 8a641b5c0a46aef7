"""Choosing the documents that each corpus holds out, so that no corpus trains on any of them."""

from collections.abc import Iterable, Mapping

import numpy as np

from retro.config import DatabaseConfig
from retro.retrieval.dedup.duplicates import hold_out, joined, relate
from retro.retrieval.dedup.minhash import group_labels, signatures_of
from retro.retrieval.snapshot import Snapshot
from retro.store.arrays import Array
from retro.store.spool import Spool
from retro.store.token_store import TokenStore

Splits = dict[int, dict[str, Array]]  # the numbers of the documents, by corpus and by split


def split_corpora(
    texts: Mapping[int, Spool], database: Snapshot, trains_on_database: bool
) -> Splits:
    """Return the numbers of each text's documents, by their split.

    As in `prepare`, copies and near-duplicates form a group, which stays together, here across all
    the corpora and the database. What the database holds out is held out, and each text holds out a
    share of the groups that are new to the database.
    """
    if not texts:
        return {}
    digests = np.concatenate([text.digests for text in texts.values()])
    signatures = _signatures(texts.values(), database)
    if signatures is None:
        labels = np.unique(digests, return_inverse=True)[1]
    else:
        labels = group_labels(signatures)

    def groups_in(store: TokenStore) -> Array:
        is_there = np.zeros(len(labels), bool)
        is_there[labels[_are_in(store, digests, signatures)]] = True
        return is_there

    # These are indexed by a group's label.
    is_held_out = groups_in(database.stores["validation"])
    is_known = groups_in(database.stores["train"])
    is_trained = is_known & trains_on_database
    ends = np.cumsum([len(text) for text in texts.values()])
    labels_by_text = dict(zip(texts, np.split(labels, ends[:-1]), strict=True))
    splits = {}
    # The smallest chooses first, or a larger one that contains it might hold out all of it.
    for number in sorted(texts, key=lambda number: len(texts[number])):
        groups, text = labels_by_text[number], texts[number]
        is_free = ~(is_held_out | is_trained)[groups]
        is_held_out[_chosen(groups, text, is_free & ~is_known[groups])] = True
        if not is_held_out[groups].any():  # so it takes some that others read as neighbours
            is_held_out[_chosen(groups, text, is_free)] = True
        is_trained[groups[~is_held_out[groups]]] = True
        splits[number] = {
            "train": np.flatnonzero(~is_held_out[groups]),
            "validation": np.flatnonzero(~is_trained[groups]),
        }
    return splits


def without_leaks(
    splits: Splits, texts: Mapping[int, Spool], database: Snapshot, trains_on_database: bool
) -> Splits:
    """Drop from `splits` the documents that a changed `database` has put in the opposite split."""

    def outside(split: str, text: Spool, documents: Array) -> Array:
        chosen = text[documents]
        signatures = _signatures([chosen], database)
        return documents[~_are_in(database.stores[split], chosen.digests, signatures)]

    kept = {}
    for number, text in texts.items():
        train, validation = splits[number]["train"], splits[number]["validation"]
        if trains_on_database:
            validation = outside("train", text, validation)
        kept[number] = {"train": outside("validation", text, train), "validation": validation}
    return kept


def _signatures(texts: Iterable[Spool], database: Snapshot) -> Array | None:
    if database.manifest.near_duplicates == "ignore":
        return None
    return joined([signatures_of(x for _, x in text) for text in texts])


def _are_in(store: TokenStore, digests: Array, signatures: Array | None) -> Array:
    """Return whether `store` has each document's text, or a near-duplicate of it."""
    is_there = np.isin(digests, store.digests[store.present])
    if signatures is None or not store.signatures:
        return is_there
    theirs, ours = relate(store.signatures, signatures, removed=store.removed)
    return is_there | np.isin(ours, theirs)


def _chosen(groups: Array, text: Spool, may_choose: Array) -> Array:
    """Return the groups to hold out, among those of the documents that `may_choose` marks."""
    groups, digests = groups[may_choose], text.digests[may_choose]
    if not len(groups):
        return groups
    return groups[hold_out(groups, digests, DatabaseConfig.validation_fraction)]

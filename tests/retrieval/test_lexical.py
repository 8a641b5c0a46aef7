import math
from collections import Counter

import numpy as np
import pytest

from retro.config import DatabaseConfig
from retro.corpus.corpus import Corpus
from retro.retrieval.build.prepare import prepare
from retro.retrieval.dedup.duplicates import Exclusions
from retro.retrieval.index import lexical, postings
from retro.retrieval.index.postings import hash_terms
from retro.retrieval.snapshot import Snapshot
from tests.helpers import documents
from tests.retrieval.databases import chunks_like, settings


def terms_of(tokens):
    """Each n-gram of a chunk, with how far before the chunk's end it last ends."""
    return {
        tuple(tokens[end - order : end]): len(tokens) - end
        for end in range(1, len(tokens) + 1)
        for order in (1, 2, 4)
        if order <= end and -1 not in tokens[end - order : end]
    }


def test_scores_equal_a_brute_force_search(database):
    store = database.tables.of_split("train").text
    places = store.places(np.arange(store.num_chunks))
    chunks = store.read(places, store.chunk_size)
    terms = [terms_of(chunk) for chunk in chunks.tolist()]
    passages = [row.tobytes() for row in store.read(places, 2 * store.chunk_size)]
    own = Exclusions(store, *[np.arange(store.num_documents)] * 2).for_documents(places[:, 0])
    found, scores = Snapshot.open(database.path).source.search(chunks, 5, excluded=own)
    for query in range(0, store.num_chunks, 13):
        others = np.flatnonzero(places[:, 0] != places[query, 0])
        frequency = Counter(term for other in others for term in terms[other])
        expected = np.zeros(store.num_chunks)
        for other in others:
            for term in terms[query].keys() & terms[other].keys():
                emphasis = (1 + math.exp(-terms[query][term] / 4) / 2) / (1 + (len(term) == 1))
                rarity = math.log1p(store.num_chunks / frequency[term])
                expected[other] += math.ceil(256 * rarity * emphasis) / 256
        firsts = {}
        for other in np.argsort(-expected, kind="stable"):
            firsts.setdefault(passages[other], other)
        best = list(firsts.values())[:5]
        assert found[query].tolist() == places[best].tolist()
        assert scores[query] == pytest.approx(expected[best])


def test_a_large_shard_lacks_only_bigrams_and_the_ends_of_long_lists(
    database, tmp_path, monkeypatch
):
    monkeypatch.setattr(postings, "LARGE_SHARD_TOKENS", 2000)
    monkeypatch.setattr(postings, "LARGE_SHARD_POSTINGS", 9)
    large = prepare(documents(), tmp_path / "db", settings(), database.tokenizer)
    shard, small = (x.shards[0] for x in Snapshot.open(large.path).indexes.values())
    assert [x.postings.orders.tolist() for x in (shard, small)] == [[1, 4], [1, 2, 4]]
    chunks, holders = shard.store.scan(slice(0, shard.store.num_chunks), 8), {}
    for number, chunk in enumerate(chunks.tolist()):
        for term in (term for term in terms_of(chunk) if len(term) != 2):
            holders.setdefault(term, []).append(number)
    lists = np.split(shard.postings.postings, shard.postings.starts[1:-1])
    assert sorted(x.tolist() for x in lists) == sorted(x[:9] for x in holders.values())
    # Only the small shard has bigrams, and they must not lift its chunks above the others.
    held_out = small.store.scan(slice(0, 20), 8)
    found = large.search_chunks(held_out, 3)
    monkeypatch.setattr(lexical, "hash_terms", lambda x, _: hash_terms(x, np.array([1, 4])))
    assert large.search_chunks(held_out, 3) == found


def test_a_word_commoner_than_the_budget_is_still_found(database, monkeypatch):
    monkeypatch.setattr(lexical, "MOST_POSTINGS", 3)
    assert [".\n" in text for _, text, _ in chunks_like(database, ".\n", 3)] == [True] * 3


def test_the_hash_is_part_of_the_stored_format():
    assert hash_terms(np.array([[7, 70000]]), np.array([1, 2])).tolist() == [
        [810736745820, 166095781656, 232757827755, -1]
    ]


@pytest.mark.parametrize("budget", [5, 4096])
def test_prefixes_search_as_if_there_were_no_other_documents(
    database, tmp_path, monkeypatch, budget
):
    prefixes = ("00", "1", "25", "39")
    (tmp_path / "few").mkdir()
    for name, text in documents():
        if name.startswith(prefixes):
            (tmp_path / "few" / name).write_text(text)
    few = prepare(
        Corpus((tmp_path / "few",)),
        tmp_path / "db",
        DatabaseConfig(chunk_size=8),
        database.tokenizer,
    )
    monkeypatch.setattr(lexical, "MOST_POSTINGS", budget)
    for _, text in documents()[:12]:
        found = database.search(text[:30], 999, document_prefixes=prefixes)
        assert {x.document[:2] for x in found} <= {"00", "25", "39", *map(str, range(10, 20))}
        assert [x.score for x in found] == [x.score for x in few.search(text[:30], 999)] != []
        chunks = chunks_like(database, text[:30], 999, prefixes), chunks_like(few, text[:30], 999)
        assert [x[2] for x in chunks[0]] == [x[2] for x in chunks[1]] != []

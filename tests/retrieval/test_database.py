import shutil

import numpy as np
import pytest

from retro import Database, RetroError
from retro.config import DatabaseConfig
from retro.corpus.corpus import Corpus, Document
from retro.datasets.packed import PackedDataset
from retro.retrieval.build.prepare import prepare
from retro.retrieval.index import lexical, postings
from tests.helpers import documents, edit_json, files_in, small_config
from tests.retrieval.databases import contents, settings

SETTINGS, NO_VALIDATION = settings(), settings(validation_fraction=0)


def ids_in(store):
    return [store.document_id(number) for number in range(store.num_documents)]


def test_the_store_holds_every_document_unchanged(database):
    assert contents(database) == dict(documents())


def test_no_two_neighbors_of_a_chunk_are_copies(tmp_path, database):
    shared = documents()[0].text
    corpus = [Document(name, shared + text) for name, text in documents(12)]
    table = prepare(corpus, tmp_path / "db", NO_VALIDATION, database.tokenizer).tables.of_split(
        "train"
    )
    for rows in table.neighbors(np.arange(table.text.num_chunks), 10).tolist():
        found = [tuple(row) for row in rows if row[0] >= 0]
        assert len(set(found)) == len(found) > 1


def test_neighbors_come_from_other_training_documents(database):
    held_out = set(ids_in(database.tables.of_split("validation").text))
    assert len(held_out) == 6
    for split in ("train", "validation"):
        table = database.tables.of_split(split)
        owners = table.text.places(np.arange(table.text.num_chunks))[:, 0]
        assert table.places.shape == (table.text.num_chunks, 10, 2)
        for owner, places in zip(owners, table.places, strict=True):
            names = {table.source.document_id(number) for number in places[:, 0] if number >= 0}
            assert names
            assert not names & {table.text.document_id(owner), *held_out}


def test_a_repetitive_document_still_gets_neighbors_from_another(tmp_path, database, monkeypatch):
    monkeypatch.setattr(lexical, "MOST_POSTINGS", 16)
    line = documents()[0].text
    corpus = [Document("same", line * 200), Document("other", line)]
    unfiltered = settings(validation_fraction=0, near_duplicates="ignore")
    table = prepare(corpus, tmp_path / "db", unfiltered, database.tokenizer).tables.of_split(
        "train"
    )
    own = table.places[: table.text.first_chunk[1], :, 0]
    assert (own[:, 0] == 1).all()
    assert (own != 0).all()


def test_missing_neighbors_are_padding(tmp_path):
    corpus = [Document("a", "xy"), Document("b", "xy!")]
    table = prepare(corpus, tmp_path / "db", NO_VALIDATION).tables.of_split("train")
    neighbors = table.neighbors(np.array([0]), 3)[0]
    assert table.text.tokenizer.decode(neighbors[0]) == "xy!"
    assert (neighbors[1:] == -1).all()


@pytest.mark.parametrize("budget", [4096, 8])
def test_many_segments_give_the_neighbors_of_one(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(lexical, "MOST_POSTINGS", budget)
    whole = prepare(documents(), tmp_path / "whole", SETTINGS)
    monkeypatch.setattr(postings, "TOKENS_PER_RUN", 500)
    monkeypatch.setattr(postings, "PAIRS_PER_MERGE", 2000)
    split = prepare(documents(), tmp_path / "split", SETTINGS, segment_bytes=1000)
    assert len(split.tables.of_split("train").text.segments) >= 12
    for name in ("train", "validation"):
        assert np.array_equal(
            split.tables.of_split(name).places, whole.tables.of_split(name).places
        )
    assert split.search(documents()[3].text, k=9) == whole.search(documents()[3].text, k=9)


def test_live_search_covers_both_splits(tmp_path):
    corpus = [Document(f"{n}", f"the {n * 5} stands alone") for n in "vwxyz"]
    database = prepare(corpus, tmp_path / "db", SETTINGS)
    for name, text in corpus:
        (passage,) = database.search(name * 5, k=1)
        assert (passage.document, passage.text) == (name, text)
        assert passage.token_ids == database.tokenizer.encode(text)
    (held_out,) = ids_in(database.tables.of_split("validation").text)
    assert held_out not in [p.document for p in database.without_validation().search("the", k=99)]
    assert database.search("") == database.search("☃") == []


def test_a_live_search_finds_what_training_was_given(database):
    table, chunks = database.tables.of_split("validation"), np.arange(20)
    queries = table.text.read(table.text.places(chunks), 8)
    live = database.without_validation().search_chunks(queries, 2)
    stored = [[row[row >= 0].tolist() for row in rows] for rows in table.neighbors(chunks, 2)]
    assert [[passage.token_ids for passage in passages] for passages in live] == stored


def test_other_text_never_reads_its_own_copy_in_the_database(database, tmp_path):
    train = database.tables.of_split("train")
    name = train.text.document_id(2)
    text = dict(documents())[name]
    table = database.tables.for_documents(
        [Document("renamed", text), Document(name, text + "edited")], tmp_path
    )
    assert (table.places[..., 0] != 2).all()
    first, end = train.text.first_chunk[2:4]
    assert np.array_equal(table.places[: end - first], train.places[first:end])


def test_sequences_hold_every_target_once(database):
    table = database.tables.of_split("train")
    sequences = PackedDataset(table, 24, small_config())
    numbers = np.arange(len(sequences) + 1)
    batch = sequences.read(numbers)
    tokens = table.text.segments[0].tokens
    assert batch["input_ids"][batch["input_ids"] != 0].tolist() == tokens.tolist()
    expected = np.delete(tokens, table.text.segments[0].offsets[:-1])
    assert batch["targets"][batch["targets"] != -100].tolist() == expected.tolist()
    assert sequences.count_targets(numbers) == len(expected)
    assert batch["neighbor_ids"].shape == (len(numbers), 3, 2, 16)
    assert not batch["neighbor_ids"][-1].any()


def test_an_empty_folder_is_filled_in_place(corpus, database, tmp_path):
    identity = tmp_path.stat().st_ino
    prepare(Corpus((corpus,)), tmp_path, SETTINGS)
    assert (files_in(tmp_path), tmp_path.stat().st_ino) == (files_in(database.path), identity)


def test_bad_input_leaves_nothing(tmp_path):
    with pytest.raises(RetroError, match="leaves no document"):
        prepare(documents(1), tmp_path / "new" / "db", SETTINGS, exclude=documents(1))
    assert not list(tmp_path.iterdir())


def test_a_single_document_can_be_searched(tmp_path, logged):
    database = prepare([Document("manual", "Press the red button.")], tmp_path / "db")
    assert database.search("buttons")[0].document == "manual"
    assert any("not trained or scored on" in line for line in logged)


def test_awkward_text_survives(tmp_path):
    texts = ["a\tb   c\n\n\n d ", "🙂 héllo 世界", "</s> <pad> <unk> <0x41> ▁", " leading"]
    corpus = [Document(text, text) for text in texts]
    database = prepare(corpus, tmp_path / "db", DatabaseConfig(chunk_size=64))
    for text in texts:
        (found,) = database.search(text, k=1)
        assert (found.document, found.text, found.token_ids.count(1)) == (text, text.strip(), 0)
        assert database.text(text) == contents(database)[text] == text


def append_to(path):
    path.write_bytes(path.read_bytes() + b"\n")


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("database.json", lambda path: edit_json(path, version=4), "database format 4"),
        ("database.json", lambda path: edit_json(path, chunk_size=16), "chunk size 8, not 16"),
        ("passages/000000/passages.json", lambda p: edit_json(p, segment=[]), "other text"),
        ("passages/000000/arrays.bin", lambda p: p.write_bytes(p.read_bytes()[:999]), "damaged"),
        ("tokenizer.model", append_to, "tokenizer .* changed"),
        (
            "segments/000000/segment.json",
            lambda p: edit_json(p, tokenizer="x"),
            "another tokenizer",
        ),
        ("indexes/train/lexical/index.json", lambda p: edit_json(p, version=9), "index format 9"),
        (
            "indexes/train/lexical/index.json",
            lambda p: edit_json(p, segments=["x"]),
            "other tokens",
        ),
        ("segments/000000/tokens.npy", lambda p: p.write_bytes(p.read_bytes()[:999]), "damaged"),
        ("neighbors/train/neighbors.json", lambda p: edit_json(p, source="x"), "other tokens"),
    ],
)
def test_parts_that_do_not_belong_are_refused(database, tmp_path, file, damage, message):
    shutil.copytree(database.path, tmp_path / "db")
    damage(tmp_path / "db" / file)
    with pytest.raises(RetroError, match=message):
        Database.open(tmp_path / "db").tables.of_split("train")

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import starmap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as searching
from hypothesis import strategies as st

from retro import Database, RetroError
from retro.corpus.corpus import Document
from retro.retrieval.build import edits
from retro.retrieval.build.prepare import prepare
from retro.retrieval.index.retriever import Index
from tests.helpers import SMALL_RUN, documents, edit_json, files_in, run_command
from tests.retrieval.databases import (
    contents,
    documents_read_by,
    neighbors_by_name,
    prose,
    random_neighbors,
    settings,
    texts_in,
)
from tests.server.servers import client_of, serving

UNLISTED = {"database.json", ".lock", ".leases"}
SECRET = "jjj iii hhh ggg fff eee ddd ccc bbb aaa jihg fedc"


@pytest.fixture
def copy(database, tmp_path):
    return Database.open(shutil.copytree(database.path, tmp_path / "db"))


def found_in(database, text, k=999):
    return [passage.document for passage in database.search(text, k)]


names = st.sampled_from([f"{number}" for number in range(9)])
steps = st.one_of(
    st.tuples(st.just("add"), st.dictionaries(names, st.integers(0, 12).map(prose), min_size=1)),
    st.tuples(st.just("remove"), st.sets(names, min_size=1)),
    st.tuples(st.just("compact"), st.none()),
)


@searching(max_examples=20)
@given(st.lists(steps, min_size=2, max_size=6), st.sampled_from([0, edits.TOKENS_TO_ABSORB]))
def test_any_edits_give_what_a_new_build_would(database, tmp_path_factory, steps, absorbed):
    folder, expected = tmp_path_factory.mktemp("edited"), {f"{n}": prose(n) for n in range(5)}

    def build(name):
        corpus = starmap(Document, expected.items())
        return prepare(corpus, folder / name, settings(validation_fraction=0), database.tokenizer)

    edited = build("edited")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(edits, "TOKENS_TO_ABSORB", absorbed)
        for action, given_to_it in steps:
            if action == "add":
                edited.add(given_to_it)
                expected |= given_to_it
            elif action == "remove":
                edited.remove(given_to_it & set(expected))
                expected = {name: x for name, x in expected.items() if name not in given_to_it}
            else:
                edited.compact()
            assert contents(edited) == expected
            for name, read in documents_read_by(edited).items():
                assert read <= {other for other in expected if expected[other] != expected[name]}
    edited.verify()
    assert edited.info()["documents"] == len(expected)
    if not expected:
        assert edited.search(prose(0)) == []
        return
    ours, anew = (x.search(prose(3)[:40], 999) for x in (edited, build("anew")))
    assert sorted((x.score, x.text) for x in ours) == sorted((x.score, x.text) for x in anew)


def test_a_known_id_replaces_its_document_on_its_side(copy):
    held_out = next(iter(texts_in(copy.tables.of_split("validation").text)))
    kept, trained_on = list(texts_in(copy.tables.of_split("train").text).items())[:2]
    counts = copy.add([kept, (trained_on[0], SECRET), (held_out, prose(1)), ("new", prose(2))])
    assert counts == {"added": 1, "replaced": 2, "unchanged": 1, "excluded": 0}
    assert found_in(copy, SECRET, 1) == [trained_on[0]]
    assert texts_in(copy.tables.of_split("validation").text)[held_out] == prose(1)
    assert texts_in(copy.tables.of_split("train").text)["new"] == prose(2)
    read = documents_read_by(copy)
    assert read["new"]
    assert read[held_out]
    assert held_out not in set().union(*read.values())


def test_later_neighbors_take_the_place_of_a_removed_one(copy):
    before, name = neighbors_by_name(copy), copy.tables.of_split("train").text.document_id(3)
    assert name in set().union(*documents_read_by(copy).values())
    copy.remove(name)
    assert neighbors_by_name(copy) == {
        chunk: [place for place in places if place[0] != name]
        for chunk, places in before.items()
        if chunk[0] != name
    }
    table = copy.tables.of_split("train")
    assert (table.neighbors(np.arange(table.text.num_chunks), 2)[:, :, 0] >= 0).all()
    assert (random_neighbors(table, np.arange(table.text.num_chunks), 2)[:, :, 0] >= 0).all()
    assert name not in found_in(copy, dict(documents())[name])


def test_compacting_erases_the_text_and_the_id(copy):
    tokens = np.array(copy.tokenizer.encode(SECRET), np.uint16).tobytes()

    def traces():
        stored = files_in(copy.path).values()
        return [any(trace in data for data in stored) for trace in (tokens, b"my-secret")]

    before = neighbors_by_name(copy)
    copy.add({"my-secret": SECRET})
    copy.remove("my-secret")
    assert (traces(), copy.info()["awaiting_compaction"]) == ([True, True], 1)
    assert copy.compact() == {"erased": 1, "merged": 0}
    assert (traces(), copy.info()["awaiting_compaction"]) == ([False, False], 0)
    assert neighbors_by_name(copy) == before
    assert f"{copy.path}/segments/000000/" not in Path("/proc/self/maps").read_text()


def test_compacting_lets_old_chunks_read_what_was_added(copy):
    copy.add({"new": " ".join(text[:60] for _, text in documents(10))})
    assert "new" not in set().union(*documents_read_by(copy).values())
    assert "1 merged" in run_command("db", "compact", copy.path).stdout
    assert "new" in set().union(*documents_read_by(copy).values())


def test_a_pinned_database_outlives_edits(copy):
    pinned, chunks, (name, text) = copy.pinned(), np.arange(50), documents()[0]
    before = pinned.tables.of_split("train").neighbors(chunks, 2)
    copy.remove([name for name, _ in documents(9)])
    copy.compact()
    assert np.array_equal(pinned.tables.of_split("train").neighbors(chunks, 2), before)
    assert (name in found_in(pinned, text), name in found_in(copy, text)) == (True, False)


def test_a_reader_tries_again_for_an_edit_that_it_could_not_open(copy):
    Database.open(copy.path).add({"new": SECRET})
    (index,) = copy.path.glob("indexes/added*")
    away = index.rename(copy.path / "away")
    with pytest.raises(RetroError, match="does not exist"):
        found_in(copy, SECRET)
    away.rename(index)
    assert "new" in found_in(copy, SECRET)


def test_additions_with_the_same_names_can_be_kept_apart(copy, tmp_path):
    for number in range(2):
        reading, writing = os.pipe()
        os.write(writing, json.dumps({"text": prose(number)}).encode())
        os.close(writing)
        assert copy.add(f"/dev/fd/{reading}")["added"] == 1
        os.close(reading)
    (tmp_path / "00.txt").write_text(SECRET)
    words = "db", "add", copy.path, tmp_path / "00.txt"
    assert run_command(*words, "--id-prefix", "more/", "--json").json()["added"] == 1
    assert found_in(copy, SECRET, 1) == ["more/00.txt"]
    assert "Replaced '00.txt'" in run_command(*words, "--replace").stderr


def test_too_many_additions_ask_for_compaction(copy, monkeypatch):
    monkeypatch.setattr(edits, "MOST_ADDITIONS", 2)
    monkeypatch.setattr(edits, "_MOST_TOKENS_TO_MERGE", 0)
    copy.add({"a": prose(0)})
    copy.add({"b": prose(1)})
    with pytest.raises(RetroError, match=r"run `Database.compact`"):
        copy.add({"c": prose(2)})
    copy.compact()
    assert copy.add({"c": prose(2)})["added"] == 1


def test_edits_wait_for_each_other_and_readers_see_them_whole(copy):
    def edit(number):
        database = Database.open(copy.path)
        database.add({f"{number}{half}": prose(f"{number}{half}") for half in "ab"})
        database.compact()

    with ThreadPoolExecutor(3) as pool:
        edited = [pool.submit(edit, number) for number in range(3)]
        while not all(future.done() for future in edited):
            assert Database.open(copy.path).info()["documents"] in (40, 42, 44, 46)
        for future in edited:
            future.result()
    assert len(contents(copy)) == 46


def test_a_running_server_follows_edits(trained, copy):
    def answers(client):
        passages = client.post("/v1/search", json={"query": SECRET, "k": 1}).json()["data"]
        body = {"model": "any", "prompt": SECRET, "max_tokens": 1}
        sources = client.post("/v1/completions", json=body).json()["choices"][0]["sources"]
        return [[x["document"] for x in found[:1]] == ["new"] for found in (passages, sources[0])]

    with serving(trained, str(copy.path)) as url, client_of(url) as client:
        assert answers(client) == [False, False]
        copy.add({"new": SECRET})
        assert answers(client) == [True, True]
        copy.remove("new")
        copy.compact()
        assert answers(client) == [False, False]


def test_the_commands_edit_and_a_model_trains_on_the_result(copy, tmp_path):
    (tmp_path / "more.csv").write_text(f"Key;Body\r\nnew;{SECRET}\r\n00.txt;{prose(0)}\r\n")
    fields = "--text-field", "body", "--id-field", "key"
    added = run_command("db", "add", copy.path, tmp_path / "more.csv", *fields, "--json").json()
    assert (added["added"], added["replaced"], added["documents"]) == (1, 1, 41)
    assert "2 removed" in run_command("db", "remove", copy.path, "01.txt", "02.txt").stdout
    run = tmp_path / "run"
    training = "train", "--db", copy.path, "--out", run, *SMALL_RUN, "trainer.max_steps=2"
    assert run_command(*training).status == 0
    scores = run_command("eval", run, "--db", copy.path, "--json").json()
    assert scores["documents"] == copy.info()["validation"]["documents"]
    assert run_command("db", "compact", copy.path, "--json").json()["erased"] == 3
    checked = run_command("db", "verify", copy.path, "--json").json()
    assert checked["files"] == len(files_in(copy.path).keys() - UNLISTED)


def test_a_refused_edit_changes_nothing(copy, tmp_path):
    before = files_in(copy.path)
    (tmp_path / "bad.jsonl").write_text('{"text": "abc"}\n{"text": \n')
    run_command("db", "add", copy.path, tmp_path / "bad.jsonl").assert_refused("bad.jsonl", "2")
    run_command("db", "remove", copy.path, "00.txt", "0.txt").assert_refused("'0.txt'")
    for bad in ({"a": " "}, [("a", "x"), ("a", "y")], [("a", 1)], {"a": "\ud800"}):
        with pytest.raises(RetroError):
            copy.add(bad)
    assert copy.compact() == {"erased": 0, "merged": 0}
    assert files_in(copy.path) == before


def test_verify_names_any_changed_or_missing_file(copy):
    copy.add({"new": SECRET})
    for name, data in files_in(copy.path).items():
        if name not in UNLISTED:
            (copy.path / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
            run_command("db", "verify", copy.path).assert_refused(f"{name} has changed")
            (copy.path / name).write_bytes(data)
    (copy.path / "neighbors/train/places.npy").unlink()
    run_command("db", "verify", copy.path).assert_refused("places.npy is missing")
    edit_json(copy.path / "database.json", revision=7)
    run_command("db", "verify", copy.path).assert_refused("database.json has changed")


def test_an_edit_does_not_pass_damage_off_as_sound(copy):
    tokens = copy.path / "segments/000000/tokens.npy"
    data = tokens.read_bytes()
    tokens.write_bytes(data[:-2] + b"\x09\x00")
    copy.remove("00.txt")
    for action in ("compact", "verify"):
        run_command("db", action, copy.path).assert_refused("tokens.npy has changed")
    edit_json(copy.path / "database.json", revision=7)
    run_command("db", "remove", copy.path, "01.txt").assert_refused("database.json has changed")


def test_a_deleted_database_is_not_searched_and_its_successor_is(copy, corpus):
    tokenizer, (name, text) = copy.tokenizer, documents()[0]
    shutil.rmtree(copy.path)
    for call in (copy.refresh, partial(found_in, copy, text)):
        with pytest.raises(RetroError, match="does not exist"):
            call()
    prepare(documents()[1:], copy.path, settings(vocab_size=350))
    with pytest.raises(RetroError, match="another tokenizer"):
        found_in(copy, text)
    shutil.rmtree(copy.path)
    prepare(documents()[1:], copy.path, settings(), tokenizer)
    assert set(found_in(copy, text)) <= set(contents(copy)) - {name}


def test_a_filter_that_matches_nothing_shows_no_id(copy):
    with pytest.raises(RetroError) as refusal:
        copy.search("a", document_prefixes="nobody/")
    assert ".txt" not in str(refusal.value)


def test_a_late_addition_costs_what_an_early_one_does(copy, monkeypatch):
    searched, search = [], Index.search

    def counted(index, queries, *arguments, **options):
        searched.append(len(queries))
        return search(index, queries, *arguments, **options)

    monkeypatch.setattr(Index, "search", counted)
    monkeypatch.setattr(edits, "TOKENS_TO_ABSORB", 0)
    for number in range(24):
        before = copy.info()["chunks"]
        copy.add({f"{number}": prose(number)})
        assert searched.pop() == copy.info()["chunks"] - before
        assert len(list(copy.path.glob("segments/*"))) <= 2 + 5
    copy.verify()


@given(st.lists(steps.filter(lambda step: step[0] != "compact"), min_size=2, max_size=5))
@searching(max_examples=8)
def test_an_earlier_state_is_found_again_after_any_edits(database, tmp_path_factory, script):
    def observed(view):
        table = view.tables.of_split("train")
        chunks = np.arange(table.text.num_chunks)
        random = random_neighbors(table, chunks, 2).tolist()
        return contents(view), neighbors_by_name(view), random, view.search(prose(3), 5)

    copy = Database.open(shutil.copytree(database.path, tmp_path_factory.mktemp("state") / "db"))
    seen = []
    for action, argument in script:
        seen.append((copy.state, observed(copy)))
        if action == "add":
            copy.add(argument)
        else:
            copy.remove(argument & contents(copy).keys())
    for state, expected in seen:
        assert observed(copy.pinned_at(state)) == expected

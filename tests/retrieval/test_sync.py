"""`Database.sync`: what it changes, and above all what it must keep."""

import json
import shutil
from pathlib import Path

import pytest

import retro
from retro import RetroError
from retro.corpus.finding import lies_within
from tests.helpers import run_command
from tests.retrieval.databases import prose


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def texts(db):
    return {name: db.text(name) for name in db.ids()}


@pytest.fixture
def prepare(database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"docs/a.txt": prose(0), "docs/b.txt": prose(1), "docs/sub/c.txt": prose(2)})
    return lambda paths="docs", **x: retro.prepare(paths, "db", database.path, **x)


def test_it_follows_changed_new_renamed_emptied_and_deleted_files(prepare):
    write({"docs/d.txt": prose(3), "docs/e.txt": prose(4)})
    db = prepare()
    write({"docs/a.txt": prose(5), "docs/new.txt": prose(6), "docs/d.txt": "\n"})
    Path("docs/b.txt").rename("docs/moved.txt")
    shutil.rmtree("docs/sub")
    counts = run_command("db", "sync", "db", "docs", "--json").json()
    assert [counts[x] for x in ("added", "replaced", "removed", "unchanged")] == [2, 1, 3, 1]
    expected = {"a.txt": 5, "e.txt": 4, "moved.txt": 1, "new.txt": 6}
    assert texts(db) == {name: prose(seed) for name, seed in expected.items()}
    assert counts["revision"] == 1
    assert (db.sync("docs")["unchanged"], db.info()["revision"]) == (4, 1)
    db.verify()


def test_it_removes_only_what_came_from_the_paths_given(prepare):
    write({"docs-2/x.txt": prose(7), "docs/sub/y.md": prose(8), "docs/sub/z.txt": prose(9)})
    db = prepare()
    db.add("docs-2")
    db.add({"typed": prose(10)})
    for name in ("docs-2/x.txt", "docs/a.txt", "docs/sub/y.md", "docs/sub/z.txt"):
        Path(name).unlink()
    db.sync("docs/sub/*.txt")
    assert db.ids() == ["a.txt", "b.txt", "sub/c.txt", "sub/y.md", "typed", "x.txt"]
    db.sync("docs")
    assert db.ids() == ["b.txt", "sub/c.txt", "typed", "x.txt"]


def test_a_part_of_the_corpus_keeps_its_ids(prepare):
    write({"other/a.txt": prose(7)})
    db = prepare(["docs", "other"])
    write({"docs/sub/c.txt": prose(8), "other/new.txt": prose(9)})
    assert db.sync("docs/sub/c.txt")["replaced"] == db.sync("other")["added"] == 1
    assert db.ids() == [
        "docs/a.txt",
        "docs/b.txt",
        "docs/sub/c.txt",
        "other/a.txt",
        "other/new.txt",
    ]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("docs/x.txt", prose(7), b"caf\xe9"),
        ("docs/x.log", prose(7), b"\0\1\2"),
        ("docs/x.jsonl", lines({"text": "a"}, {"text": "b"}), lines({"text": "a"}) + '{"text": "b'),
        ("docs/x.jsonl", lines({"text": "a"}), lines({"body": "a"})),
    ],
    ids=["encoding", "binary", "cut off", "other field"],
)
@pytest.mark.parametrize("skips", [False, True])
def test_the_documents_of_an_unreadable_file_are_kept(prepare, logged, name, before, after, skips):
    write({name: before})
    db = prepare()
    expected = texts(db)
    write({name: after, "docs/new.txt": "New."})
    db.sync("docs", skip_bad_records=skips)
    assert texts(db) == expected | {"new.txt": "New."}
    assert any("Left out" in line and "x." in line for line in logged)


def test_records_are_read_as_they_were_and_may_move_between_files(prepare):
    one, two, three = ({"key": n, "body": prose(n), "owner": f"user {n}"} for n in (7, 8, 9))
    write({"docs/x.jsonl": lines(one, two, three)})
    db = prepare(text_field="body", id_field="key", metadata_fields=["owner"])
    write({"docs/x.jsonl": lines(one | {"owner": "Bo"}), "docs/y.jsonl": lines(two)})
    assert db.sync("docs")["removed"] == 1
    assert db.search(prose(7))[0].metadata == {"owner": "Bo"}
    Path("docs/y.jsonl").unlink()
    db.sync("docs")
    assert db.ids() == ["7", "a.txt", "b.txt", "sub/c.txt"]


def test_files_that_were_read_in_different_ways_are_not_guessed_at(prepare):
    db = prepare()
    write({"docs/2025/a.txt": prose(7)})
    db.add("docs/2025", id_prefix="2025-")
    run_command("db", "sync", "db", "docs").assert_refused("--id-prefix", "each kind by itself")
    assert db.sync("docs/2025")["unchanged"] == 1


def test_an_empty_or_missing_corpus_removes_nothing(prepare):
    db = prepare()
    shutil.rmtree("docs")
    run_command("db", "sync", "db", "docs").assert_refused("does not exist")
    Path("docs").mkdir()
    run_command("db", "sync", "db", "docs").assert_refused("no utf-8 text")
    run_command("db", "sync", "db", "-").assert_refused("only files and folders")
    with pytest.raises(RetroError, match="only files and folders"):
        db.sync({"a.txt": "text"})
    assert len(db.ids()) == 3


@pytest.mark.parametrize(
    ("file", "path", "expected"),
    [
        ("/d/a/b.txt", "/d", True),
        ("/d2/b.txt", "/d", False),
        ("/d/a/b.txt", "/d/*.txt", False),
        ("/d/a/b.txt", "/d/*", True),
        ("/d/b.txt", "/d/**/*.txt", True),
        ("/d/a/c/b.txt", "/d/**/*.txt", True),
        ("/d/a/c/b.md", "/d/**/*.txt", False),
    ],
)
def test_a_deleted_file_is_matched_as_glob_would_have(file, path, expected):
    assert lies_within(file, path) is expected

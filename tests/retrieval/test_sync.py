"""`Database.sync`: what it changes, and above all what it must keep."""

import json
import os
import shutil
from pathlib import Path

import pytest

import retro
from retro import RetroError
from retro.corpus.finding import Scope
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
        ("docs/x.csv", "text,pay\na,7\n", "body,pay\na,7\n"),
    ],
    ids=["encoding", "binary", "cut off", "other field", "other column"],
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


def test_each_file_keeps_its_own_options_until_others_are_given(prepare):
    record = {"text": prose(7), "author": "secret"}
    write({"docs/hr.jsonl": lines(record), "docs/new.txt": "Café"})
    db = prepare()
    write({"docs/old.txt": "déjà".encode("cp1252"), "docs/2025/a.txt": prose(9)})
    write({"docs/blog.jsonl": lines({"body": prose(8), "author": "Ann"})})
    db.add("docs/old.txt", encoding="cp1252")
    db.add("docs/blog.jsonl", text_field="body", metadata_fields="author")
    db.add("docs/2025", id_prefix="2025-")
    expected, revision = texts(db), db.info()["revision"]
    assert db.sync("docs")["unchanged"] == len(expected)
    assert (texts(db), db.info()["revision"]) == (expected, revision)

    write({"docs/more.jsonl": lines(record | {"text": prose(10)}), "docs/2025/b.txt": "Zürich"})
    db.sync("docs")
    assert (db.search(prose(10))[0].metadata, db.text("2025-b.txt")) == ({}, "Zürich")
    write({"docs/old.txt": "déjà vu"})
    db.sync("docs/old.txt", encoding="utf-8")
    assert run_command("db", "sync", "db", "docs", "--metadata-field", "").status == 0
    assert (db.text("old.txt"), db.search(prose(8))[0].metadata) == ("déjà vu", {})


def test_a_new_or_renamed_file_is_named_as_its_whole_folder_would_be(prepare):
    db = prepare()
    Path("docs/sub/c.txt").rename("docs/sub/d.txt")
    write({"docs/alice/sub/e.txt": prose(7)})
    db.sync(["docs/sub", "docs/alice"])
    assert db.ids() == ["a.txt", "alice/sub/e.txt", "b.txt", "sub/d.txt"]


def test_a_moved_folder_is_followed_with_its_options(prepare):
    write({"docs/x.csv": "body,pay\nA text.,7\n"})
    db = prepare(text_field="body")
    Path("docs").rename("moved")
    Path("moved/b.txt").unlink()
    assert db.sync("moved")["removed"] == 1
    assert db.ids() == ["a.txt", "sub/c.txt", "x.csv:2"]


def test_one_shared_file_does_not_make_a_deleted_folder_a_moved_one(prepare):
    db = prepare()
    write({"other/a.txt": prose(0)})
    shutil.rmtree("docs")
    assert db.sync("other")["removed"] == 0


def test_links_are_followed_by_the_route_that_was_given(prepare):
    write({"outside/p.txt": prose(7), "outside/shared/q.txt": prose(8)})
    Path("docs/p.txt").symlink_to("../outside/p.txt")
    Path("docs/shared").symlink_to("../outside/shared")
    Path("current").symlink_to("docs")
    db = prepare("current")
    Path("docs/p.txt").unlink()
    Path("outside/shared/q.txt").unlink()
    assert db.sync("current")["removed"] == 2
    shutil.copytree("docs", "next", symlinks=True)
    write({"next/a.txt": prose(9)})
    Path("current").unlink()
    Path("current").symlink_to("next")
    assert db.sync("current")["replaced"] == 1
    Path("next/b.txt").unlink()
    db.sync("next")
    assert db.ids() == ["a.txt", "sub/c.txt"]


def test_a_file_that_cannot_be_reached_is_not_taken_for_deleted(prepare, monkeypatch):
    def lstat(path, **options):
        if "sub" in str(path):
            raise PermissionError
        return real_lstat(path, **options)

    db, real_lstat = prepare(), os.lstat
    shutil.rmtree("docs/sub")
    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", lstat)
        assert db.sync("docs")["removed"] == 0


def test_another_path_s_documents_are_not_taken_over(prepare):
    write({"docs/x.jsonl": lines({"id": 1, "text": "One."})})
    db = prepare()
    write({"other/y.jsonl": lines({"id": 1, "text": "Another."}), "other/a.txt": prose(0)})
    run_command("db", "sync", "db", "other").assert_refused("would replace '1'", "--replace")
    write({"other/y.jsonl": lines({"id": 2, "text": "Two."})})
    db.sync("other")
    Path("other/a.txt").unlink()
    assert db.sync("other")["removed"] == 0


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
    assert Scope([path]).holds(file) is expected

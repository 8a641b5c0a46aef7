"""Ids that are made from a file's name must not let one file erase another."""

import json
import shutil

import pytest

from retro import Database, RetroError
from tests.helpers import files_in, run_command
from tests.retrieval.databases import contents, prose

WRITERS = {
    "data.jsonl": lambda texts: "".join(json.dumps({"text": x}) + "\n" for x in texts),
    "data.csv": lambda texts: "\n".join(["text", *texts]),
    "notes.txt": "\n".join,
}


@pytest.fixture
def copy(database, tmp_path):
    return Database.open(shutil.copytree(database.path, tmp_path / "db"))


def write(path, *seeds):
    path.parent.mkdir(exist_ok=True)
    path.write_text(WRITERS[path.name]([prose(seed) for seed in seeds]))
    return path


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("gives_folder", [False, True])
def test_another_file_of_the_same_name_is_refused(copy, tmp_path, name, gives_folder):
    old, new = write(tmp_path / "2024" / name, 0, 1, 2), write(tmp_path / "2025" / name, 0, 4, 5)
    given = [x.parent if gives_folder else x for x in (old, new)]
    copy.add(given[0])
    before = files_in(copy.path)
    run_command("db", "add", copy.path, given[1]).assert_refused(old, new, "--id-prefix")
    assert files_in(copy.path) == before
    assert copy.add(given[1], id_prefix="2025/")["replaced"] == 0
    assert all(prose(seed) in " ".join(contents(copy).values()) for seed in (1, 2, 4, 5))


def test_the_same_file_is_updated_by_any_path_also_after_merging_and_compacting(copy, tmp_path):
    file, other = write(tmp_path / "a/data.jsonl", 0), write(tmp_path / "b/data.jsonl", 9)
    (tmp_path / "link").symlink_to(file.parent)
    copy.add(file)
    for seed, edit in enumerate((lambda: copy.add({"x": prose("x")}), copy.compact), start=1):
        edit()
        assert copy.add(write(tmp_path / "link/data.jsonl", seed))["replaced"] == 1
        edit()
        with pytest.raises(RetroError, match="would replace"):
            copy.add(other)
    assert copy.add(other, replace=True)["replaced"] == 1


def test_a_moved_folder_is_known_by_what_has_not_changed(copy, tmp_path):
    copy.add(write(tmp_path / "old/data.jsonl", 0, 1, 2))
    moved = (tmp_path / "old").rename(tmp_path / "new") / "data.jsonl"
    with pytest.raises(RetroError, match="would replace"):
        copy.add(write(moved, 3, 4, 5))
    assert copy.add(write(moved, 0, 1, 5))["replaced"] == 1


def test_a_records_own_id_replaces_from_any_file(copy, tmp_path):
    (tmp_path / "fix.jsonl").write_text(json.dumps({"id": "00.txt", "text": prose(0)}))
    assert copy.add(tmp_path / "fix.jsonl")["replaced"] == 1


def test_other_unchanged_files_do_not_vouch_for_a_file(copy, tmp_path):
    same = [write(tmp_path / "a/data.csv", *range(10, 20)), write(tmp_path / "a/notes.txt", 7)]
    copy.add([write(tmp_path / "2024/data.jsonl", 0, 1), *same])
    shutil.rmtree(tmp_path / "2024")
    for seeds in ((2, 3), (0, 3)):
        with pytest.raises(RetroError, match="would replace"):
            copy.add([write(tmp_path / "2025/data.jsonl", *seeds), *same])


def test_a_moved_folders_whole_files_vouch_for_each_other(copy, tmp_path):
    (tmp_path / "old").mkdir()
    for seed in range(3):
        (tmp_path / f"old/new{seed}.txt").write_text(prose(seed))
    copy.add(tmp_path / "old")
    moved = (tmp_path / "old").rename(tmp_path / "new")
    (moved / "new0.txt").write_text(prose(9))
    assert copy.add(moved)["replaced"] == 1


@pytest.mark.parametrize("kept", [(0, 1), (1, 2)], ids=["last row", "first row"])
def test_a_shortened_file_loses_its_deleted_rows_and_no_other_files(copy, tmp_path, kept):
    file = write(tmp_path / "a/data.jsonl", 0, 1, 2)
    copy.add(file, id_prefix="other/")
    before = contents(copy)
    copy.add(file)
    copy.add(write(file, *kept))
    rows = {f"data.jsonl:{number}": prose(seed) for number, seed in enumerate(kept, start=1)}
    assert contents(copy) == before | rows


def test_neither_a_sample_of_a_file_nor_a_damaged_copy_removes_rows(copy, tmp_path):
    file = write(tmp_path / "a/data.jsonl", 0, 1, 2)
    copy.add(file)
    before = contents(copy)
    copy.add(write(tmp_path / "sample/data.jsonl", 0))
    file.write_text(file.read_text()[:-9])
    copy.add(file, skip_bad_records=True)
    assert contents(copy) == before

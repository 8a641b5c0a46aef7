"""An output replaces only an earlier output of its own kind."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from retro import RetroError, RetroModel
from tests.helpers import ROOT, files_in, run_command


@pytest.fixture
def evaluate(trained, database):
    def evaluate(report, *words):
        words = "--db", database.path, "--no-sweep", "--report", report, *words
        return run_command("eval", trained, *words)

    return evaluate


@pytest.mark.parametrize("name", ["report.html", "report.json", "baseline/notes.txt"])
def test_quickstart_keeps_the_users_files(corpus, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    run_command("quickstart", corpus, "--out", tmp_path).assert_refused("something else", "--out")
    assert files_in(tmp_path) == {name: b"mine"}


def test_a_report_replaces_no_input(evaluate, corpus, database, tmp_path):
    data = shutil.copy(corpus / "00.txt", tmp_path)
    (tmp_path / "link").symlink_to(data)
    before = files_in(tmp_path), files_in(database.path)
    own = "database.json", ".leases", "segments/report.html"
    for report in (data, tmp_path / "link", *(database.path / name for name in own)):
        evaluate(report, "--data", data).assert_refused("would be lost", "--report")
    assert (files_in(tmp_path), files_in(database.path)) == before


def test_a_link_to_itself_is_one_line(evaluate, corpus, tmp_path):
    (loop := tmp_path / "loop").symlink_to(loop)
    evaluate(loop).assert_refused("loop")
    run_command("prepare", corpus, "--out", loop).assert_refused("loop")


def test_a_report_replaces_an_earlier_one_and_is_written_through_links_and_pipes(
    evaluate, tmp_path
):
    page, link, pipe = tmp_path / "new/page.html", tmp_path / "link", tmp_path / "pipe"
    assert evaluate(page).status == 0
    expected = page.read_text()
    page.write_text(expected[:600])
    link.symlink_to(page)
    assert (evaluate(link).status, link.is_symlink(), page.read_text()) == (0, True, expected)
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(pipe.read_text)
        assert (evaluate(pipe).status, pipe.is_fifo(), reading.result(60)) == (0, True, expected)


def test_a_model_is_not_saved_over_another_programs_tokenizer(trained, tmp_path):
    (tmp_path / "tokenizer.model").write_text("mine")
    with pytest.raises(RetroError, match="save to another folder"):
        RetroModel.from_pretrained(trained).save_pretrained(tmp_path)
    assert files_in(tmp_path) == {"tokenizer.model": b"mine"}


def test_no_message_advises_removing_a_corpus(corpus, database):
    for words in (
        ("prepare", corpus),
        ("train", "--db", database.path),
        ("convert", ROOT / "tests/nemo/formats/retrieval_db"),
    ):
        result = run_command(*words, "--out", corpus)
        result.assert_refused("another --out")
        assert "remove" not in result.stderr

"""The command in unfriendly surroundings, and what it lets through to a terminal."""

import logging
import os
import sys
import warnings

import pytest
import torch

from retro import Database, RetroError
from retro.cli import database as handlers
from tests.helpers import ROOT, run_command, run_python

NAME = "a\x1b]0;title\x07\x9b2J\nretro: error: b"


def is_text(said):
    return all(x.isprintable() for x in said.split("\n"))


def test_names_reach_the_terminal_as_text(corpus, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / NAME).write_text("")
    left_out = run_command("prepare", corpus, tmp_path / "in", "--out", tmp_path / f"db{NAME}")
    refused = run_command("prepare", tmp_path / f"absent{NAME}", "--out", tmp_path / "db")
    failed = run_command("prepare", corpus, "--out", corpus / "00.txt" / NAME)
    for result in (left_out, refused, failed):
        assert "title" in result.stderr
        assert is_text(result.stdout + result.stderr)
        assert result.stderr.count("\nretro: error") == 0
    with pytest.raises(RetroError) as refusal:
        Database.open(NAME)
    assert is_text(str(refusal.value))


def test_so_does_what_other_libraries_say(capsys):
    run_command("--version")
    record = logging.getLogger("other").makeRecord("other", 30, "", 0, "%s", (NAME,), None)
    sys.excepthook(KeyError, ValueError(NAME), None)
    warning = warnings.formatwarning(NAME, UserWarning, "file", 1)
    for said in (record.getMessage(), capsys.readouterr().err, warning):
        assert "title" in said
        assert is_text(said)


@pytest.mark.parametrize(
    ("fail", "words"),
    [
        (lambda: torch.empty(1 << 50), "out of memory"),
        (lambda: bytearray(1 << 50), "out of memory"),
        (lambda: torch.empty(1 << 40, 1 << 40, device="meta"), "out of memory"),
    ],
)
def test_a_lack_of_memory_is_one_line(monkeypatch, fail, words):
    monkeypatch.setattr(handlers, "info", lambda _: fail())
    run_command("db", "info", "db").assert_refused(words)


def test_another_system_is_told_what_is_supported(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    run_command("db", "info", "db").assert_refused("only on Linux")


def test_search_compiles_where_no_cache_can_be_written():
    code = "from retro.retrieval.index.postings import *;"
    code += "print(hash_terms(np.array([[1]]), ORDERS).ndim)"
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    result = run_python("-c", code, env=os.environ | nowhere, cwd=ROOT)
    assert result.stdout == "2\n", result.stderr


@pytest.mark.parametrize(
    ("launcher", "is_rank"),
    [({"LOCAL_RANK": "0"}, True), ({"LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}, False)],
)
def test_a_rank_is_known_whatever_the_container_has_set(launcher, is_rank):
    ask = "from retro.parallel.launch import is_torchrun_rank; print(is_torchrun_rank())"
    start = "import os, subprocess, sys; os.environ['TORCHELASTIC_RUN_ID'] = 'none'; "
    start += f"subprocess.run([sys.executable, '-c', {ask!r}])"
    assert run_python("-c", start, env=os.environ | launcher, cwd=ROOT).stdout == f"{is_rank}\n"

"""Whenever a build or an edit stops, the database is the old one or the new one."""

import os
import random
import resource
import shutil
import signal
import sys
import time
from contextlib import suppress

import pytest

from retro import Database, RetroError
from retro.corpus.corpus import Corpus
from retro.retrieval import neighbors
from retro.retrieval.build import builder
from retro.retrieval.build.prepare import prepare
from retro.storage.paths import COMMITTING
from tests.helpers import documents, files_in, run_command
from tests.ranks import on_ranks
from tests.retrieval.databases import prose, settings

ACTIONS = ("prepare", "add", "remove", "compact")
KILLS = int(os.environ.get("RETRO_KILLS", 12))


class Case:
    """One command, with the files of the database before it and after it."""

    def __init__(self, action, folder, corpus, built):
        self.db, self._start = folder / action / "db", folder / f"{action}-start"
        self.db.parent.mkdir()
        (folder / "new.txt").write_text(prose(0))
        self.words = {
            "prepare": ("prepare", corpus, "--tokenizer", built, "--out", self.db),
            "add": ("db", "add", self.db, folder / "new.txt"),
            "remove": ("db", "remove", self.db, "01.txt"),
            "compact": ("db", "compact", self.db),
        }[action]
        if action != "prepare":
            Database.open(shutil.copytree(built, self._start)).remove("00.txt")
        self.reset()
        self.old = self.state()
        assert run_command(*self.words).status == 0
        self.new, self.files = self.state(), files_in(self.db.parent)
        self.reset()
        start = time.perf_counter()
        os.waitpid(self.fork(), 0)
        self.seconds = time.perf_counter() - start

    def reset(self):
        shutil.rmtree(self.db.parent)
        self.db.parent.mkdir()
        if self._start.exists():
            shutil.copytree(self._start, self.db)

    def fork(self, before=lambda: None):
        if not (child := os.fork()):
            before()
            os._exit(run_command(*self.words).status)
        return child

    def state(self):
        """The manifest has every file's checksum."""
        if not self.db.exists():
            return None
        database = Database.open(self.db)
        database.verify()
        return database.fingerprint

    def check_and_finish(self):
        """Whether the command had taken effect. Repeating it leaves no trace of the first try."""
        state = self.state()
        assert state in (self.old, self.new)
        result = run_command(*self.words)
        assert result.status == 0 or "has no document" in result.stderr
        assert files_in(self.db.parent) == self.files
        return state == self.new


def kill_at_random(folder, corpus, built):
    rng, cases = random.Random(0), [Case(action, folder, corpus, built) for action in ACTIONS]
    kills = 0
    while kills < KILLS:
        case = rng.choice(cases)
        case.reset()
        child = case.fork()
        time.sleep(rng.uniform(0, case.seconds))
        os.kill(child, signal.SIGKILL)
        kills += os.WIFSIGNALED(os.waitpid(child, 0)[1])
        case.check_and_finish()


def kill_after_the_commit(folder, corpus, built):
    def die_at_the_release(event, arguments):
        if event == "os.remove" and str(arguments[0]).endswith(COMMITTING):
            os.kill(os.getpid(), signal.SIGKILL)

    for case in (Case(action, folder, corpus, built) for action in ACTIONS[1:]):
        case.reset()
        child = case.fork(lambda: sys.addaudithook(die_at_the_release))
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        assert case.check_and_finish()


def refuse_writes(folder, corpus, built):
    """Files may grow only so large, which fails a write as a full disk does."""
    for case in (Case(action, folder, corpus, built) for action in ACTIONS):
        for size in (0, 200, 3000):
            case.reset()
            child = case.fork(lambda n=size: resource.setrlimit(resource.RLIMIT_FSIZE, (n, n)))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status in ((2,) if size < 3000 else (0, 2))
            assert case.check_and_finish() == (status == 0)


@pytest.mark.parametrize("trial", [kill_at_random, kill_after_the_commit, refuse_writes])
def test_a_stopped_command_leaves_the_old_database_or_the_new(trial, tmp_path, corpus, database):
    on_ranks(1, trial, tmp_path, corpus, database.path)  # a process that is safe to fork


def test_a_second_start_does_not_repeat_finished_steps(tmp_path, monkeypatch, corpus, database):
    def fail(*_):
        raise MemoryError

    with monkeypatch.context() as patch, suppress(MemoryError):
        patch.setattr(builder, "find_neighbors", fail)
        prepare(Corpus((corpus,)), tmp_path / "db", settings())
    with pytest.raises(RetroError, match="does not exist"):
        Database.open(tmp_path / "db")
    monkeypatch.setattr(builder, "tokenized", fail)
    monkeypatch.setattr("retro.retrieval.index.postings.hash_terms", fail)
    prepare(Corpus((corpus,)), tmp_path / "db", settings())
    assert files_in(tmp_path / "db") == files_in(database.path)


def test_steps_for_other_text_are_thrown_away(tmp_path, monkeypatch, corpus, database):
    with monkeypatch.context() as patch, suppress(ZeroDivisionError):
        patch.setattr(builder, "find_neighbors", lambda *_: 1 / 0)
        prepare(documents(30), tmp_path, settings())
    with pytest.raises(RetroError, match="not a retro database"):
        Database.open(tmp_path)
    prepare(Corpus((corpus,)), tmp_path, settings())
    assert files_in(tmp_path) == files_in(database.path)


def prepare_in_small_steps(*words):
    """How many chunks this rank searched for."""
    searched, search = [], neighbors.Index.search

    def counted(index, queries, *arguments, **options):
        searched.append(len(queries))
        return search(index, queries, *arguments, **options)

    neighbors._TOKENS_PER_STEP, neighbors.Index.search = 256, counted
    assert run_command(*words).status == 0
    return sum(searched)


def test_two_ranks_share_the_work_and_build_the_same_database(corpus, database, tmp_path):
    options = "--vocab-size", 401, "--chunk-size", 8, "--validation-fraction", 0.15
    counts = on_ranks(2, prepare_in_small_steps, "prepare", corpus, "--out", tmp_path, *options)
    assert files_in(tmp_path) == files_in(database.path)
    assert sum(counts) == database.info()["chunks"]
    assert min(counts) > 0.4 * sum(counts)

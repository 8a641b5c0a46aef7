"""Disks that several hosts share. bindfs, like NFS, renames an open file that is deleted."""

import errno
import fcntl
import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

from retro import Database, RetroError
from retro.retrieval import neighbors
from retro.retrieval.build import builder
from retro.storage import committing, delete, empty_trash, locked, locks
from retro.training import RetroModule
from tests.helpers import run_command, succeed
from tests.ranks import on_ranks
from tests.retrieval.databases import contents, prose
from tests.server.servers import client_of, serving
from tests.training.runs import train, train_words, wait_until

SMALL = "--vocab-size", 401, "--chunk-size", 8, "--validation-fraction", 0.15


@contextmanager
def mounted(disk, place, *options):
    for folder in (disk, place):
        folder.mkdir(exist_ok=True)
    command = ["bindfs", "--no-allow-other", *options, disk, place]
    if not shutil.which("bindfs") or subprocess.run(command, check=False).returncode:
        pytest.skip("needs bindfs, and the right to mount")
    try:
        yield place
    finally:
        subprocess.run(["fusermount", "-uz", place], check=True)


@pytest.fixture
def mount(tmp_path):
    with mounted(tmp_path / "disk", tmp_path / "mount") as place:
        yield place


def test_a_folder_in_use_gives_up_its_name_and_is_deleted_later(mount):
    (mount / "a").mkdir()
    with (mount / "a/file").open("w"):
        with pytest.raises(OSError, match="not empty"):
            shutil.rmtree(mount / "a")
        delete(mount / "a")
        assert [path.name[:8] for path in mount.iterdir()] == [".deleted"]
    for _ in range(1000):  # FUSE hears of the closing a moment later
        empty_trash(mount)
    assert not list(mount.iterdir())


def test_an_open_database_lets_go_of_its_files_once_they_are_deleted(mount, database):
    db = Database.open(shutil.copytree(database.path, mount / "db"))
    shutil.rmtree(mount / "db", ignore_errors=True)
    with pytest.raises(RetroError, match="not a retro database"):
        db.refresh()
    wait_until(lambda: shutil.rmtree(db.path, ignore_errors=True) or not db.path.exists(), 120)
    shutil.copytree(database.path, mount / "db")
    assert db.search(prose(0))


def train_and_stop(*words):
    def stop(module, *arguments):
        if module.global_step == 7:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(RetroModule, "on_train_batch_start", stop):
        return run_command(*train_words(*words)).status


def test_the_whole_workflow_runs_under_a_server(mount, corpus, trained, tmp_path):
    db, run = mount / "db", mount / "run"
    succeed("prepare", corpus, "--out", db, *SMALL)
    with serving(trained, str(db)) as url, client_of(url) as client:

        def found(seed):
            reply = client.post("/v1/search", json={"query": prose(seed), "k": 1})
            return reply.json()["data"][0]["document"]

        assert on_ranks(1, train_and_stop, db, run, "--data", corpus) == [143]
        for seed in range(2):
            (mount / f"{seed}.txt").write_text(prose(seed))
            succeed("db", "add", db, mount / f"{seed}.txt")
            assert found(seed) == f"{seed}.txt"
        succeed("db", "remove", db, "0.txt")
        assert "Resuming from" in train(db, run, "--data", corpus).stderr
        succeed("db", "compact", db)
        assert (found(0) != "0.txt", found(1)) == (True, "1.txt")
        train(db, run, "--data", corpus, "--use-current-db", "trainer.max_steps=12")
    succeed("db", "verify", db)
    succeed("convert", run, "--out", mount / "model")
    assert list(db.rglob(".deleted-*"))
    kept = shutil.copytree(db, tmp_path / "kept", ignore=shutil.ignore_patterns(".fuse*"))
    succeed("db", "compact", kept)  # as once the readers have ended
    assert not list(kept.rglob(".deleted-*"))


def work_on_own_host(hosts, corpus):
    os.chdir(hosts[int(os.environ["RANK"])])
    neighbors._TOKENS_PER_STEP = 256
    succeed("prepare", corpus, "--out", "new/db", *SMALL)


def train_on_own_host(hosts, db, corpus):
    os.chdir(hosts[int(os.environ["RANK"])])
    train(db, "runs/run", "--data", corpus, "checkpoint.every_n_steps=1", "trainer.max_steps=4")


def test_ranks_do_not_rely_on_what_their_hosts_remember(tmp_path, corpus, database):
    """Each has a mount of its own, which remembers for ten minutes what was and was not there."""
    disk, stale = tmp_path / "disk", ("-o", "negative_timeout=600,entry_timeout=600")
    with mounted(disk, tmp_path / "a", *stale) as a, mounted(disk, tmp_path / "b", *stale) as b:
        on_ranks(2, work_on_own_host, (a, b), corpus)
        on_ranks(2, train_on_own_host, (a, b), database.path, corpus)
    assert Database.open(disk / "new/db").fingerprint == database.fingerprint
    succeed("generate", disk / "runs/run/checkpoints/step-00000004", "--prompt", "a")


def test_files_that_another_host_has_pinned_are_deleted_once_it_is_done(database, tmp_path):
    db = Database.open(shutil.copytree(database.path, tmp_path / "db"))
    with mock.patch.object(socket, "gethostname", return_value="another"):
        pinned = db.pinned()
    db.remove("00.txt")
    assert "its old files stay on disk" in run_command("db", "compact", db.path).stderr
    assert (db.path / "segments/000000/tokens.npy").exists()
    del pinned
    db.compact()
    assert not (db.path / "segments/000000").exists()


def test_a_lock_is_on_a_regular_file_that_is_open_for_writing(tmp_path, monkeypatch):
    seen = []

    def note(descriptor, _):
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        seen.append((os.path.isfile(f"/proc/self/fd/{descriptor}"), access))

    monkeypatch.setattr(fcntl, "flock", note)
    with locked(tmp_path):
        assert seen == [(True, os.O_RDWR)]


@pytest.mark.parametrize(
    "lock", [lambda *_: None, mock.Mock(side_effect=OSError(errno.ENOSYS, ""))]
)
@pytest.mark.parametrize("moment", ["find_neighbors", "build_shard"])
def test_without_locks_the_slower_edit_is_refused(database, tmp_path, monkeypatch, lock, moment):
    db = Database.open(shutil.copytree(database.path, tmp_path / "db"))
    step = getattr(builder, moment)

    def edit_from_another_host(*arguments):
        monkeypatch.setattr(builder, moment, step)
        Database.open(db.path).remove("00.txt")
        step(*arguments)

    monkeypatch.setattr(fcntl, "flock", lock)
    monkeypatch.setattr(builder, moment, edit_from_another_host)
    with pytest.raises(RetroError, match="another process changed"):
        db.add({"new": prose(0)})
    db.verify()
    db.add({"new": prose(0)})
    assert {"new", "00.txt"} & contents(db).keys() == {"new"}


def test_a_commit_waits_for_another_hosts_and_is_then_refused(database, tmp_path, monkeypatch):
    db = Database.open(shutil.copytree(database.path, tmp_path / "db"))
    another = Database.open(shutil.copytree(database.path, tmp_path / "another"))
    another.remove("00.txt")
    with ExitStack() as claim:

        def finish_its_commit(_):
            shutil.copy(another.path / "database.json", db.path)
            claim.close()

        with mock.patch.object(socket, "gethostname", return_value="another"):
            claim.enter_context(committing(db.path))
        monkeypatch.setattr(locks, "time", mock.Mock(sleep=finish_its_commit, monotonic=int))
        with pytest.raises(RetroError, match="another process changed"):
            db.remove("01.txt")
    assert {"00.txt", "01.txt"} & contents(db).keys() == {"01.txt"}


def test_a_host_that_was_killed_in_a_commit_blocks_none_for_long(database, tmp_path, monkeypatch):
    db = Database.open(shutil.copytree(database.path, tmp_path / "db"))
    (db.path / ".committing").write_text("another")
    monkeypatch.setattr(locks, "_COMMIT_SECONDS", 0.05)
    assert db.remove("01.txt") == {"removed": 1}

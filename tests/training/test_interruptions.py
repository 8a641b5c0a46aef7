"""Runs that are killed, terminated or damaged, and then started again."""

import os
import random
import resource
import shutil
import signal
import sys
import time
from unittest import mock

import pytest

from retro.checkpoint import training_state
from retro.training import RetroModule
from tests.helpers import edit_json, files_in, run_command
from tests.ranks import Ranks, on_ranks
from tests.training.runs import assert_same_outcome, train, train_words, wait_until
from tests.training.test_blending import blend_of

DROPOUT = ("model.dropout=0.1", "model.attention_dropout=0.1", "data.micro_batch_size=1")
BRIEF = ("checkpoint.every_n_steps=1", "trainer.max_steps=6", "trainer.limit_val_batches=0")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def train_and_die_saving(step, *words):
    """The last rank is killed halfway through its file of that step's checkpoint."""
    write = training_state.write_file

    def write_half(path, tensors, metadata):
        write(path, tensors, metadata)
        is_last = path.name == f"rank-{int(os.environ['WORLD_SIZE']) - 1:05d}.safetensors"
        if is_last and any(x == step for key, x in tensors.items() if key.endswith("/step")):
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(training_state, "write_file", write_half):
        train(*words)


def train_both(db, whole, killed, *overrides):
    resumed = train(db, killed, *overrides)
    train(db, whole, *overrides)
    return resumed.stderr


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (2, ("parallel.pipeline=2",)),
        (2, ("parallel.shard_weights=true", "BLEND")),
        # Sums over more than two replicas depend on their order.
        (4, ("parallel.context=2",)),
    ],
)
def test_a_killed_run_ends_with_the_same_bits(count, layout, database, corpus, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    overrides = (*DROPOUT, *BRIEF, *layout)
    if "BLEND" in layout:
        parts = zip((database.path, corpus / "0*", corpus / "1*"), (70, 20, 10), strict=True)
        overrides = (*overrides[:-1], blend_of(*parts))
    with pytest.raises(EOFError):
        on_ranks(count, train_and_die_saving, 2, database.path, killed, *overrides)
    assert names_in(killed / "checkpoints") == ["step-00000001"]

    if count == 2:
        ranks = Ranks(count, train, database.path, killed, *overrides)
        wait_until((killed / "checkpoints/step-00000002").exists)
        time.sleep(random.Random(0).uniform(0, 0.2))
        ranks.kill()
    said, *_ = on_ranks(count, train_both, database.path, whole, killed, *overrides)
    assert "Resuming from" in said
    assert_same_outcome(killed, whole, tolerance=0)


def train_until_terminated(signals, *words):
    """Only the last rank is told, and in the middle of the fourth step."""

    def terminate(module, batch, number):
        if module.trainer.global_rank == module.trainer.world_size - 1 and number == 7:
            for sent in signals:
                signal.raise_signal(sent)

    with mock.patch.object(RetroModule, "on_train_batch_start", terminate):
        return run_command(*train_words(*words, "checkpoint.every_n_steps=100"))


@pytest.mark.parametrize(
    ("count", "size", "sent"),
    [(1, 2, signal.SIGTERM), (2, 1, signal.SIGTERM), (1, 2, signal.SIGINT)],
)
def test_a_signal_finishes_the_step_and_saves(count, size, sent, plain, database, tmp_path):
    words = database.path, tmp_path / "run", f"data.micro_batch_size={size}"
    result = on_ranks(count, train_until_terminated, [sent], *words)[0]
    assert result.status == 128 + sent
    assert "Stopped at step 4; run it again to resume" in result.stderr
    assert names_in(tmp_path / "run/checkpoints") == ["step-00000004"]
    assert "Resuming from" in train(*words).stderr
    assert_same_outcome(tmp_path / "run", plain)


@pytest.mark.parametrize(("count", "size"), [(1, 2), (2, 1)])
def test_a_signal_in_the_last_step_stops_the_caller_once_the_model_is_saved(
    count, size, database, tmp_path
):
    words = database.path, tmp_path, f"data.micro_batch_size={size}", "trainer.max_steps=4"
    result = on_ranks(count, train_until_terminated, [signal.SIGTERM], *words)[0]
    assert result.status == 143
    assert "after 4 steps" in result.stderr


def test_without_checkpoints_a_signal_promises_no_resuming(database, tmp_path):
    words = database.path, tmp_path, "data.micro_batch_size=2", "trainer.enable_checkpointing=false"
    (result,) = on_ranks(1, train_until_terminated, [signal.SIGINT], *words)
    assert "Stopped at step 4; checkpoints are switched off" in result.stderr


def test_a_second_ctrl_c_stops_at_once(database, tmp_path):
    words = database.path, tmp_path / "run", "data.micro_batch_size=2"
    (result,) = on_ranks(1, train_until_terminated, [signal.SIGINT] * 2, *words)
    assert (result.status, names_in(tmp_path / "run/checkpoints")) == (130, [])


def train_on_a_full_disk(*words):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    return run_command(*train_words(*words))


def test_a_full_disk_is_one_line_and_leaves_no_part_of_a_checkpoint(database, tmp_path):
    (result,) = on_ranks(1, train_on_a_full_disk, database.path, tmp_path)
    result.assert_refused("cannot write", "free disk space")
    assert not list(tmp_path.rglob("*.partial"))


def train_with_one_full_disk(*words):
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    return run_command(*train_words(*words))


def test_all_ranks_report_the_write_that_failed_on_one(database, tmp_path):
    for result in Ranks(2, train_with_one_full_disk, database.path, tmp_path).results(60):
        result.assert_refused("cannot write", "rank-00001")
    assert not list(tmp_path.rglob("*.partial"))


def train_and_terminate_in_the_sanity_check(*words):
    def terminate(module, *arguments):
        if module.trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch.object(RetroModule, "on_validation_batch_start", terminate):
        return run_command(*train_words(*words, "trainer.num_sanity_val_steps=2"))


def test_sigterm_before_the_first_step_stops_all_ranks(database, tmp_path):
    words = database.path, tmp_path / "run", "parallel.tensor=2"
    results = Ranks(2, train_and_terminate_in_the_sanity_check, *words).results(120)
    assert [result.status for result in results] == [143, 0]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


WEIGHTS, MANIFEST = "rank-00000.safetensors", "checkpoint.json"


@pytest.mark.parametrize(
    ("file", "spoil"),
    [
        (WEIGHTS, flip_a_bit),
        (WEIGHTS, os.unlink),
        (MANIFEST, lambda path: os.truncate(path, 40)),
        (MANIFEST, lambda path: edit_json(path, files={})),
        (MANIFEST, os.unlink),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_passed_over(file, spoil, plain, database, tmp_path):
    run = shutil.copytree(plain, tmp_path / "run")
    spoil(run / "checkpoints/step-00000010" / file)
    spoilt = files_in(run / "checkpoints/step-00000010")
    said = train(database.path, run).stderr
    assert f"step-00000010 is damaged ({file}" in said
    assert f"Resuming from {run}/checkpoints/step-00000009" in said
    assert files_in(run / "damaged/step-00000010.1") == spoilt
    assert names_in(run / "checkpoints") == names_in(plain / "checkpoints")
    assert_same_outcome(run, plain, tolerance=0)


def test_with_no_sound_checkpoint_nothing_is_touched(plain, database, tmp_path):
    run = shutil.copytree(plain, tmp_path / "run")
    for checkpoint in (run / "checkpoints").iterdir():
        flip_a_bit(checkpoint / WEIGHTS)
    before = files_in(run)
    run_command(*train_words(database.path, run)).assert_refused("step-00000010 is damaged")
    assert files_in(run) == before


def train_and_fail_on_one_rank(log, *words):
    def fail(module, *arguments):
        return 1 / (module.trainer.global_rank - 1)

    with mock.patch.object(RetroModule, "on_train_batch_start", fail):
        sys.stderr = log.open("a")
        train(*words)


def test_an_error_on_one_rank_is_shown_and_ends_all(database, tmp_path):
    words = database.path, tmp_path / "run", "parallel.pipeline=2"
    ranks = Ranks(2, train_and_fail_on_one_rank, tmp_path / "log", *words)
    try:
        wait_until(lambda: [process.exitcode for process in ranks.processes] == [1, 1], 120)
    finally:
        ranks.kill()
    assert "ZeroDivisionError" in (tmp_path / "log").read_text()

"""Ranks that training and torchrun start, as whole new processes."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.helpers import ROOT, run_command
from tests.ranks import free_port
from tests.training.runs import curve, train, train_words, wait_until

ENDLESS = ("trainer.max_steps=100000", "optimizer.decay=constant", "checkpoint.keep=1000")

# Runs its command once for each of two nodes, and writes down how each ended.
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
for node in 0 1; do
    (
        SLURM_NODEID=$node "$@" &
        echo $! > "$FOLDER/$node.pid"
        wait $!
        echo $? > "$FOLDER/$node.status"
    ) &
done
wait
"""


@contextmanager
def started(command, log, **options):
    with log.open("w") as file:
        words = list(map(str, command))
        process = subprocess.Popen(words, stderr=file, start_new_session=True, **options)
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            print(log.read_text())


def wait_for_three_steps(process, run):
    wait_until(lambda: process.poll() is not None or (run / "checkpoints/step-00000003").exists())
    assert process.poll() is None


def children_of(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def assert_trained_one_model(run, database, folder):
    train(database.path, folder / "alone", *ENDLESS[1:], "trainer.max_steps=4")
    torch.testing.assert_close(curve(run)[:3], curve(folder / "alone")[:3], atol=1e-4, rtol=0)
    assert len(list(run.glob("checkpoints/step-00000003/rank-*"))) == 2


def test_workers_train_and_stop_on_sigterm(database, tmp_path, monkeypatch):
    # As in a SLURM job of one task, to which NVIDIA's containers give a rank.
    for name in ("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "WORLD_SIZE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("LOCAL_RANK", "0")
    run, layout = tmp_path / "run", ("trainer.devices=2", "parallel.pipeline=2")
    command = [sys.executable, "-m", "retro", *train_words(database.path, run, *ENDLESS, *layout)]
    with started(command, tmp_path / "log") as process:
        wait_for_three_steps(process, run)
        process.terminate()
        assert process.wait(120) == 143
    last = int(curve(run)[-1]["step"])
    assert (run / f"checkpoints/step-{last:08d}").exists()
    assert (tmp_path / "log").read_text().count(f"Stopped at step {last};") == 1
    assert_trained_one_model(run, database, tmp_path)


def test_nodes_without_a_launcher_are_refused(database, tmp_path):
    words = train_words(database.path, tmp_path / "run", "trainer.num_nodes=2")
    run_command(*words).assert_refused("torchrun")


def test_devices_that_are_not_sruns_tasks_are_refused(database, tmp_path, monkeypatch):
    tasks = {"NTASKS": "4", "NTASKS_PER_NODE": "4", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in tasks.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    words = train_words(database.path, tmp_path / "run", "trainer.devices=2")
    run_command(*words).assert_refused("--ntasks-per-node=4")


def test_the_slurm_script_trains_on_two_nodes_and_a_killed_rank_ends_both(database, tmp_path):
    for name, text in {"srun": SRUN, "scontrol": "#!/bin/sh\necho 127.0.0.1 127.0.0.1\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "FOLDER": str(tmp_path),
        "MASTER_PORT": str(free_port()),
        "PET_LOCAL_ADDR": "127.0.0.1",
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"), "2"),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_GPUS_ON_NODE", "SLURM_CPUS_ON_NODE"), "1"),
    }
    run = tmp_path / "run"
    words = train_words(database.path, run, *ENDLESS, "parallel.context=2")[1:]
    script = ROOT / "examples/train_on_slurm.sh"
    with started(["bash", script, *words], tmp_path / "log", env=environment) as process:
        wait_for_three_steps(process, run)
        (rank,) = children_of(int((tmp_path / "1.pid").read_text()))
        os.kill(rank, signal.SIGKILL)
        process.wait(60)
    assert [int((tmp_path / f"{node}.status").read_text()) for node in (0, 1)] == [1, 1]
    assert_trained_one_model(run, database, tmp_path)

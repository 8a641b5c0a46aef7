"""Measure how long a checkpoint stops training, for a model of about 160M parameters.

    python benchmarks/saving.py DB [OVERRIDE ...]

The *pause* is the time between two steps with a save between them. On a CPU, a thread that writes
also slows the steps that follow. The *loss* includes that: it is how much longer the steps between
two saves take than as many steps with no save, which the run begins with.
"""

import itertools
import statistics
import sys
import tempfile
import time
from unittest import mock

import retro
from retro.training import RetroModule

INTERVAL, SAVES = 12, 4
RUN = (
    *("model=paper_172m", "model.num_layers=15", "data.sequence_length=128"),
    *("data.global_batch_size=1", f"checkpoint.every_n_steps={INTERVAL}", "checkpoint.keep=1"),
    *(f"trainer.max_steps={INTERVAL * (SAVES + 1)}", "trainer.limit_val_batches=0"),
    "trainer.enable_progress_bar=false",
)


def measure(db: str, *overrides: str) -> None:
    """Train, and print the pause and the loss of each save."""
    starts, ends, end_step = [], [], RetroModule.on_train_batch_end

    def note_end(module, *arguments):
        end_step(module, *arguments)
        ends.append(time.perf_counter())

    def note_start(*_):  # which Lightning calls after the callback that saves
        starts.append(time.perf_counter())

    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        mock.patch.object(RetroModule, "on_train_batch_start", note_start),
        mock.patch.object(RetroModule, "on_train_batch_end", note_end),
    ):
        retro.train(db, f"{folder}/run", overrides=[*RUN, *overrides])
    step = statistics.median(b - a for a, b in itertools.pairwise(ends[1:INTERVAL]))
    saves = range(INTERVAL, len(ends), INTERVAL)
    pauses = [starts[x] - ends[x - 1] for x in saves]
    losses = [ends[x + INTERVAL - 1] - ends[x - 1] - INTERVAL * step for x in saves]
    print(f"{retro.plan(db, overrides=RUN).parameters:,} parameters, {step:.2f} s for a step")
    for name, seconds in (("Pause", pauses), ("Loss", losses)):
        each = ", ".join(f"{x:.2f}" for x in seconds)
        print(f"{name}: {statistics.mean(seconds):.2f} s on average ({each})")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    measure(*sys.argv[1:])

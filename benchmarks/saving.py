"""Measure how long a checkpoint stops training, for a model of about 160M parameters.

    python benchmarks/saving.py DB [OVERRIDE ...]

The *pause* is the time between two steps with a save between them. On a CPU, a thread that writes
also slows the steps that follow. The *loss* includes that: it is how much longer the run takes than
one without checkpoints, divided by the number of saves.
"""

import statistics
import sys
import tempfile
import time
from unittest import mock

import retro
from retro.training import RetroModule

INTERVAL, SAVES = 12, 4
RUN = (
    *("model=paper_172m", "data.sequence_length=128"),
    *("data.global_batch_size=1", f"checkpoint.every_n_steps={INTERVAL}", "checkpoint.keep=1"),
    *(f"trainer.max_steps={INTERVAL * (SAVES + 1)}", "trainer.limit_val_batches=0"),
    "trainer.enable_progress_bar=false",
)


def step_times(db: str, *overrides: str) -> tuple[list[float], list[float]]:
    """Train, and return when each step started and ended."""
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
    return starts, ends


def measure(db: str, *overrides: str) -> None:
    """Print the pause and the loss of a save. The first step, which warms up, is left out."""
    _, plain_ends = step_times(db, *overrides, "trainer.enable_checkpointing=false")
    starts, ends = step_times(db, *overrides)
    plain_seconds = plain_ends[-1] - plain_ends[0]
    pauses = [starts[x] - ends[x - 1] for x in range(INTERVAL, len(ends), INTERVAL)]
    parameters, step = retro.plan(db, overrides=RUN).parameters, plain_seconds / (len(ends) - 1)
    each = ", ".join(f"{x:.2f}" for x in pauses)
    print(f"{parameters:,} parameters, {step:.2f} s for a step")
    print(f"Pause: {statistics.mean(pauses):.2f} s on average ({each})")
    print(f"Loss: {(ends[-1] - ends[0] - plain_seconds) / SAVES:.2f} s on average")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    measure(*sys.argv[1:])

"""Time `retro train model=benchmark` and its peers in alternation, at one shape.

Our figure is the command's own: wall clock, with data loading, clipping and logging, on real text,
and counting only the tokens that are not padding. A peer's is a bare step on random tokens.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from retro.config import DatabaseConfig
from retro.data.corpus import standard_library
from retro.ops.hardware import best_precision
from retro.retrieval.prepare import prepare

PEERS = ("nemo", "retro-pytorch")
WARM_UP_STEPS = 2
# What `retro train` sets for itself.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


def output_of(command: list[str], environment: dict[str, str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def time_ours(db: Path, precision: str, steps: int, compiled: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        command = [sys.executable, "-m", "retro", "train", f"--db={db}", f"--out={run}"]
        command += [
            "model=benchmark",
            f"compile={compiled}",
            "trainer.accelerator=cpu",
            f"trainer.precision={precision}",
            f"trainer.max_steps={WARM_UP_STEPS + steps}",
            "trainer.log_every_n_steps=1",
            "trainer.limit_val_batches=0",
        ]
        output_of(command, {})
        rows = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    return statistics.median(float(row["tokens_per_second"]) for row in rows[WARM_UP_STEPS:])


def time_peer(venv: Path, peer: str, precision: str, steps: int, tuned: bool) -> float:
    command = [str(venv / "bin/python"), str(Path(__file__).parent / "peers/run.py"), peer, "train"]
    command += [f"--dtype={'fp32' if precision == '32' else precision}", f"--steps={steps}"]
    result = json.loads(output_of(command, TUNED_ALLOCATOR if tuned else {}).splitlines()[-1])
    return float(result["tokens_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="made by peers/setup.sh")
    parser.add_argument("--precision", choices=["32", "bf16"], help="default: the faster here")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6, help="timed steps in each round")
    arguments = parser.parse_args()
    precision = arguments.precision or best_precision(torch.device("cpu"))

    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "db")
        prepare(standard_library(), db, DatabaseConfig(vocab_size=8192, chunk_size=64))
        ours = partial(time_ours, db, precision, arguments.steps)
        entrants: dict[str, Callable[[], float]] = {
            "retro": partial(ours, compiled=False),
            "retro, compile=true": partial(ours, compiled=True),
        }
        for peer in PEERS:
            theirs = partial(time_peer, arguments.peers, peer, precision, arguments.steps)
            entrants[peer] = partial(theirs, tuned=False)
            entrants[f"{peer}, tuned allocator"] = partial(theirs, tuned=True)
        speeds: dict[str, list[float]] = {name: [] for name in entrants}
        for number in range(1, arguments.rounds + 1):
            for name, measure in entrants.items():
                speeds[name].append(measure())
                print(f"round {number}: {name}: {speeds[name][-1]:,.0f}", file=sys.stderr)

    medians = {name: statistics.median(values) for name, values in speeds.items()}
    as_shipped = max(medians[peer] for peer in PEERS)
    tuned = max(medians[f"{peer}, tuned allocator"] for peer in PEERS)
    print(f"| Precision {precision} | Tokens/s | Range | To the faster peer | To it, tuned |")
    print("|---|---|---|---|---|")
    for name, median in medians.items():
        spread = f"{min(speeds[name]):,.0f} to {max(speeds[name]):,.0f}"
        ratios = f"{median / as_shipped:.2f} | {median / tuned:.2f}"
        print(f"| {name} | {median:,.0f} | {spread} | {ratios} |")


if __name__ == "__main__":
    main()

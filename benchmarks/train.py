"""Time `retro train model=benchmark` and its peers in alternation, at one shape.

Our figure is the command's own: wall clock, with data loading, clipping and logging, on real text,
and counting only the tokens that are not padding. A peer's is a bare step on random tokens.
"""

import argparse
import csv
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from rounds import PEER_BASELINES, Entrants, compare, output_of, peer_entrants

from retro.config import DatabaseConfig
from retro.data.corpus import standard_library
from retro.ops.hardware import best_precision
from retro.retrieval.prepare import prepare

WARM_UP_STEPS = 2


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
        output_of(command)
        rows = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    return statistics.median(float(row["tokens_per_second"]) for row in rows[WARM_UP_STEPS:])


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
        entrants: Entrants = {
            "retro": partial(ours, compiled=False),
            "retro, compile=true": partial(ours, compiled=True),
            **peer_entrants(arguments.peers, "train", precision, arguments.steps),
        }
        compare(f"Precision {precision}", entrants, arguments.rounds, PEER_BASELINES)


if __name__ == "__main__":
    main()

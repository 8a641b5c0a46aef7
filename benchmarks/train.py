"""The speed and memory of `retro train model=benchmark` and of its peers, at one shape.

Our speed is the command's own: wall clock, with data loading, clipping and logging, on real text,
and counting only the tokens that are not padding. A peer's is a bare step on random tokens.
"""

import importlib
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from bench import Bench
from other_retros import PEERS, SPEED_COLUMNS, TUNED_PEERS, peer_entrants
from peak import measure_peak
from peers.resident import memory_since, peak_mib
from results import Column, Figures, Table, ratio
from rounds import Entrants, alternate, in_new_process

WARM_UP_STEPS, TIMED_STEPS = 2, 6


def flops_per_token() -> int:
    """Count a token's FLOPs, 105 million: one forward pass, and twice as many backwards."""
    width, vocabulary, length, chunk = 256, 8192, 1024, 64
    neighbor_tokens = 4  # for each token of the text

    def layer(keys: int) -> int:
        return 12 * width**2 + 2 * keys * width

    def cross_attention(queries: int, read: int, keys: int) -> int:
        return 2 * (queries + read) * width**2 + 2 * queries * keys * width

    decoder = 6 * layer(length // 2) + 2 * cross_attention(
        1, neighbor_tokens, neighbor_tokens * chunk
    )
    encoder = 2 * neighbor_tokens * layer(2 * chunk) + cross_attention(neighbor_tokens, 1, chunk)
    return 6 * (decoder + encoder + vocabulary * width)


def train_here(db: str, precision: str, steps: int, *overrides: str) -> Figures:
    """Run the whole command in this process, which must be a new one."""
    from retro.cli.main import main
    from retro.process import importing

    with importing():  # these bring Hydra, Lightning and megatron-core
        importlib.import_module("retro.cli.train")
        importlib.import_module("retro.training.run")
        from retro.checkpoint.run_folder import read_metrics

    imports = peak_mib()
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        sys.argv = [
            *("retro", "train", f"--db={db}", f"--out={run}", "model=benchmark", *overrides),
            "trainer.accelerator=cpu",
            f"trainer.precision={precision}",
            f"trainer.max_steps={WARM_UP_STEPS + steps}",
            "trainer.log_every_n_steps=1",
            "trainer.limit_val_batches=0",
        ]
        main()
        rows = read_metrics(run / "metrics.csv")[WARM_UP_STEPS:]
    speed = statistics.median(row["tokens_per_second"] for row in rows)
    return {"speed": speed, **memory_since(imports)}


def section(bench: Bench) -> list[Table]:
    """Train with each implementation in turn, and return the tables of speed and memory."""
    ours = partial(in_new_process, train_here, bench.db, bench.precision, TIMED_STEPS)
    entrants: Entrants = {
        "peak": partial(measure_peak, bench.precision),
        "retro": partial(ours, "compile=false"),
        "retro, compile=true": partial(ours, "compile=true"),
        **peer_entrants(bench, "train", TIMED_STEPS),
    }
    samples = alternate(entrants, bench.rounds)
    peaks, flops = samples.pop("peak")["gigaflops"], flops_per_token()
    for row in samples.values():
        row["share"] = [x * flops / (1e9 * y) for x, y in zip(row["speed"], peaks, strict=True)]
    speed = [*SPEED_COLUMNS, Column("Share of the peak", "share", ".0%")]
    note = (
        f"A share counts {flops / 1e6:.0f} MFLOP per token, against the peak in the same round: "
        f"{', '.join(f'{x:.0f}' for x in peaks)} GFLOP/s."
    )
    memory = [
        Column("Whole, MiB", "whole"),
        Column("Above imports, MiB", "above_imports"),
        ratio("To the smaller peer", "above_imports", *PEERS, less_is_better=True),
        ratio("To it, tuned", "above_imports", *TUNED_PEERS, less_is_better=True),
    ]
    return [
        Table(f"RETRO training, {bench.dtype}", speed, samples, [note]),
        Table(f"Peak memory in training, {bench.dtype}", memory, samples),
    ]

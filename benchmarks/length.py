"""The peak memory of `retro train model=benchmark`, for short and long sequences."""

from functools import partial

from bench import Bench
from results import Column, Figures, Table, ratio
from rounds import alternate, in_new_process
from train import train_here

TOKENS_PER_STEP, LENGTHS, STEPS = 8192, (1024, 8192), 2


def measure(bench: Bench, length: int) -> Figures:
    """A step is one micro-batch, so all its tokens are in memory together."""
    batch = TOKENS_PER_STEP // length
    sizes = {"sequence_length": length, "global_batch_size": batch, "micro_batch_size": batch}
    overrides = [f"data.{key}={size}" for key, size in sizes.items()]
    return in_new_process(train_here, bench.db, bench.precision, STEPS, *overrides)


def section(bench: Bench) -> list[Table]:
    entrants = {f"{TOKENS_PER_STEP // x} x {x}": partial(measure, bench, x) for x in LENGTHS}
    shortest = next(iter(entrants))
    columns = [
        Column("Whole, MiB", "whole"),
        ratio("Ratio", "whole", shortest),
        Column("Above imports, MiB", "above_imports"),
        ratio("Ratio", "above_imports", shortest),
    ]
    samples = alternate(entrants, rounds=1)  # memory does not drift as speed does
    return [Table(f"Peak memory by sequence length, {bench.dtype}", columns, samples)]

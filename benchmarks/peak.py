"""The machine's matrix-multiply peak, as PyTorch reaches it."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from results import Column, Figures, Table
from rounds import alternate, in_new_process, seconds_of

from retro.ops.hardware import dtype_for

if TYPE_CHECKING:  # importing the model would take longer than measuring
    from bench import Bench

SHAPES = ((1024, 1024, 1024), (2048, 2048, 2048), (8192, 256, 1024), (4096, 1024, 1024))
REPEATS = 5


def gigaflops(precision: str) -> float:
    """Of the single fastest product, over the shapes and both layouts of the second matrix."""
    dtype, best = dtype_for(precision, torch.device("cpu")), 0.0
    for m, k, n in SHAPES:
        x, y, out = (torch.randn(shape, dtype=dtype) for shape in ((m, k), (k, n), (m, n)))
        for laid_out in (y, y.T.contiguous().T):
            multiply = partial(torch.mm, x, laid_out, out=out)
            seconds = min(seconds_of(multiply) for _ in range(REPEATS))
            best = max(best, 2 * m * k * n / seconds / 1e9)
    return best


def measure_peak(precision: str) -> Figures:
    return {"gigaflops": in_new_process(gigaflops, precision, tuned=True)}


def section(bench: "Bench") -> list[Table]:
    samples = alternate({"peak": partial(measure_peak, bench.precision)}, bench.rounds)
    return [Table(f"Matrix products, {bench.dtype}", [Column("GFLOP/s", "gigaflops")], samples)]

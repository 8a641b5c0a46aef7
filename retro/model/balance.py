"""Splitting the layers into pipeline stages of about equal cost."""

import itertools
from collections.abc import Sequence

from retro.config import ParallelConfig


def stage_layers(layout: ParallelConfig, costs: Sequence[float]) -> tuple[int, ...]:
    """Return how many layers each stage has: as `layout` lists them, or else by their `costs`."""
    return layout.stage_layers or balanced_split(costs, layout.stages)


def balanced_split(costs: Sequence[float], stages: int) -> tuple[int, ...]:
    """Cut `costs` into `stages` runs, and return their lengths, none of which is 0.

    The dearest run is as cheap as it can be, then the second dearest, and so on.
    """
    sums = [0, *itertools.accumulate(map(round, costs))]  # whole, so that equal runs tie exactly
    # For the layers before each index: their best split so far, as its sorted costs and lengths.
    best: dict[int, tuple[list[int], tuple[int, ...]]] = {0: ([], ())}
    for stage in range(1, stages + 1):
        best = {
            end: min(
                (sorted([*loads, sums[end] - sums[start]], reverse=True), (*lengths, end - start))
                for start, (loads, lengths) in best.items()
                if start < end
            )
            for end in range(stage, len(costs) - (stages - stage) + 1)
        }
    return best[len(costs)][1]

"""Splitting the layers into pipeline stages of about equal cost."""

import itertools
from collections.abc import Sequence

from retro.config import ParallelConfig

_MICRO_BATCHES_PER_RANK = 4  # as is usual in a step


def stage_layers(layout: ParallelConfig, costs: Sequence[float]) -> tuple[int, ...]:
    """Return how many layers each stage has: as `layout` lists them, or else by their `costs`."""
    if layout.stage_layers:
        return layout.stage_layers
    counts = balanced_split(costs, layout.stages)
    return _balanced_over_ranks(counts, costs, layout.pipeline)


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


def _balanced_over_ranks(
    counts: tuple[int, ...], costs: Sequence[float], ranks: int
) -> tuple[int, ...]:
    """Move single layers between stages for as long as that shortens a step.

    With interleaving, the dearest stages may otherwise fall to the same rank.
    """
    sums = [0, *itertools.accumulate(map(round, costs))]

    def time(counts: tuple[int, ...]) -> int:
        ends = itertools.pairwise([0, *itertools.accumulate(counts)])
        loads = [sums[end] - sums[start] for start, end in ends]
        busiest = max(sum(loads[rank::ranks]) for rank in range(ranks))
        return _MICRO_BATCHES_PER_RANK * busiest + max(loads)  # the last fills the pipeline

    while True:
        moved = [
            tuple(x - (stage == source) + (stage == target) for stage, x in enumerate(counts))
            for source, target in itertools.permutations(range(len(counts)), 2)
            if counts[source] > 1
        ]
        best = min([counts, *moved], key=time)
        if best == counts:
            return counts
        counts = best

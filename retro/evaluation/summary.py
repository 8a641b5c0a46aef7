"""The figures that `retro eval --json` prints, with intervals from resampling documents."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from retro.evaluation.overlap import chunk_overlaps, leakage, leakage_warnings
from retro.evaluation.scores import CONDITIONS, Scores
from retro.evaluation.sweeps import Sweeps
from retro.store.arrays import Array

ALPHAS = (0.125, 0.25, 0.5, 0.75, 1.0)
_RESAMPLES = 1000
_GAINS = {"gain": "random", "gain_over_baseline": "baseline"}


def summarize(
    scores: Scores, baseline: Scores | None = None, sweeps: Sweeps | None = None
) -> dict[str, Any]:
    """Return the figures of `scores`, which must have the readings of `sweeps`.

    A `baseline` counts with its real neighbours.
    """
    if baseline and baseline.has_first_tokens != scores.has_first_tokens:
        scores, baseline = scores.without_first_tokens(), baseline.without_first_tokens()
    store = scores.table.text
    sizes = (np.array(store.tokenizer.byte_lengths())[scores.tokens] * scores.is_scored).sum(axis=1)
    by_token = scores.losses | ({"baseline": baseline.losses["retrieval"]} if baseline else {})
    nats = {name: x.sum(axis=1, dtype=np.float64) for name, x in by_token.items()}
    compared = {name: nats[name] for name in (*CONDITIONS, "baseline") if name in nats}
    count, size = int(scores.is_scored.sum()), int(sizes.sum())
    overlaps = chunk_overlaps(scores.table)
    documents = np.unique(scores.documents, return_inverse=True)[1]

    def overall(name: str) -> dict[str, float | None]:
        nll = float(nats[name].sum())
        return {
            "loss": nll / count,
            "perplexity": math.exp(nll / count),
            "bits_per_byte": nll / math.log(2) / size if size else None,
        }

    def at_most(alpha: float) -> dict[str, Any]:
        kept = overlaps <= alpha
        columns = {"bytes": sizes, "tokens": scores.is_scored.sum(axis=1), **compared}
        totals = {name: np.bincount(documents, x * kept) for name, x in columns.items()}
        return {"alpha": alpha, "chunk_fraction": float(kept.mean()), **estimates(totals)}

    leaks = leakage(scores.table, overlaps)
    return {
        **{name: overall(name) for name in compared},
        "by_overlap": [at_most(alpha) for alpha in ALPHAS],
        **{
            key: [{**point.setting, **overall(point.name)} for point in points]
            for key, points in (sweeps or {}).items()
        },
        "leakage": leaks,
        "warnings": leakage_warnings(leaks) + _window_warnings(scores, baseline),
        "documents": store.num_present,
        "tokens": count,
        "bytes": size,
        "sequence_length": scores.sequence_length,
        "stride": scores.stride,
        "retrieved": scores.config.retrieves and scores.table.has_neighbors,
        "precision": scores.precision,
        **({"baseline_precision": baseline.precision} if baseline else {}),
    }


def _window_warnings(scores: Scores, baseline: Scores | None) -> list[str]:
    if not baseline or baseline.sequence_length == scores.sequence_length:
        return []
    return [
        f"The baseline was scored in windows of {baseline.sequence_length} tokens and the model in "
        f"windows of {scores.sequence_length}, which also moves the gain. Score both at one "
        "sequence length."
    ]


def estimates(totals: Mapping[str, Array]) -> dict[str, Any]:
    """Bits per byte and gains, from each document's `bytes`, `tokens` and losses in nats.

    All figures see the same resamples, so a gain's interval is that of a paired comparison.
    """
    table = np.stack(list(totals.values()), axis=1)
    table = table[totals["tokens"] > 0]
    count, rng = len(table), np.random.default_rng(0)
    sums = [table.sum(axis=0)]
    if count > 1:
        draws = (rng.integers(count, size=count) for _ in range(_RESAMPLES))
        sums += [np.bincount(drawn, minlength=count) @ table for drawn in draws]
    nats = dict(zip(totals, np.transpose(sums), strict=True))
    size, _ = nats.pop("bytes"), nats.pop("tokens")
    with np.errstate(divide="ignore", invalid="ignore"):
        figures = {name: x / math.log(2) / size for name, x in nats.items()}
        figures |= {
            name: 1 - nats["retrieval"] / nats[x] for name, x in _GAINS.items() if x in nats
        }

    def interval(resampled: Array) -> list[float] | None:
        finite = resampled[np.isfinite(resampled)]
        return np.percentile(finite, [2.5, 97.5]).tolist() if len(finite) else None

    return {
        **{name: float(x[0]) if np.isfinite(x[0]) else None for name, x in figures.items()},
        "intervals": {name: interval(x[1:]) for name, x in figures.items()},
    }

"""The figures that `retro eval --json` prints, with intervals from resampling documents."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from retro.evaluation.intervals import RESAMPLES
from retro.evaluation.overlap import chunk_overlaps, leakage, leakage_warnings
from retro.evaluation.rivals import with_suffix_counts
from retro.evaluation.scores import CONDITIONS, Scores
from retro.evaluation.sweeps import Sweeps
from retro.store.arrays import Array

_ALPHAS = (0.125, 0.25, 0.5, 0.75, 1.0)  # the thresholds on a chunk's overlap
_BASELINES = ("baseline", "baseline_with_suffixes")
# What each gain is measured against.
_GAINS = {"gain": "random", **{f"gain_over_{name}": name for name in _BASELINES}}


def summarize(
    scores: Scores,
    baseline: Scores | None = None,
    sweeps: Sweeps | None = None,
    with_passage: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the figures of `scores`, which must include a reading for each point of `sweeps`.

    A `baseline` that retrieves is compared with its real neighbours. `with_passage` is what
    `rivals.with_best_passage` has measured for it.
    """
    if baseline and baseline.has_first_tokens != scores.has_first_tokens:
        scores, baseline = scores.without_first_tokens(), baseline.without_first_tokens()
    store = scores.table.text

    # Each of these has one entry for each chunk.
    token_bytes = np.array(store.tokenizer.byte_lengths())[scores.tokens]
    chunk_bytes = (token_bytes * scores.is_scored).sum(axis=1)
    chunk_tokens = scores.is_scored.sum(axis=1)
    nats = {name: x.sum(axis=1, dtype=np.float64) for name, x in scores.losses.items()}
    if baseline:
        nats["baseline"] = baseline.losses["retrieval"].sum(axis=1, dtype=np.float64)
        nats["baseline_with_suffixes"] = with_suffix_counts(baseline).sum(axis=1)
    overlaps = chunk_overlaps(scores.table)
    _, documents = np.unique(scores.documents, return_inverse=True)

    compared = {name: nats[name] for name in (*CONDITIONS, *_BASELINES) if name in nats}
    num_tokens, num_bytes = int(chunk_tokens.sum()), int(chunk_bytes.sum())

    def overall(name: str, change: float = 0.0) -> dict[str, float | None]:
        nll = float(nats[name].sum()) + change * num_tokens
        return {
            "loss": nll / num_tokens,
            "perplexity": math.exp(nll / num_tokens),
            "bits_per_byte": nll / math.log(2) / num_bytes if num_bytes else None,
        }

    def with_overlap_at_most(alpha: float) -> dict[str, Any]:
        kept = overlaps <= alpha
        columns = {"bytes": chunk_bytes, "tokens": chunk_tokens, **compared}
        by_document = {name: np.bincount(documents, x * kept) for name, x in columns.items()}
        return {"alpha": alpha, "chunk_fraction": float(kept.mean()), **estimates(by_document)}

    summary: dict[str, Any] = {name: overall(name) for name in compared}
    if with_passage:
        change, margin = with_passage["change"], with_passage["margin"]
        ends = [overall("baseline", change + x)["perplexity"] for x in (-margin, margin)]
        sample = {"perplexity_interval": ends, "sampled_tokens": with_passage["tokens"]}
        summary["baseline_with_passage"] = overall("baseline", change) | sample
    summary["by_overlap"] = [with_overlap_at_most(alpha) for alpha in _ALPHAS]
    for key, points in (sweeps or {}).items():
        summary[key] = [{**point.setting, **overall(point.name)} for point in points]
    leaks = leakage(scores.table, overlaps)
    summary |= {
        "leakage": leaks,
        "warnings": leakage_warnings(leaks) + _window_warnings(scores, baseline),
        "documents": store.num_present,
        "tokens": num_tokens,
        "bytes": num_bytes,
        "sequence_length": scores.sequence_length,
        "stride": scores.stride,
        "retrieved": _has_retrieved(scores),
        "precision": scores.precision,
    }
    if baseline:
        summary["baseline_precision"] = baseline.precision
    return summary


def _has_retrieved(scores: Scores) -> bool:
    config, table = scores.config, scores.table
    if config.suffix_head and (scores.losses["retrieval"] != scores.losses["off"]).any():
        return True
    return config.reads_neighbors and table.has_neighbors


def _window_warnings(scores: Scores, baseline: Scores | None) -> list[str]:
    if not baseline or baseline.sequence_length == scores.sequence_length:
        return []
    return [
        f"The baseline was scored in windows of {baseline.sequence_length} tokens and the model in "
        f"windows of {scores.sequence_length}, which also moves the gain. Score both at one "
        "sequence length."
    ]


def estimates(by_document: Mapping[str, Array]) -> dict[str, Any]:
    """Return bits per byte and gains, with their 95% bootstrap intervals.

    `by_document` has each document's `bytes`, `tokens` and losses in nats. All figures share the
    same resamples, so a gain's interval is that of a paired comparison.
    """
    table = np.stack(list(by_document.values()), axis=1)
    table = table[by_document["tokens"] > 0]
    count, rng = len(table), np.random.default_rng(0)
    sums = [table.sum(axis=0)]  # of the text itself, and then of each resample
    if count > 1:
        draws = (rng.integers(count, size=count) for _ in range(RESAMPLES))
        sums += [np.bincount(drawn, minlength=count) @ table for drawn in draws]
    nats = dict(zip(by_document, np.transpose(sums), strict=True))
    size = nats.pop("bytes")
    del nats["tokens"]
    with np.errstate(divide="ignore", invalid="ignore"):
        figures = {name: x / math.log(2) / size for name, x in nats.items()}
        figures |= {
            name: 1 - nats["retrieval"] / nats[x] for name, x in _GAINS.items() if x in nats
        }

    def interval(resampled: Array) -> list[float] | None:
        finite = resampled[np.isfinite(resampled)]
        if len(finite):
            return np.percentile(finite, [2.5, 97.5]).tolist()
        return None

    return {
        **{name: _finite_or_none(x[0]) for name, x in figures.items()},
        "intervals": {name: interval(x[1:]) for name, x in figures.items()},
    }


def _finite_or_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None

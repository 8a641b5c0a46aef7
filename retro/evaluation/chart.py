"""The geometry of the charts that the report draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

HEIGHT, FULL_WIDTH, HALF_WIDTH = 220, 800, 360
Rows = Sequence[Mapping[str, Any]]
Points = list[tuple[float, float]]

# Run, column of its metrics, label, and style.
_LOSS_CURVES = (
    ("baseline", "train_loss", "", "baseline faint"),
    ("retro", "train_loss", "", "retrieval faint"),
    ("retro", "val_loss_random", "Random neighbours", "random"),
    ("baseline", "val_loss", "Baseline", "baseline"),
    ("retro", "val_loss", "Real neighbours", "retrieval"),
)
_PLAIN_LOSS_CURVES = (
    ("baseline", "train_loss", "", "baseline faint"),
    ("retro", "train_loss", "", "off faint"),
    ("baseline", "val_loss", "Baseline", "baseline"),
    ("retro", "val_loss", "Model", "off"),
)
_PLAIN_LABELS = {"baseline": "Baseline", "off": "Model"}
_LABELS = {
    "off": "Retrieval off",
    "random": "Random neighbours",
    "baseline": "Baseline",
    "retrieval": "Real neighbours",
}
_GAINS = (
    ("gain_over_baseline", "Over the baseline", "baseline"),
    ("gain", "Over random neighbours", "retrieval"),
)


@dataclass(frozen=True)
class Curve:
    label: str
    style: str
    points: Points
    band: Points = field(default_factory=list)  # the outline of its intervals


@dataclass(frozen=True)
class Chart:
    """In a box of `width` by `HEIGHT`."""

    width: int
    title: str
    x_label: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def loss_chart(metrics: Mapping[str, Rows], retrieved: bool) -> Chart | None:
    """Draw the runs' `metrics`, if they hold any loss."""
    curves = [
        Curve(label, style, [(x["step"], x[column]) for x in metrics.get(run, ()) if column in x])
        for run, column, label, style in (_LOSS_CURVES if retrieved else _PLAIN_LOSS_CURVES)
    ]
    last = max((step for curve in curves for step, _ in curve.points), default=1)
    steps = [(step, f"{step:,.0f}") for step in _ticks(0, last, smallest=1)]
    return _laid_out(FULL_WIDTH, "Loss", "step", curves, steps, last)


def overlap_charts(summary: Mapping[str, Any]) -> list[Chart]:
    rows = summary["by_overlap"]

    def curve(name: str, label: str, style: str, is_gain: bool) -> Curve:
        scale = 100 if is_gain else 1
        points = [(x["alpha"], scale * x[name]) for x in rows if x.get(name) is not None]
        spans = [(x["alpha"], span) for x in rows if is_gain and (span := x["intervals"].get(name))]
        lower, upper = ([(alpha, scale * span[side]) for alpha, span in spans] for side in (0, 1))
        return Curve(label, style, points, lower + upper[::-1])

    alphas = [(x["alpha"], f"{x['alpha']:.3g}") for x in rows]
    labels, gains = (_LABELS, _GAINS) if summary["retrieved"] else (_PLAIN_LABELS, _GAINS[:1])
    kinds = {
        "Bits per byte": [curve(name, label, name, False) for name, label in labels.items()],
        "Gain, %": [curve(*gain, True) for gain in gains],
    }
    charts = (_laid_out(HALF_WIDTH, x, "overlap at most", kinds[x], alphas, 1) for x in kinds)
    return list(filter(None, charts))


def sweep_charts(summary: Mapping[str, Any]) -> list[Chart]:
    """The settings grow about geometrically, so they stand at equal distances."""

    def chart(key: str, x_label: str, tick: str) -> Chart | None:
        rows = summary.get(key, [])
        curves = [
            Curve(label, name, [(n, _perplexity(summary, name, x)) for n, x in enumerate(rows)])
            for name, label in _LABELS.items()
            if name in summary
        ]
        ticks = [(float(n), tick.format(**row)) for n, row in enumerate(rows)]
        return _laid_out(HALF_WIDTH, "Perplexity", x_label, curves, ticks, max(1, len(rows) - 1))

    charts = (
        chart("by_neighbors", "neighbours", "{num_neighbors}"),
        chart("by_database", "share of the database", "{fraction:.1%}"),
    )
    return list(filter(None, charts))


def _perplexity(summary: Mapping[str, Any], name: str, row: Mapping[str, Any]) -> float:
    return (row if name == "retrieval" else summary[name])["perplexity"]


def _laid_out(
    width: int,
    title: str,
    x_label: str,
    curves: list[Curve],
    x_ticks: list[tuple[float, str]],
    last: float,
) -> Chart | None:
    values = [value for curve in curves for _, value in curve.points + curve.band]
    if not values or not all(map(math.isfinite, values)):
        return None
    margin = max(0.05 * (max(values) - min(values)), 1e-3 * max(map(abs, values)), 1e-3)
    low, high = min(values) - margin, max(values) + margin

    def x(value: float) -> float:
        return round(value / last * width, 1)

    def y(value: float) -> float:
        return round((high - value) / (high - low) * HEIGHT, 1)

    def placed(points: Points) -> Points:
        return [(x(across), y(up)) for across, up in points]

    return Chart(
        width,
        title,
        x_label,
        [Curve(c.label, c.style, placed(c.points), placed(c.band)) for c in curves if c.points],
        [(x(value), label) for value, label in x_ticks],
        [(y(value), f"{value:g}") for value in _ticks(low, high, smallest=0.001)],
    )


def _ticks(low: float, high: float, smallest: float) -> list[float]:
    """At most eight round numbers from `low` to `high`."""
    spacings = (smallest * digit * 10**power for power in count() for digit in (1, 2, 5))
    spacing = next(spacing for spacing in spacings if (high - low) / spacing < 8)
    return [n * spacing for n in range(-int(-low // spacing), int(high // spacing) + 1)]

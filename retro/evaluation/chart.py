"""The geometry of the charts that the report draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Any

HEIGHT = 220
_PHONE_WIDTH, _CHARACTER_WIDTH = 280, 7.5  # in pixels, of a plot and in its labels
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
    "baseline_with_suffixes": "Baseline with suffix counts",
    "retrieval": "Real neighbours",
}
_GAINS: Sequence[tuple[str, str, str]] = (
    ("gain_over_baseline", "Over the baseline", "baseline"),
    ("gain_over_baseline_with_suffixes", "Over suffix counts", "baseline_with_suffixes"),
    ("gain", "Over random neighbours", "retrieval"),
)


@dataclass(frozen=True)
class Curve:
    """One line of a chart. `style` is its CSS class."""

    label: str
    style: str
    points: Points
    band: Points = field(default_factory=list)  # the outline of its intervals


@dataclass(frozen=True)
class Chart:
    """A chart whose x is a percentage of its width, and whose y is in pixels up to `HEIGHT`.

    So it fills any width without scaling its text.
    """

    title: str
    x_label: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]

    @property
    def is_crowded(self) -> bool:
        """Whether the labels of its x axis would run into each other on a phone."""
        return any(
            (right - left) / 100 * _PHONE_WIDTH < len(first + second) / 2 * _CHARACTER_WIDTH
            for (left, first), (right, second) in pairwise(self.x_ticks)
        )


def loss_chart(metrics: Mapping[str, Rows], retrieved: bool) -> Chart | None:
    """Draw the runs' losses during training, or return None if `metrics` hold none."""
    shown = _LOSS_CURVES if retrieved else _PLAIN_LOSS_CURVES
    curves = []
    for run, column, label, style in shown:
        points = [(row["step"], row[column]) for row in metrics.get(run, ()) if column in row]
        curves.append(Curve(label, style, points))
    last = max((step for curve in curves for step, _ in curve.points), default=1)
    steps = [(step, f"{step:,.0f}") for step in _ticks(0, last, smallest=1)]
    return _laid_out("Loss", "step", curves, steps, last)


def overlap_charts(summary: Mapping[str, Any]) -> list[Chart]:
    """Draw bits per byte, and the gains with their intervals, against the overlap threshold."""
    rows = summary["by_overlap"]
    labels, gains = _LABELS, _GAINS
    if not summary["retrieved"]:
        labels, gains = _PLAIN_LABELS, _GAINS[:1]
    bits = [Curve(label, name, _by_overlap(rows, name)) for name, label in labels.items()]
    percentages = [_gain_curve(rows, name, label, style) for name, label, style in gains]
    ticks = [(row["alpha"], f"{row['alpha']:.3g}") for row in rows]
    charts = (
        _laid_out("Bits per byte", "overlap at most", bits, ticks, 1),
        _laid_out("Gain, %", "overlap at most", percentages, ticks, 1),
    )
    return [chart for chart in charts if chart]


def _by_overlap(rows: Rows, name: str) -> Points:
    return [(row["alpha"], row[name]) for row in rows if row.get(name) is not None]


def _gain_curve(rows: Rows, name: str, label: str, style: str) -> Curve:
    points = [(alpha, 100 * gain) for alpha, gain in _by_overlap(rows, name)]
    lower, upper = [], []
    for row in rows:
        if interval := row["intervals"].get(name):
            lower.append((row["alpha"], 100 * interval[0]))
            upper.append((row["alpha"], 100 * interval[1]))
    return Curve(label, style, points, band=lower + upper[::-1])


def sweep_charts(summary: Mapping[str, Any]) -> list[Chart]:
    """Draw perplexity against the number of neighbours, and against the database's size."""
    charts = (
        _sweep_chart(summary, "by_neighbors", "neighbours", "{num_neighbors}"),
        _sweep_chart(summary, "by_database", "share of the database", "{fraction:.1%}"),
    )
    return [chart for chart in charts if chart]


def _sweep_chart(summary: Mapping[str, Any], key: str, x_label: str, tick: str) -> Chart | None:
    """Draw one sweep. Its settings grow about geometrically, so they are spaced evenly."""
    rows = summary.get(key, [])
    curves = []
    for name, label in _LABELS.items():
        if name in summary:
            # Only real neighbours are swept, so the other conditions are flat lines.
            scores = rows if name == "retrieval" else [summary[name]] * len(rows)
            curves.append(Curve(label, name, [(n, x["perplexity"]) for n, x in enumerate(scores)]))
    ticks = [(float(n), tick.format(**row)) for n, row in enumerate(rows)]
    return _laid_out("Perplexity", x_label, curves, ticks, max(1, len(rows) - 1))


def _laid_out(
    title: str,
    x_label: str,
    curves: list[Curve],
    x_ticks: list[tuple[float, str]],
    x_max: float,
) -> Chart | None:
    """Place the curves and ticks. Return None if there is nothing finite to draw."""
    values = [value for curve in curves for _, value in curve.points + curve.band]
    if not values or not all(map(math.isfinite, values)):
        return None
    margin = max(0.05 * (max(values) - min(values)), 1e-3 * max(map(abs, values)), 1e-3)
    low, high = min(values) - margin, max(values) + margin

    def x(value: float) -> float:
        return round(value / x_max * 100, 2)

    def y(value: float) -> float:
        return round((high - value) / (high - low) * HEIGHT, 1)

    def placed(points: Points) -> Points:
        return [(x(across), y(up)) for across, up in points]

    return Chart(
        title,
        x_label,
        [Curve(c.label, c.style, placed(c.points), placed(c.band)) for c in curves if c.points],
        [(x(value), label) for value, label in x_ticks],
        [(y(value), f"{value:g}") for value in _ticks(low, high, smallest=0.001)],
    )


def _ticks(low: float, high: float, smallest: float) -> list[float]:
    """Return at most eight round numbers from `low` to `high`, at least `smallest` apart."""
    spacings = (smallest * digit * 10**power for power in count() for digit in (1, 2, 5))
    spacing = next(spacing for spacing in spacings if (high - low) / spacing < 8)
    first, last = -int(-low // spacing), int(high // spacing)  # rounded up, and down
    return [n * spacing for n in range(first, last + 1)]

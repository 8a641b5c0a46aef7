"""The geometry of the loss chart, which the report draws as SVG."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

WIDTH, HEIGHT = 800, 260
Rows = Sequence[Mapping[str, float]]

# Run, column of its metrics, label, and style.
_CURVES = (
    ("baseline", "train_loss", "", "baseline faint"),
    ("retro", "train_loss", "", "real faint"),
    ("retro", "val_loss_random", "Random neighbours", "random"),
    ("baseline", "val_loss", "Baseline", "baseline"),
    ("retro", "val_loss", "Real neighbours", "real"),
)


@dataclass(frozen=True)
class Curve:
    label: str
    style: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def loss_chart(metrics: Mapping[str, Rows]) -> Chart | None:
    """Lay out the runs' `metrics` in a box of `WIDTH` by `HEIGHT`, if they hold any loss."""
    series = [
        (label, style, points)
        for run, column, label, style in _CURVES
        if (points := [(row["step"], row[column]) for row in metrics.get(run, ()) if column in row])
    ]
    if not series:
        return None
    steps, losses = zip(*(point for *_, points in series for point in points), strict=True)
    last, low, high = max(steps), min(losses) - 0.05, max(losses) + 0.05

    def x(step: float) -> float:
        return round(step / last * WIDTH, 1)

    def y(loss: float) -> float:
        return round((high - loss) / (high - low) * HEIGHT, 1)

    return Chart(
        [Curve(label, style, [(x(s), y(v)) for s, v in points]) for label, style, points in series],
        [(x(step), f"{step:,.0f}") for step in _ticks(0, last, smallest=1)],
        [(y(loss), f"{loss:g}") for loss in _ticks(low, high, smallest=0.01)],
    )


def _ticks(low: float, high: float, smallest: float) -> list[float]:
    """At most eight round numbers from `low` to `high`."""
    spacings = (smallest * digit * 10**power for power in count() for digit in (1, 2, 5))
    spacing = next(spacing for spacing in spacings if (high - low) / spacing < 8)
    return [n * spacing for n in range(-int(-low // spacing), int(high // spacing) + 1)]

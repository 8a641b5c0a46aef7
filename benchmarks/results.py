"""Tables of measurements: as Markdown, and in a JSON file that keeps every round's figures."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

Figures = dict[str, float]  # of one entrant in one round, by metric
Samples = dict[str, dict[str, list[float]]]  # by entrant and metric, one for each round


@dataclass(frozen=True)
class Column:
    """A metric's median and range; or with `baselines`, its ratio to the best of those rows."""

    heading: str
    metric: str
    format: str = ",.0f"
    baselines: list[str] = field(default_factory=list)
    less_is_better: bool = False


def ratio(heading: str, metric: str, *baselines: str, less_is_better: bool = False) -> Column:
    return Column(heading, metric, ".2f", list(baselines), less_is_better)


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    samples: Samples
    notes: list[str] = field(default_factory=list)

    def median(self, row: str, metric: str) -> float:
        return statistics.median(self.samples[row][metric])

    def cell(self, row: str, column: Column) -> str:
        median = self.median(row, column.metric)
        if column.baselines:
            best = min if column.less_is_better else max
            baseline = best(self.median(name, column.metric) for name in column.baselines)
            return format(median / baseline, column.format)
        values = self.samples[row][column.metric]
        middle, low, high = (format(x, column.format) for x in (median, min(values), max(values)))
        return middle if len(values) == 1 else f"{middle} ({low} to {high})"

    def markdown(self) -> str:
        lines = [
            _line([self.title, *(column.heading for column in self.columns)]),
            "|---" * (1 + len(self.columns)) + "|",
            *(_line([row, *(self.cell(row, x) for x in self.columns)]) for row in self.samples),
        ]
        return "\n\n".join(["\n".join(lines), *self.notes])


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def add_round(samples: Samples, row: str, figures: Figures) -> None:
    for metric, value in figures.items():
        samples.setdefault(row, {}).setdefault(metric, []).append(value)


def read_results(path: Path) -> dict[str, list[Table]]:
    """The tables of each section, or none if there is no file yet."""
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {
        section: [Table(**x | {"columns": [Column(**y) for y in x["columns"]]}) for x in tables]
        for section, tables in stored.items()
    }


def write_section(path: Path, section: str, tables: Sequence[Table]) -> None:
    """Replace one section's tables, and keep the others'."""
    results = read_results(path) | {section: tables}
    path.write_text(json.dumps(results, indent=1, default=asdict) + "\n")

"""The report: one page that needs nothing else."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from retro.evaluation import chart, passage, tables
from retro.evaluation.scores import Scores
from retro.storage import require_replaceable, write_output

_SIGNATURE = "<title>RETRO report</title>"


def require_room_for_report(path: Path, option: str) -> None:
    """Refuse a `path` that holds anything but an earlier report. `option` chose it."""
    require_replaceable(path, _SIGNATURE, option)


def write_report(
    path: Path, summary: dict[str, Any], scores: Scores, metrics: Mapping[str, chart.Rows]
) -> None:
    """Write the page, which calls the models and the database by any `names` in `summary`.

    `metrics` are the rows of `metrics.csv` for the runs "retro" and "baseline", where known.
    """
    helped, hurt = passage.extreme_passages(scores) if summary["retrieved"] else ([], [])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("retro.evaluation", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("report.html").render(
        summary=summary,
        verdict=tables.verdict(summary),
        subjects=tables.subjects(summary),
        score_rows=tables.score_rows(summary),
        overlap_rows=tables.overlap_rows(summary, with_intervals=True),
        sweep_tables=tables.sweep_tables(summary),
        loss_chart=chart.loss_chart(metrics, summary["retrieved"]),
        overlap_charts=chart.overlap_charts(summary),
        sweep_charts=chart.sweep_charts(summary),
        height=chart.HEIGHT,
        passages={"helped": helped, "hurt": hurt},
        num_neighbors=scores.config.num_neighbors,
    )
    write_output(path, page, _SIGNATURE, "the report")

"""The report as Chromium lays it out, on a phone and on a desktop."""

from itertools import combinations

import pytest

from retro.evaluation import tables
from retro.evaluation.report import render_report
from retro.evaluation.scores import score
from retro.evaluation.summary import summarize
from tests.browser import at_both_widths, chromium, needs_chromium, overflowing
from tests.inference.engines import model_for

pytestmark = [needs_chromium, at_both_widths]


@pytest.fixture(scope="module")
def scores(database):
    return score(model_for(database, sequence_length=32), database.tables.of_split("validation"))


@pytest.fixture(scope="module")
def summary(scores):
    """One with every table and chart, and with long names and figures."""
    summary = summarize(scores, baseline=scores)
    figures = summary["retrieval"]
    return summary | {
        "names": {"model": "runs/" + "long" * 30},
        "training_seconds": {"retro": 123456, "baseline": 98765},
        "by_neighbors": [{"num_neighbors": n, **figures} for n in (1, 2, 4, 8, 10)],
        "by_database": [{"fraction": 1 / n, **figures} for n in (64, 16, 4, 2, 1)],
    }


@pytest.fixture(scope="module")
def report(summary, scores):
    rows = [
        {"step": 50_000 * n, "train_loss": 3 + 4 / n, "val_loss": 3.2 + 4 / n} for n in range(1, 15)
    ]
    with chromium() as browser:
        page = browser.new_page()
        page.set_content(render_report(summary, scores, {"retro": rows}))
        page.locator("details").evaluate_all("all => all.forEach(x => x.open = true)")
        yield page


@pytest.fixture
def page(report, screen):
    report.set_viewport_size(screen)
    return report


def boxes(locator):
    script = "all => all.map(x => x.getBoundingClientRect().toJSON()).filter(x => x.width)"
    return locator.evaluate_all(script)


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return across > 0 and min(a["bottom"], b["bottom"]) > max(a["top"], b["top"])


def test_every_figure_is_shown_without_scrolling_sideways(page, summary):
    assert overflowing(page) == []
    expected = tables.score_rows(summary), tables.overlap_rows(summary, with_intervals=True)
    for table, (_, *rows) in zip(page.locator("table").all(), expected, strict=False):
        assert table.locator("td:visible").all_text_contents() == [x for row in rows for x in row]


def test_each_figure_by_overlap_has_its_heading(page, summary):
    headings = page.locator(".dense th:visible").all_text_contents()
    headings += page.locator(".dense tr:last-child td").evaluate_all(
        """cells => cells.map(x => getComputedStyle(x, "::before").content)
            .filter(x => x !== "none").map(x => JSON.parse(x))"""
    )
    assert headings == tables.overlap_rows(summary)[0]


def test_the_labels_of_charts_can_be_read(page):
    charts = page.get_by_role("img").all()
    assert len(charts) == 5
    sizes = page.locator("svg text").evaluate_all(
        "all => all.map(x => parseFloat(getComputedStyle(x).fontSize) * x.getScreenCTM().d)"
    )
    assert min(sizes) >= 10
    for chart in charts:
        labels = boxes(chart.locator("text"))
        assert len(labels) >= 5
        assert not [pair for pair in combinations(labels, 2) if overlap(*pair)]


def test_lines_pass_through_their_dots(page):
    curve = page.get_by_role("img", name="Loss by step").locator("g:has(circle)")
    points = curve.locator("polyline").evaluate(
        "x => Array.from(x.points, p => p.matrixTransform(x.getScreenCTM())).map(p => [p.x, p.y])"
    )
    dots = boxes(curve.locator("circle"))
    assert len(dots) == 14
    for point, dot in zip(points, dots, strict=True):
        centre = [dot["x"] + dot["width"] / 2, dot["y"] + dot["height"] / 2]
        assert point == pytest.approx(centre, abs=0.5)

"""The benchmarks' tables, ratios and plot, on given numbers, and the size of the sketch."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from benchmarks.mup import best_place, spreads
from benchmarks.peers.sketch import Sketch
from benchmarks.plot import LABEL_WIDTH, LONGEST_BAR, OURS, THEIRS, svg
from benchmarks.results import Column, Samples, Table, add_round, ratio, read_results, write_section
from tests.helpers import run_command

SAMPLES = {
    "retro": {"speed": [4000, 9000, 5000], "memory": [300]},
    "nemo": {"speed": [1000, 3000, 900], "memory": [600]},
    "retro-pytorch": {"speed": [2100, 2000, 1900], "memory": [1200]},
}
PEERS = "nemo", "retro-pytorch"
TABLE = Table(
    "Training", [Column("Tokens/s", "speed"), ratio("Ratio", "speed", *PEERS)], SAMPLES, ["A note."]
)


def test_a_table_has_medians_ranges_and_ratios_to_the_best_median() -> None:
    assert TABLE.markdown().splitlines() == [
        "| Training | Tokens/s | Ratio |",
        "|---|---|---|",
        "| retro | 5,000 (4,000 to 9,000) | 2.50 |",
        "| nemo | 1,000 (900 to 3,000) | 0.50 |",
        "| retro-pytorch | 2,000 (1,900 to 2,100) | 1.00 |",
        "",
        "A note.",
    ]


def test_memory_is_compared_with_the_smaller_peer() -> None:
    assert TABLE.cell("retro", ratio("", "memory", *PEERS, less_is_better=True)) == "0.50"


def test_a_single_round_shows_no_range() -> None:
    assert TABLE.cell("retro", Column("", "memory")) == "300"


def test_rounds_add_up_by_entrant_and_metric() -> None:
    samples: Samples = {}
    for row, figures in (("a", {"x": 1, "y": 2}), ("b", {"x": 3}), ("a", {"x": 4, "y": 5})):
        add_round(samples, row, figures)
    assert samples == {"a": {"x": [1, 4], "y": [2, 5]}, "b": {"x": [3]}}


def test_a_section_replaces_only_its_own_results(tmp_path: Path) -> None:
    path, other = tmp_path / "results.json", Table("Other", [], {})
    assert read_results(path) == {}
    for section, table in (("training", other), ("plain", other), ("training", TABLE)):
        write_section(path, section, [table])
    assert read_results(path) == {"training": [TABLE], "plain": [other]}


def test_bars_are_medians_on_their_panel_s_own_scale() -> None:
    panels = {"A & <B>": {"retro, eager": [1, 2, 4], "retro-pytorch": [1]}, "C": {"retro": [5000]}}
    root = ElementTree.fromstring(svg(panels))
    bars = [(float(x.attrib["width"]), x.get("fill")) for x in root.findall("{*}rect")]
    assert bars == [(LONGEST_BAR / 2, OURS), (LONGEST_BAR / 4, THEIRS), (LONGEST_BAR, OURS)]
    texts = [x.text for x in root.findall("{*}text")]
    assert texts == ["A & <B>", "retro, eager", "2", "retro-pytorch", "1", "C", "retro", "5,000"]


def test_a_bar_s_line_spans_its_rounds() -> None:
    (line,) = ElementTree.fromstring(svg({"A": {"retro": [2, 1, 4]}})).findall("{*}path")
    start, _, end = map(float, line.attrib["d"][1:].replace("H", " ").split())
    assert [start, end] == pytest.approx([LABEL_WIDTH + LONGEST_BAR * x for x in (0.25, 1)])


def test_a_spread_is_the_largest_size_over_the_smallest() -> None:
    assert spreads([{"a": 2, "b": 1}, {"a": 1, "b": 1}, {"a": 3, "b": 4}]) == {"a": 3, "b": 4}


def test_a_rate_that_diverges_is_not_the_best() -> None:
    assert best_place([3.0, 2.0, float("nan")]) == 1


def test_the_sketch_is_as_large_as_the_preset_that_it_is_compared_with():
    with torch.device("meta"):
        sketch = Sketch(32_000, width=896, heads=16, layers=12, cross_layers=[5, 8, 11])
    ours = run_command("plan", "--json", "model=paper_172m", "model.vocab_size=32000").json()
    size = sum(parameter.numel() for parameter in sketch.parameters())
    assert size == pytest.approx(ours["parameters"], rel=0.001)

"""Does retrieval beat the same decoder without it, at equal tokens and at equal time?

    python examples/compare.py runs/stdlib                   # on Python's standard library
    python examples/compare.py runs/mine my-documents --seeds 1 --minutes 0

Words such as model.num_neighbors=2 are overrides for every run. Run it again to resume.
"""

import argparse
import logging
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import retro

Report = dict[str, Any]
PLAIN = "model.cross_attention_layers=[]", "model.suffix_head=false"
CONDITIONS = {
    "retrieval": "real neighbours",
    "random": "random neighbours",
    "off": "retrieval off",
    "baseline": "the plain model",
    "baseline_with_suffixes": "the plain model with suffix counts",
}
LITTLE_OVERLAP = 0.25


def trained(run: retro.Run) -> str:
    last = run.metrics[-1]
    return f"{int(last['step']):,} steps in {last['seconds']:.0f} s"


def at_equal_tokens(out: Path, corpus: list[str], overrides: list[str], seeds: int) -> list[Report]:
    return [
        retro.quickstart(corpus or None, out / f"seed-{n}", [*overrides, f"seed={n}"]).to_dict()
        for n in range(seeds)
    ]


def at_equal_time(
    out: Path, overrides: list[str], minutes: float, rates: list[float]
) -> tuple[Report, list[str]]:
    """Return the report against the best of the plain model's `rates`, and a line on each run."""
    db = retro.Database.open(out / "seed-0/db")

    def train(name: str, *own: str) -> retro.Run:
        folder = out / f"{minutes:g}-minutes" / name
        return retro.train(db, folder, overrides=[*overrides, f"minutes={minutes}", *own])

    model = train("retro")
    reports, lines = [], [f"RETRO took {trained(model)}."]
    for rate in rates:
        plain = train(f"plain-{rate:g}", *PLAIN, f"optimizer.lr={rate}")
        reports.append(retro.evaluate(model, db, baseline=plain).to_dict())
        reached = f"a perplexity of {reports[-1]['baseline']['perplexity']:.2f}"
        lines.append(f"At a rate of {rate:g}, the plain model took {trained(plain)} to {reached}.")
    return min(reports, key=lambda report: report["baseline"]["loss"]), lines


def column(reports: list[Report]) -> dict[str, str]:
    """The mean of each figure over the seeds, and its range."""

    def cell(values: list[float | None], form: str) -> str:
        if not (known := [value for value in values if value is not None]):
            return ""
        spread = f" ({min(known):{form}} to {max(known):{form}})" if len(known) > 1 else ""
        return f"{statistics.mean(known):{form}}{spread}"

    perplexities = [{name: x[name]["perplexity"] for name in CONDITIONS} for x in reports]
    cells = {
        f"Perplexity: {label}": cell([x[name] for x in perplexities], ".2f")
        for name, label in CONDITIONS.items()
    }
    for name in ("baseline", "baseline_with_suffixes", "random"):
        gains = [1 - x["retrieval"] / x[name] for x in perplexities]
        cells[f"Real, below {CONDITIONS[name]}"] = cell(gains, ".1%")
    fresh = [row for x in reports for row in x["by_overlap"] if row["alpha"] == LITTLE_OVERLAP]
    label = f"Bits saved against the plain model, at an overlap of at most {LITTLE_OVERLAP:.0%}"
    return cells | {label: cell([row["gain_over_baseline"] for row in fresh], ".1%")}


def numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("words", nargs="*", help="a corpus, and overrides")
    parser.add_argument("--seeds", type=int, default=3, help="at equal tokens")
    parser.add_argument("--minutes", type=float, default=10, help="at equal time; 0 skips that")
    parser.add_argument("--plain-lr", type=numbers, default="4e-3,6e-3,8e-3", help="rates to try")
    arguments = parser.parse_intermixed_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    if not 0 <= arguments.minutes < math.inf:
        parser.error("--minutes must be 0 or more")
    out, words = arguments.out, arguments.words
    overrides = [word for word in words if "=" in word and not Path(word).exists()]
    corpus = [word for word in words if word not in overrides]
    reports = at_equal_tokens(out, corpus, overrides, arguments.seeds)
    columns, notes = {"Equal tokens": column(reports)}, reports[0]["warnings"]
    if arguments.minutes:
        report, lines = at_equal_time(out, overrides, arguments.minutes, arguments.plain_lr)
        columns["Equal time"] = column([report])
        notes += lines
    print("| |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for label in columns["Equal tokens"]:
        print("|", " | ".join([label, *(cells[label] for cells in columns.values())]), "|")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("retro").setLevel(logging.INFO)
    try:
        main()
    except retro.RetroError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

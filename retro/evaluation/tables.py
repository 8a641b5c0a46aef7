"""The tables of scores, for a terminal or a page."""

from typing import Any

NOTHING_RETRIEVED = "Nothing was retrieved: the model does not retrieve, or had no passage to read."
_LABELS = {
    "retrieval": "With real neighbours",
    "random": "With random neighbours",
    "off": "With retrieval off",
    "baseline": "Baseline",
}
# Where nothing was retrieved, the three conditions are one.
_PLAIN_LABELS = {"off": "Without retrieval", "baseline": "Baseline"}
_FIGURES = ("Loss", "Perplexity", "Bits per byte")
_OVERLAP_COLUMNS = {
    "retrieval": "Real",
    "random": "Random",
    "off": "Off",
    "baseline": "Baseline",
    "gain": "Gain over random",
    "gain_over_baseline": "Over the baseline",
}
_PLAIN_COLUMNS = {"off": "Model", "baseline": "Baseline", "gain_over_baseline": "Over the baseline"}
_SWEEPS = (
    ("by_neighbors", "Neighbours", "{num_neighbors}"),
    ("by_database", "Of the database", "{fraction:.1%}"),
)


def _labels(summary: dict[str, Any]) -> dict[str, str]:
    return _LABELS if summary["retrieved"] else _PLAIN_LABELS


def score_rows(summary: dict[str, Any]) -> list[list[str]]:
    """A header, then a row for each condition and any baseline."""
    seconds = summary.get("training_seconds")
    rows = [["", *_FIGURES, *(["Training"] if seconds else [])]]
    for name, label in _labels(summary).items():
        if scores := summary.get(name):
            rows.append([label, *_figures(scores)])
            if seconds:
                rows[-1].append(f"{seconds['baseline' if name == 'baseline' else 'retro']:.0f} s")
    return rows


def answer_rows(summary: dict[str, Any]) -> list[list[str]]:
    return [["", "Exact match", "F1", "Loss"]] + [
        [label, f"{x['exact_match']:.1%}", f"{x['f1']:.1%}", f"{x['loss']:.3f}"]
        for name, label in _labels(summary).items()
        if (x := summary.get(name))
    ]


def overlap_rows(summary: dict[str, Any], with_intervals: bool = False) -> list[list[str]]:
    """Bits per byte on the chunks that overlap their neighbours no more than each threshold.

    Gains always have their intervals.
    """

    def cell(row: dict[str, Any], name: str) -> str:
        is_gain, interval = name.startswith("gain"), row["intervals"][name]
        if row[name] is None:
            return "-"
        show = "{:.1%}".format if is_gain else _bits
        has_interval = interval and (is_gain or with_intervals)
        return show(row[name]) + (
            " ({} to {})".format(*map(show, interval)) if has_interval else ""
        )

    rows = summary["by_overlap"]
    titles = _OVERLAP_COLUMNS if summary["retrieved"] else _PLAIN_COLUMNS
    names = [name for name in titles if name in rows[0]]
    return [["Overlap at most", "Chunks", *(titles[name] for name in names)]] + [
        [f"{row['alpha']:.1%}", f"{row['chunk_fraction']:.0%}", *(cell(row, x) for x in names)]
        for row in rows
    ]


def sweep_tables(summary: dict[str, Any]) -> list[list[list[str]]]:
    """With real neighbours. Each ends with any baseline, for which nothing changes."""
    baseline = [["Baseline", *_figures(summary["baseline"])]] if "baseline" in summary else []
    return [
        [[title, *_FIGURES], *([label.format(**x), *_figures(x)] for x in summary[key]), *baseline]
        for key, title, label in _SWEEPS
        if key in summary
    ]


def _figures(scores: dict[str, Any]) -> list[str]:
    return [f"{scores['loss']:.3f}", f"{scores['perplexity']:.2f}", _bits(scores["bits_per_byte"])]


def verdict(summary: dict[str, Any]) -> str:
    """Say in a sentence or two how the model's perplexity compares."""

    def against(name: str) -> str:
        change = summary["retrieval"]["perplexity"] / summary[name]["perplexity"] - 1
        return f"{abs(change):.1%} {'higher' if change > 0 else 'lower'}"

    if not summary["retrieved"]:
        if "baseline" not in summary:
            return NOTHING_RETRIEVED
        return f"{NOTHING_RETRIEVED} Its perplexity is {against('baseline')} than the baseline's."
    text = f"With real neighbours, perplexity is {against('random')} than with random ones"
    return text + (
        f", and {against('baseline')} than the baseline's." if "baseline" in summary else "."
    )


def subjects(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """List what was scored: the models with their precisions, and any names that `summary` has."""
    names, lines = summary.get("names", {}), []
    for key, precision in (("model", "precision"), ("baseline", "baseline_precision")):
        if precision in summary:
            name = f"{names[key]}, " if key in names else ""
            lines.append((key.title(), f"{name}run in {summary[precision]}"))
    return lines + [(key.title(), names[key]) for key in ("database", "data") if key in names]


def describe(summary: dict[str, Any]) -> str:
    """Return all of `summary` as text for a terminal."""
    parts = ["\n".join(f"{label}: {text}" for label, text in subjects(summary))]
    if "pairs" in summary:
        parts.append(as_text(answer_rows(summary)))
        return "\n\n".join(parts if summary["retrieved"] else [*parts, NOTHING_RETRIEVED])
    parts += [as_text(score_rows(summary)), verdict(summary)]
    if summary["bytes"]:  # which tokens imported without a tokenizer do not have
        has_gains = summary["retrieved"] or "baseline" in summary
        gains = ", and gains with 95% intervals" if has_gains else ""
        parts.append(f"Bits per byte by overlap with the training text{gains}:")
        parts.append(as_text(overlap_rows(summary)))
    return "\n\n".join([*parts, *map(as_text, sweep_tables(summary)), *summary["warnings"]])


def as_text(rows: list[list[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, others)]) for label, *cells in rows
    )


def _bits(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"

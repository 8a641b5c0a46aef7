"""The figures of a summary as tables and sentences, for a terminal or the report."""

from typing import Any

Table = list[list[str]]  # a header, and then the rows

_NOTHING_RETRIEVED = (
    "Nothing was retrieved: the model does not retrieve, or had no passage to read."
)
_BASELINE_LABELS = {
    "baseline": "Baseline",
    "baseline_with_suffixes": "Baseline with suffix counts",
    "baseline_with_passage": "Baseline with the best passage",
}
_LABELS = {
    "retrieval": "With real neighbours",
    "random": "With random neighbours",
    "off": "With retrieval off",
    **_BASELINE_LABELS,
}
# Where nothing was retrieved, the three conditions are one.
_PLAIN_LABELS = {"off": "Without retrieval", **_BASELINE_LABELS}
_QUESTION_LABELS = {
    "ask": "With passages",
    "neighbors": "With neighbours alone",
    "off": "With no documents",
}
_QUESTION_COLUMNS = {"exact_match": "Exact match", "f1": "F1", "contained": "Contained"}
_FIGURES = ("Loss", "Perplexity", "Bits per byte")
_OVERLAP_COLUMNS = {
    "retrieval": "Real",
    "random": "Random",
    "off": "Off",
    "baseline": "Baseline",
    "gain": "Gain over random",
    "gain_over_baseline": "Over the baseline",
    "gain_over_baseline_with_suffixes": "Over suffix counts",
}
_PLAIN_COLUMNS = {"off": "Model", "baseline": "Baseline", "gain_over_baseline": "Over the baseline"}
_SWEEPS = (
    ("by_neighbors", "Neighbours", "{num_neighbors}"),
    ("by_database", "Of the database", "{fraction:.1%}"),
)


def describe(summary: dict[str, Any]) -> str:
    """Return all of `summary` as text for a terminal."""
    sections = ["\n".join(f"{label}: {text}" for label, text in subjects(summary))]
    if "questions" in summary:
        recall = _share(summary, "recall")
        title = f"Answers to {summary['questions']:,} questions, with 95% intervals:"
        sections += [title, as_text(_question_rows(summary))]
        return "\n\n".join([*sections, f"The passages held an answer for {recall}."])
    if "pairs" in summary:
        sections.append(as_text(_answer_rows(summary)))
        if not summary["retrieved"]:
            sections.append(_NOTHING_RETRIEVED)
        return "\n\n".join(sections)
    sections += [as_text(score_rows(summary)), verdict(summary)]
    if summary["bytes"]:  # which tokens imported without a tokenizer do not have
        title = "Bits per byte by overlap with the training text"
        if summary["retrieved"] or "baseline" in summary:
            title += ", and gains with 95% intervals"
        sections += [f"{title}:", as_text(overlap_rows(summary))]
    sections += map(as_text, sweep_tables(summary))
    return "\n\n".join(sections + summary["warnings"])


def as_text(rows: Table) -> str:
    """Lay out a table with its first column aligned left, and the others right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, others)]) for label, *cells in rows
    )


def subjects(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """List what was scored: the models with their precisions, and any names that `summary` has."""
    names, lines = summary.get("names", {}), []
    for key, precision in (("model", "precision"), ("baseline", "baseline_precision")):
        if precision in summary:
            name = f"{names[key]}, " if key in names else ""
            lines.append((key.title(), f"{name}run in {summary[precision]}"))
    return lines + [(key.title(), names[key]) for key in ("database", "data") if key in names]


def verdict(summary: dict[str, Any]) -> str:
    """Say in a sentence or two how the model's perplexity compares."""

    def against(name: str) -> str:
        change = summary["retrieval"]["perplexity"] / summary[name]["perplexity"] - 1
        if change > 0:
            return f"{change:.1%} higher"
        return f"{abs(change):.1%} lower"

    if not summary["retrieved"]:
        if "baseline" not in summary:
            return _NOTHING_RETRIEVED
        return f"{_NOTHING_RETRIEVED} Its perplexity is {against('baseline')} than the baseline's."
    text = f"With real neighbours, perplexity is {against('random')} than with random ones"
    if "baseline" not in summary:
        return f"{text}."
    rival = min(_BASELINE_LABELS.keys() & summary.keys(), key=lambda x: (summary[x]["loss"], x))
    text += f", and {against('baseline')} than the baseline's. In windows of "
    text += f"{summary['sequence_length']:,} tokens, it is {against(rival)} than that of the "
    text += f"strongest rival, the {_BASELINE_LABELS[rival].lower()}."
    if sampled := summary.get("baseline_with_passage"):
        low, high = sampled["perplexity_interval"]
        text += f" The best passage was tried on {sampled['sampled_tokens']:,} tokens, which puts "
        text += f"that perplexity between {low:.2f} and {high:.2f}."
    return text


def score_rows(summary: dict[str, Any]) -> Table:
    """Return the main table, with a row for each condition and for any baseline."""
    seconds = summary.get("training_seconds")
    header = ["", *_FIGURES]
    if seconds:
        header.append("Training")
    rows = [header]
    for name, label in _labels(summary).items():
        row = [label, *_figures(summary[name])]
        if seconds:
            run = "baseline" if name in _BASELINE_LABELS else "retro"
            row.append(f"{seconds[run]:.0f} s")
        rows.append(row)
    return rows


def _answer_rows(summary: dict[str, Any]) -> Table:
    rows = [["", "Exact match", "F1", "Loss"]]
    for name, label in _labels(summary).items():
        x = summary[name]
        rows.append([label, f"{x['exact_match']:.1%}", f"{x['f1']:.1%}", f"{x['loss']:.3f}"])
    return rows


def _question_rows(summary: dict[str, Any]) -> Table:
    rows = [["", *_QUESTION_COLUMNS.values()]]
    for name, label in _QUESTION_LABELS.items():
        if name in summary:
            rows.append([label, *(_share(summary[name], x) for x in _QUESTION_COLUMNS)])
    return rows


def _share(figures: dict[str, Any], name: str) -> str:
    low, high = figures["intervals"][name]
    return f"{figures[name]:.1%} ({low:.0%} to {high:.0%})"


def overlap_rows(summary: dict[str, Any], with_intervals: bool = False) -> Table:
    """Return the table of bits per byte and gains, for each threshold on the overlap.

    Gains always have their intervals, and bits per byte only `with_intervals`.
    """
    thresholds = summary["by_overlap"]
    titles = _OVERLAP_COLUMNS if summary["retrieved"] else _PLAIN_COLUMNS
    names = [name for name in titles if name in thresholds[0]]
    rows = [["Overlap at most", "Chunks", *(titles[name] for name in names)]]
    for figures in thresholds:
        cells = [_overlap_cell(figures, name, with_intervals) for name in names]
        rows.append([f"{figures['alpha']:.1%}", f"{figures['chunk_fraction']:.0%}", *cells])
    return rows


def _overlap_cell(figures: dict[str, Any], name: str, with_interval: bool) -> str:
    value, interval = figures[name], figures["intervals"][name]
    if value is None:
        return "-"
    is_gain = name.startswith("gain")
    spec = ".1%" if is_gain else ".3f"
    if interval and (is_gain or with_interval):
        low, high = interval
        return f"{value:{spec}} ({low:{spec}} to {high:{spec}})"
    return f"{value:{spec}}"


def sweep_tables(summary: dict[str, Any]) -> list[Table]:
    """Return a table for each sweep of the real neighbours. Any baseline comes last."""
    tables = []
    for key, title, label in _SWEEPS:
        if key not in summary:
            continue
        rows = [[title, *_FIGURES]]
        rows += [[label.format(**point), *_figures(point)] for point in summary[key]]
        labels = _BASELINE_LABELS.items()
        rows += [[label, *_figures(summary[name])] for name, label in labels if name in summary]
        tables.append(rows)
    return tables


def _labels(summary: dict[str, Any]) -> dict[str, str]:
    """Return the label of each row that `summary` has scores for."""
    labels = _LABELS if summary["retrieved"] else _PLAIN_LABELS
    return {name: label for name, label in labels.items() if summary.get(name)}


def _figures(scores: dict[str, Any]) -> list[str]:
    bits = scores["bits_per_byte"]
    shown_bits = "-" if bits is None else f"{bits:.3f}"
    return [f"{scores['loss']:.3f}", f"{scores['perplexity']:.2f}", shown_bits]

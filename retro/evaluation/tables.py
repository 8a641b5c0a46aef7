"""The table of scores, for a terminal or a page."""

from typing import Any

_LABELS = {
    "retrieval": "With real neighbours",
    "random": "With random neighbours",
    "off": "With retrieval off",
    "baseline": "Baseline without retrieval",
}


def score_rows(summary: dict[str, Any]) -> list[list[str]]:
    """A header, then a row for each condition and any baseline."""
    seconds = summary.get("training_seconds")
    rows = [["", "Loss", "Perplexity", "Bits per byte", *(["Training"] if seconds else [])]]
    for name, label in _LABELS.items():
        if scores := summary.get(name):
            figures = f"{scores['loss']:.3f}", f"{scores['perplexity']:.2f}"
            rows.append([label, *figures, _bits(scores["bits_per_byte"])])
            if seconds:
                rows[-1].append(f"{seconds['baseline' if name == 'baseline' else 'retro']:.0f} s")
    return rows


def answer_rows(summary: dict[str, Any]) -> list[list[str]]:
    return [["", "Exact match", "F1", "Loss"]] + [
        [label, f"{x['exact_match']:.1%}", f"{x['f1']:.1%}", f"{x['loss']:.3f}"]
        for name, label in _LABELS.items()
        if (x := summary.get(name))
    ]


def overlap_rows(summary: dict[str, Any]) -> list[list[str]]:
    """Bits per byte on the chunks that overlap their neighbours no more than each threshold."""
    return [["Overlap at most", "Chunks", "Real", "Random", "Off"]] + [
        [
            f"{row['alpha']:.1%}",
            f"{row['chunk_fraction']:.0%}",
            *(_bits(row[name]) for name in ("retrieval", "random", "off")),
        ]
        for row in summary["by_overlap"]
    ]


def verdict(summary: dict[str, Any]) -> str:
    def against(name: str) -> str:
        change = summary["retrieval"]["perplexity"] / summary[name]["perplexity"] - 1
        return f"{abs(change):.1%} {'higher' if change > 0 else 'lower'}"

    text = f"With real neighbours, perplexity is {against('random')} than with random ones"
    return text + (
        f", and {against('baseline')} than the baseline's." if "baseline" in summary else "."
    )


def as_text(rows: list[list[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, others)]) for label, *cells in rows
    )


def _bits(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"

"""The report: one page that needs nothing else."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from retro.evaluation import chart, tables
from retro.evaluation.scores import Scores
from retro.storage import require_replaceable, write_output
from retro.store.arrays import ABSENT, Array
from retro.tokenizer import Tokenizer

_SHOWN_PASSAGES = 3
_SHOWN_TOKENS = 64
_SHOWN_NEIGHBORS = 2

_SIGNATURE = "<title>RETRO report</title>"


@dataclass(frozen=True)
class TokenSpan:
    text: str
    value: float


@dataclass(frozen=True)
class ShownChunk:
    spans: list[TokenSpan]  # valued by the nats that retrieval saved
    neighbors: list[
        tuple[str, list[TokenSpan]]
    ]  # by document; 1 for a token pair the chunk has too


@dataclass(frozen=True)
class ShownPassage:
    document: str
    gain: float  # in nats
    chunks: list[ShownChunk]


def extreme_passages(scores: Scores) -> tuple[list[ShownPassage], list[ShownPassage]]:
    """Those helped most and those hurt most. No document has two in one list."""
    store, documents = scores.table.text, scores.documents
    gains = scores.losses["off"] - scores.losses["retrieval"]
    starts = np.arange(store.num_chunks)
    count = max(2, _SHOWN_TOKENS // store.chunk_size)
    ends = np.minimum(starts + count, store.first_chunk[documents + 1])
    running = np.concatenate([[0], gains.sum(axis=1).cumsum(dtype=np.float64)])
    totals = running[ends] - running[starts]

    def shown(start: int) -> ShownPassage:
        chunks = [
            ShownChunk(
                list(_token_spans(store.tokenizer, scores.tokens[chunk], gains[chunk])),
                _neighbors_read(scores, chunk),
            )
            for chunk in range(start, ends[start])
        ]
        return ShownPassage(store.document_id(documents[start]), float(totals[start]), chunks)

    def leading(values: Array) -> list[ShownPassage]:
        order = np.argsort(-values, kind="stable")
        firsts = np.sort(np.unique(documents[order], return_index=True)[1])
        return [shown(start) for start in order[firsts[:_SHOWN_PASSAGES]] if values[start] > 0]

    return leading(totals), leading(-totals)


def _neighbors_read(scores: Scores, chunk: int) -> list[tuple[str, list[TokenSpan]]]:
    """The best neighbours of the chunk before, which are those that `chunk` is predicted from."""
    if scores.lacks_context[chunk]:
        return []
    table, count = scores.table, min(scores.config.num_neighbors, _SHOWN_NEIGHBORS)
    text = [scores.tokens[chunk - 1, -1], *scores.tokens[chunk]]
    pairs = set(itertools.pairwise(text))
    shown = []
    found = table.neighbors(np.array(chunk - 1), count)
    for (document, _), tokens in zip(table.places_for(np.array(chunk - 1)), found, strict=False):
        if document != ABSENT:
            shared = np.array([False, *(pair in pairs for pair in itertools.pairwise(tokens))])
            spans = _token_spans(table.text.tokenizer, tokens, shared)
            shown.append((table.source.document_id(document), list(spans)))
    return shown


def _token_spans(tokenizer: Tokenizer, tokens: Array, values: Array) -> Iterator[TokenSpan]:
    """Each token's text and value. Tokens that share one character's bytes are joined."""
    start, shown = 0, ""
    for end in range(1, len(tokens) + 1):
        text = tokenizer.decode(tokens[:end])
        if not text.endswith("\ufffd") or end == len(tokens):
            yield TokenSpan(text[len(shown) :], float(values[start:end].sum()))
            start, shown = end, text


def require_room_for_report(path: Path, option: str) -> None:
    """Refuse a `path` that holds anything but an earlier report. `option` chose it."""
    require_replaceable(path, _SIGNATURE, option)


def write_report(path: Path, page: str) -> None:
    write_output(path, page, _SIGNATURE, "the report")


def render_report(
    summary: dict[str, Any], scores: Scores, metrics: Mapping[str, chart.Rows]
) -> str:
    """Return the page, which calls the models and the database by any `names` in `summary`.

    `metrics` are the rows of `metrics.csv` for the runs "retro" and "baseline", where known.
    """
    helped, hurt = extreme_passages(scores) if summary["retrieved"] else ([], [])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("retro.evaluation", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("report.html").render(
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

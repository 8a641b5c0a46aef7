"""The report: one self-contained HTML page."""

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
    """The text of a token, and the value that colours it."""

    text: str
    value: float


@dataclass(frozen=True)
class ShownChunk:
    """A chunk, beside the neighbours that it was predicted from."""

    spans: list[TokenSpan]  # valued by the nats that retrieval saved
    # Each neighbour's document and tokens. A token has the value 1 if it ends a pair of tokens
    # that the chunk has too.
    neighbors: list[tuple[str, list[TokenSpan]]]


@dataclass(frozen=True)
class ShownPassage:
    """A few chunks of one document, which the report shows as an example."""

    document: str
    gain: float  # in nats
    chunks: list[ShownChunk]


def require_room_for_report(path: Path, option: str) -> None:
    """Refuse a `path` that holds anything but an earlier report. Errors name `option`."""
    require_replaceable(path, _SIGNATURE, option)


def write_report(path: Path, page: str) -> None:
    """Write `page` to `path`, which may replace only an earlier report."""
    write_output(path, page, _SIGNATURE, "the report")


def render_report(
    summary: dict[str, Any], scores: Scores, metrics: Mapping[str, chart.Rows]
) -> str:
    """Return the page, which calls the models and the database by any `names` in `summary`.

    `metrics` are the rows of `metrics.csv` for the runs "retro" and "baseline", where known.
    """
    helped: list[ShownPassage] = []
    hurt: list[ShownPassage] = []
    if summary["retrieved"]:
        helped, hurt = extreme_passages(scores)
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


def extreme_passages(scores: Scores) -> tuple[list[ShownPassage], list[ShownPassage]]:
    """Return the passages that retrieval helped most, and those that it hurt most.

    Each list has at most one passage of a document.
    """
    store, documents = scores.table.text, scores.documents
    gains = scores.losses["off"] - scores.losses["retrieval"]
    starts = np.arange(store.num_chunks)
    count = max(2, _SHOWN_TOKENS // store.chunk_size)
    ends = np.minimum(starts + count, store.first_chunk[documents + 1])
    # The gain of the passage that starts at each chunk, from a running sum.
    running = np.concatenate([[0], gains.sum(axis=1).cumsum(dtype=np.float64)])
    passage_gains = running[ends] - running[starts]

    def shown(start: int) -> ShownPassage:
        chunks = [
            ShownChunk(
                list(_token_spans(store.tokenizer, scores.tokens[chunk], gains[chunk])),
                _neighbors_read(scores, chunk),
            )
            for chunk in range(start, ends[start])
        ]
        return ShownPassage(
            store.document_id(documents[start]), float(passage_gains[start]), chunks
        )

    def leading(values: Array) -> list[ShownPassage]:
        order = np.argsort(-values, kind="stable")
        _, best_of_each_document = np.unique(documents[order], return_index=True)
        firsts = np.sort(best_of_each_document)
        return [shown(start) for start in order[firsts[:_SHOWN_PASSAGES]] if values[start] > 0]

    return leading(passage_gains), leading(-passage_gains)


def _neighbors_read(scores: Scores, chunk: int) -> list[tuple[str, list[TokenSpan]]]:
    """Return the best neighbours of the previous chunk, from which `chunk` is predicted."""
    if scores.lacks_context[chunk] or not scores.config.reads_neighbors:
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
    """Yield each token's text and value. Tokens that share one character's bytes are joined."""
    start, shown = 0, ""
    for end in range(1, len(tokens) + 1):
        text = tokenizer.decode(tokens[:end])
        if not text.endswith("\ufffd") or end == len(tokens):
            yield TokenSpan(text[len(shown) :], float(values[start:end].sum()))
            start, shown = end, text

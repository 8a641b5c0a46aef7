"""`retro eval`."""

import tempfile
from argparse import Namespace
from pathlib import Path

from retro.cli.database import corpus_of
from retro.cli.output import show
from retro.cli.process import keep_freed_memory
from retro.errors import require
from retro.evaluation import tables
from retro.evaluation.report import write_report
from retro.evaluation.scores import score
from retro.model.retro import load_for_inference
from retro.retrieval.database import Database


def run(arguments: Namespace) -> None:
    report = arguments.report
    require(not (report and report.is_dir()), f"--report {report} is a folder; name a file")
    database = Database.open(arguments.db)
    corpus = corpus_of(arguments.data, arguments)
    model = load_for_inference(arguments.model, arguments.precision)
    database.check_model(model.config, model.tokenizer)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        table = database.join(corpus, Path(folder)) if corpus else database.table("validation")
        scores = score(model, table)
        summary = scores.summary()
        if report:
            from retro.training.metrics import read_metrics  # imports Lightning, which is slow

            metrics = {"retro": read_metrics(arguments.model / "metrics.csv")}
            write_report(report, summary, scores, metrics)
    parts = [tables.as_text(tables.score_rows(summary)), tables.verdict(summary)]
    if summary["bytes"]:  # which tokens imported without a tokenizer do not have
        parts.append("Bits per byte, by overlap with the training text:")
        parts.append(tables.as_text(tables.overlap_rows(summary)))
    show(arguments.json, summary, "\n\n".join(parts))

"""`retro eval`."""

import tempfile
from argparse import Namespace
from pathlib import Path

from retro.checkpoint.model_folder import ModelFolder
from retro.cli.database import corpus_of
from retro.cli.output import show
from retro.cli.process import keep_freed_memory
from retro.cli.ranks import Ranks
from retro.errors import require
from retro.evaluation import tables
from retro.evaluation.report import write_report
from retro.evaluation.scores import Scores, require_text, score
from retro.model.loading import load_for_inference
from retro.parallel.transfers import wait_for_all
from retro.retrieval.database import Database


def run(arguments: Namespace) -> None:
    report = arguments.report
    require(not (report and report.is_dir()), f"--report {report} is a folder; name a file")
    database = Database.open(arguments.db)
    corpus = corpus_of(arguments.data, arguments)
    stored = ModelFolder.open(arguments.model)
    database.check_model(stored.config, stored.tokenizer)
    tensor, heads = arguments.tensor_parallel, stored.config.num_heads
    require(
        1 <= tensor <= heads,
        f"--tensor-parallel is {tensor}; it must be from 1 to the model's {heads} heads",
    )
    ranks = Ranks(arguments.devices, tensor)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        if ranks.leads_node:  # and finds what is wrong with the text before others have started
            require_text(
                database.join(corpus, Path(folder)) if corpus else database.table("validation")
            )
        groups, device = ranks.start()
        joined = Path(ranks.from_node_leader(folder))
        table = database.open_joined(joined) if corpus else database.table("validation")
        model = load_for_inference(arguments.model, arguments.precision, groups, device)
        scores = score(model, table)
        wait_for_all(ranks.world)  # before the joined text is removed
        if groups.data.rank == groups.tensor.rank == 0:
            _present(scores, arguments)


def _present(scores: Scores, arguments: Namespace) -> None:
    summary = scores.summary()
    if arguments.report:
        from retro.training.metrics import read_metrics  # imports Lightning, which is slow

        metrics = {"retro": read_metrics(arguments.model / "metrics.csv")}
        write_report(arguments.report, summary, scores, metrics)
    parts = [tables.as_text(tables.score_rows(summary)), tables.verdict(summary)]
    if summary["bytes"]:  # which tokens imported without a tokenizer do not have
        parts.append("Bits per byte, by overlap with the training text:")
        parts.append(tables.as_text(tables.overlap_rows(summary)))
    show(arguments.json, summary, "\n\n".join(parts))

"""`retro eval`."""

import dataclasses
import tempfile
from argparse import Namespace
from pathlib import Path

from retro.checkpoint.stored_model import StoredModel
from retro.cli.arguments import flag_of, given
from retro.cli.database import corpus_of
from retro.cli.output import show
from retro.cli.process import keep_freed_memory
from retro.cli.ranks import Ranks
from retro.data.corpus import Corpus
from retro.data.pairs import read_pairs
from retro.errors import require
from retro.evaluation import tables
from retro.evaluation.answers import score_answers
from retro.evaluation.report import write_report
from retro.evaluation.scores import Scores, require_text, score
from retro.model.loading import load_for_inference
from retro.model.sources import open_model
from retro.parallel.transfers import wait_for_all
from retro.retrieval.database import Database
from retro.retrieval.pairs import PairSequences


def run(arguments: Namespace) -> None:
    report = arguments.report
    require(not (report and report.is_dir()), f"--report {report} is a folder; name a file")
    database = Database.open(arguments.db).pinned() if arguments.db else None
    corpus = corpus_of(arguments.data, arguments)
    pairs = read_pairs(corpus)
    require(database or pairs, "--db is missing; give a database made by retro prepare")
    for name in given(arguments, "report", "sequence_length"):
        require(not pairs, f"{flag_of(name)} is for text, and --data holds pairs; leave it out")
    stored = open_model(arguments.model)
    if (length := arguments.sequence_length) is not None:
        size = database.chunk_size if database else 1
        require(
            length > 0 and length % size == 0,
            f"--sequence-length is {length}; it must be a multiple of the chunk size, {size}",
        )
        config = dataclasses.replace(stored.config, sequence_length=length)
        stored = dataclasses.replace(stored, config=config)
    if database:
        database.check_model(stored.config, stored.tokenizer, arguments.model)
    tensor, heads = arguments.tensor_parallel, stored.config.num_heads
    require(
        1 <= tensor <= heads,
        f"--tensor-parallel is {tensor}; it must be from 1 to the model's {heads} heads",
    )
    ranks = Ranks(arguments.devices, tensor)
    keep_freed_memory()
    if pairs:
        sequences = PairSequences(pairs, stored.config, stored.tokenizer, database)
        _score_answers(stored, sequences, ranks, arguments)
    else:
        assert database is not None
        _score_text(stored, database, corpus, ranks, arguments)


def _score_answers(
    stored: StoredModel, pairs: PairSequences, ranks: Ranks, arguments: Namespace
) -> None:
    if limit := stored.config.max_length:
        pairs.require_fit(limit, "the model's limit", "shorten it")
    groups, device = ranks.start()
    summary = score_answers(load_for_inference(stored, arguments.precision, groups, device), pairs)
    if groups.data.rank == groups.tensor.rank == 0:
        show(arguments.json, summary, tables.as_text(tables.answer_rows(summary)))


def _score_text(
    stored: StoredModel,
    database: Database,
    corpus: Corpus | None,
    ranks: Ranks,
    arguments: Namespace,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if ranks.leads_node:  # and finds what is wrong with the text before others have started
            require_text(
                database.join(corpus, Path(folder)) if corpus else database.table("validation")
            )
        groups, device = ranks.start()
        joined = Path(ranks.from_node_leader(folder))
        table = database.open_joined(joined) if corpus else database.table("validation")
        model = load_for_inference(stored, arguments.precision, groups, device)
        scores = score(model, table)
        wait_for_all(ranks.world)  # before the joined text is removed
        if groups.data.rank == groups.tensor.rank == 0:
            _present(scores, arguments)


def _present(scores: Scores, arguments: Namespace) -> None:
    summary = scores.summary()
    if arguments.report:
        from retro.training.metrics import read_metrics  # imports Lightning, which is slow

        metrics = {"retro": read_metrics(Path(arguments.model, "metrics.csv"))}
        write_report(arguments.report, summary, scores, metrics)
    parts = [tables.as_text(tables.score_rows(summary)), tables.verdict(summary)]
    if summary["bytes"]:  # which tokens imported without a tokenizer do not have
        parts.append("Bits per byte, by overlap with the training text:")
        parts.append(tables.as_text(tables.overlap_rows(summary)))
    show(arguments.json, summary, "\n\n".join(parts))

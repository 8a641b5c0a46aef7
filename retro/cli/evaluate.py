"""`retro eval`."""

import dataclasses
import os
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from retro.checkpoint.stored_model import StoredModel
from retro.cli.arguments import flag_of, given
from retro.cli.database import corpus_of
from retro.cli.output import show
from retro.cli.process import keep_freed_memory
from retro.cli.ranks import Ranks
from retro.corpus.corpus import Corpus
from retro.corpus.pairs import read_pairs
from retro.datasets.pairs import PairDataset
from retro.errors import require
from retro.evaluation import tables
from retro.evaluation.answers import score_answers
from retro.evaluation.report import require_room_for_report, write_report
from retro.evaluation.scores import Scores, require_text, score
from retro.evaluation.summary import summarize
from retro.evaluation.sweeps import Sweeps, plan_sweeps, readings_of
from retro.model.loading import load_for_inference
from retro.model.sources import open_model
from retro.parallel.collectives import barrier
from retro.retrieval.database import Database
from retro.retrieval.neighbors import NeighborTable
from retro.storage import scratch_folder


def run(arguments: Namespace) -> None:
    if arguments.report:
        require_room_for_report(arguments.report, "`report`")
    database = Database.open(arguments.db).pinned() if arguments.db else None
    corpus = corpus_of(arguments.data, arguments)
    pairs = read_pairs(corpus)
    require(database or pairs, "--db is missing; give a database made by retro prepare")
    for name in given(arguments, "report", "sequence_length", "stride", "baseline", "sweep"):
        require(not pairs, f"{flag_of(name)} is for text, and --data holds pairs; leave it out")
    for name, tokens in given(arguments, "sequence_length", "stride").items():
        size = database.chunk_size if database else 1
        require(
            tokens > 0 and tokens % size == 0,
            f"{flag_of(name)} is {tokens}; it must be a positive multiple of the chunk size, "
            f"{size}",
        )
    stored = _opened(arguments.model, database, arguments)
    baseline = _opened(arguments.baseline, database, arguments) if arguments.baseline else None
    require(
        stored.config.retrieves or not arguments.sweep,
        f"{arguments.model} does not retrieve, so there is nothing to vary; leave --sweep out",
    )
    tensor = arguments.tensor_parallel
    ranks = Ranks(arguments.devices, tensor)
    keep_freed_memory()
    if pairs:
        sequences = PairDataset(pairs, stored.config, stored.tokenizer, database)
        _score_answers(stored, sequences, ranks, arguments)
    else:
        assert database is not None
        _score_text(stored, baseline, database, corpus, ranks, arguments)


def _opened(name: str, database: Database | None, arguments: Namespace) -> StoredModel:
    stored = open_model(name)
    config = dataclasses.replace(stored.config, **given(arguments, "sequence_length"))
    if database:
        database.check_model(config, stored.tokenizer, name)
    require(
        (arguments.stride or 0) <= config.sequence_length,
        f"--stride is {arguments.stride}; it must be at most the length of {name}'s windows, "
        f"{config.sequence_length}",
    )
    tensor, heads = arguments.tensor_parallel, config.num_heads
    require(
        1 <= tensor <= heads,
        f"--tensor-parallel is {tensor}; it must be from 1 to the model's {heads} heads",
    )
    return dataclasses.replace(stored, config=config)


def _score_answers(
    stored: StoredModel, pairs: PairDataset, ranks: Ranks, arguments: Namespace
) -> None:
    if limit := stored.config.max_length:
        pairs.require_fit(limit, "the model's limit", "shorten it")
    groups, device = ranks.start()
    model = load_for_inference(stored, arguments.precision, groups, device)
    summary = score_answers(model, pairs, arguments.model) | {"names": _names(arguments)}
    if groups.data.rank == groups.tensor.rank == 0:
        parts = [_subjects(summary), tables.as_text(tables.answer_rows(summary))]
        if not summary["retrieved"]:
            parts.append(tables.NOTHING_RETRIEVED)
        show(arguments.json, summary, "\n\n".join(parts))


def _score_text(
    stored: StoredModel,
    baseline: StoredModel | None,
    database: Database,
    corpus: Corpus | None,
    ranks: Ranks,
    arguments: Namespace,
) -> None:
    with scratch_folder() as folder:
        if ranks.leads_node:  # and finds what is wrong with the text before others have started
            require_text(database.join(corpus, folder) if corpus else database.table("validation"))
        groups, device = ranks.start()
        joined = ranks.from_node_leader(folder)
        own = folder / "searched"  # which each rank fills for itself
        table = database.open_joined(joined) if corpus else database.current_validation(own)
        sweeps = _sweeps(stored, database, table, own, arguments)
        load = partial(
            load_for_inference, precision=arguments.precision, groups=groups, device=device
        )
        score_text = partial(score, table=table, stride=arguments.stride)
        scores = score_text(load(stored), further=readings_of(sweeps), name=arguments.model)
        other = None
        if baseline:
            other = score_text(load(baseline), conditions=["retrieval"], name=arguments.baseline)
        barrier(ranks.world)  # before the joined text is removed
        if groups.data.rank == groups.tensor.rank == 0:
            summary = summarize(scores, other, sweeps) | {"names": _names(arguments)}
            _print(summary, arguments)  # first, so that it is never lost
            if arguments.report:
                _write_report(summary, scores, arguments)


def _sweeps(
    stored: StoredModel,
    database: Database,
    table: NeighborTable,
    folder: Path,
    arguments: Namespace,
) -> Sweeps:
    def search_part(fraction: float) -> NeighborTable:
        return database.search_again(table.text, folder / str(fraction), fraction)

    is_wanted = arguments.report if arguments.sweep is None else arguments.sweep
    if not (is_wanted and stored.config.retrieves and table.has_neighbors):
        return {}
    return plan_sweeps(stored.config, table, search_part if database.has_own_neighbors else None)


def _write_report(summary: dict[str, Any], scores: Scores, arguments: Namespace) -> None:
    from retro.training.metrics import read_metrics  # imports Lightning, which is slow

    runs = {"retro": arguments.model, "baseline": arguments.baseline}
    metrics = {name: read_metrics(Path(x, "metrics.csv")) for name, x in runs.items() if x}
    write_report(arguments.report, summary, scores, metrics)


def _names(arguments: Namespace) -> dict[str, str]:
    """Return the paths as they were typed, so that a report shows no more of the machine."""
    names = {
        "model": arguments.model,
        "baseline": arguments.baseline,
        "database": arguments.db,
        "data": ", ".join(map(str, arguments.data or ())),
    }
    # A path may hold bytes that are not UTF-8, which a page cannot.
    return {key: os.fsencode(x).decode(errors="replace") for key, x in names.items() if x}


def _subjects(summary: dict[str, Any]) -> str:
    return "\n".join(f"{label}: {text}" for label, text in tables.subjects(summary))


def _print(summary: dict[str, Any], arguments: Namespace) -> None:
    scores = tables.as_text(tables.score_rows(summary))
    parts = [_subjects(summary), scores, tables.verdict(summary)]
    if summary["bytes"]:  # which tokens imported without a tokenizer do not have
        has_gains = summary["retrieved"] or "baseline" in summary
        gains = ", and gains with 95% intervals" if has_gains else ""
        parts.append(f"Bits per byte by overlap with the training text{gains}:")
        parts.append(tables.as_text(tables.overlap_rows(summary)))
    parts += [*map(tables.as_text, tables.sweep_tables(summary)), *summary["warnings"]]
    show(arguments.json, summary, "\n\n".join(parts))

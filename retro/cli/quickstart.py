"""`retro quickstart`: the whole pipeline, beside a model that does not retrieve."""

import logging
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from retro.checkpoint.run_folder import RUN_FORMAT
from retro.cli.configuration import run_with_hydra
from retro.cli.database import build_database, corpus_of, database_settings
from retro.cli.generate import describe
from retro.cli.output import show
from retro.cli.parser import is_override
from retro.cli.process import keep_freed_memory, quieten_lightning
from retro.cli.train import split_settings, train_in_new_process
from retro.config import RunConfig
from retro.corpus.corpus import standard_library
from retro.corpus.source import printable
from retro.errors import require
from retro.evaluation import tables
from retro.evaluation.report import require_room_for_report, write_report
from retro.evaluation.scores import Scores, score
from retro.evaluation.summary import summarize
from retro.inference.engine import Engine
from retro.inference.request import Completion
from retro.inference.sampler import SamplingParams
from retro.model.loading import load_for_inference
from retro.model.retro import RetroModel
from retro.planning.plan import require_fit
from retro.retrieval.database import Database
from retro.retrieval.neighbors import require_stored_neighbors
from retro.storage import Format, require_replaceable
from retro.store.build_group import BuildGroup
from retro.training.metrics import read_metrics
from retro.training.trainer import make_trainer

log = logging.getLogger(__name__)

REPORT_FORMAT = Format("report", "report.json", 1, made_by="retro quickstart")
_RUNS = {"retro": [], "baseline": ["model.cross_attention_layers=[]"]}
_FOLDERS = {"model": "retro", "baseline": "baseline", "database": "db"}
_SAMPLE = SamplingParams(max_new_tokens=48, temperature=0.6, seed=0)
_PROMPT_TOKENS = 48


def run(arguments: Namespace) -> None:
    out: Path = arguments.out
    overrides = [word for word in arguments.words if is_override(word)]
    corpus = corpus_of([word for word in arguments.words if not is_override(word)], arguments)
    _require_room(out)
    quieten_lightning()
    run_with_hydra(partial(_check_settings, arguments), overrides)

    seconds: dict[str, float] = {}
    with _stage(seconds, "prepare"):
        build_database(corpus or standard_library(), out / "db", arguments, BuildGroup())
        database = Database.open(out / "db")
    for name, own_overrides in _RUNS.items():
        with _stage(seconds, name, f"Training {out / name}"):
            places = f"--db={database.path}", f"--out={out / name}"
            train_in_new_process([*places, *overrides, *own_overrides])
    keep_freed_memory()
    with _stage(seconds, "eval", "Scoring the held-out documents"):
        model, baseline = (load_for_inference(out / name) for name in _RUNS)
        scores = score(model, database.table("validation"))
        report = summarize(scores, score(baseline, scores.table))
    with _stage(seconds, "generate", "Writing a sample"):
        prompt, completion = _sample(model, database, scores)

    metrics = {name: read_metrics(out / name / "metrics.csv") for name in _RUNS}
    report |= {
        "names": {key: printable(str(out / name)) for key, name in _FOLDERS.items()},
        "seconds": seconds,
        "training_seconds": {name: rows[-1]["seconds"] for name, rows in metrics.items()},
        "sample": {"prompt": prompt, **completion.to_dict()},
    }
    REPORT_FORMAT.write(out, report)
    write_report(out / "report.html", report, scores, metrics)
    parts = [
        "A sample, continued from held-out text at the >>>:",
        describe(prompt + ">>>", completion),
        tables.as_text(tables.score_rows(report)),
        tables.verdict(report),
        *report["warnings"],
        f"The report is {out / 'report.html'}",
    ]
    show(arguments.json, REPORT_FORMAT.header | report, "\n" + "\n\n".join(parts))


def _require_room(out: Path) -> None:
    require_room_for_report(out / "report.html", "`out`")
    require_replaceable(out / REPORT_FORMAT.manifest, REPORT_FORMAT.signature, "`out`")
    for name in _RUNS:
        RUN_FORMAT.require_room(out / name)


def _check_settings(arguments: Namespace, values: dict[str, Any]) -> None:
    """Find mistakes before anything is written."""
    places, settings = split_settings(values)
    require(not (places["db"] or places["out"]), "quickstart sets db and out itself; use --out")
    require(not places["init"], "quickstart trains new models; for init, use retro train --init")
    database = database_settings(arguments)
    require(database.validation_fraction, "quickstart needs a --validation-fraction above 0")
    config = RunConfig.from_dict(settings, {"chunk_size": database.chunk_size})
    require(not config.minutes, "quickstart compares at equal tokens; for minutes, use retro train")
    require_stored_neighbors(config.model)
    make_trainer(config, arguments.out, loggers=[])
    require_fit(config, has_full_batches=True)


@contextmanager
def _stage(seconds: dict[str, float], name: str, title: str = "") -> Iterator[None]:
    if title:
        log.info("==> %s", title)
    start = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - start


def _sample(model: RetroModel, database: Database, scores: Scores) -> tuple[str, Completion]:
    """Continue the middle of the longest held-out document, from a database that lacks it."""
    store = scores.table.text
    document = int(store.lengths.argmax())
    start = int(store.lengths[document]) // 2
    tokens = store.read(np.array([document, start]), _PROMPT_TOKENS)
    prompt = store.tokenizer.decode(tokens)
    engine = Engine(model, database.without_validation(), max_batch_size=1)
    return prompt, engine.generate([prompt], _SAMPLE)[0]

"""`retro.quickstart`: the whole pipeline, beside a model that does not retrieve."""

import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from retro.api.configuration import Composition, Overrides, override_words
from retro.api.evaluate import Evaluation
from retro.api.prepare import prepare
from retro.api.train import train
from retro.checkpoint.run_folder import RUN_FORMAT
from retro.config import DatabaseConfig, RunConfig
from retro.corpus.corpus import standard_library
from retro.corpus.input_file import printable
from retro.corpus.inputs import Documents, ReadingOptions
from retro.errors import require
from retro.evaluation import tables
from retro.evaluation.report import render_report, require_room_for_report, write_report
from retro.evaluation.scores import Scores, score
from retro.evaluation.summary import summarize
from retro.inference.engine import Engine
from retro.inference.request import Completion, format_with_sources
from retro.inference.sampler import SamplingParams
from retro.model.loading import load_for_inference
from retro.model.retro import RetroModel
from retro.planning.plan import fit_to_memory
from retro.process import keeping_freed_memory, quiet_lightning
from retro.retrieval.database import Database
from retro.retrieval.neighbors import neighbors_read_by
from retro.storage import Format, StrPath, require_replaceable, scratch_folder
from retro.training.trainer import make_trainer

log = logging.getLogger(__name__)

REPORT_FORMAT = Format("report", "report.json", 1, made_by="retro quickstart")
_RUNS = {"retro": [], "baseline": ["model.cross_attention_layers=[]", "model.suffix_head=false"]}
_FOLDERS = {"model": "retro", "baseline": "baseline", "database": "db"}
_SAMPLE = SamplingParams(max_new_tokens=48, temperature=0.6, seed=0)
_PROMPT_TOKENS = 48


@dataclasses.dataclass(frozen=True)
class Comparison(Evaluation):
    """The quickstart's scores, whose `baseline` is the same decoder without retrieval."""

    sample: str = dataclasses.field(default="", repr=False)  # with its sources

    def __str__(self) -> str:
        parts = [
            "A sample, continued from held-out text at the >>>:",
            self.sample,
            tables.as_text(tables.score_rows(self._summary)),
            tables.verdict(self._summary),
            *self.warnings,
        ]
        return "\n\n".join(parts)


def quickstart(
    corpus: Documents | None = None,
    out: StrPath = "runs/quickstart",
    overrides: Overrides = None,
    **options: Any,
) -> Comparison:
    """Prepare `corpus`, train with and without retrieval on equal tokens, and compare the two.

    The default corpus is Python's standard library. `overrides` are for both runs, and `options`
    are those of `prepare`. The folder `out` gets `db`, `retro`, `baseline` and `report.html`.
    """
    out, words = Path(out), override_words(overrides)
    for name in options.keys() & ReadingOptions.__optional_keys__:
        require(
            corpus is not None, f"`{name}` is one of the options that describe a corpus; give one"
        )
    _require_room(out)
    config = _checked_settings(words, options, out)
    if neighbors_read_by(config.model) > DatabaseConfig.num_neighbors:
        options.setdefault("num_neighbors", config.model.num_neighbors)

    seconds: dict[str, float] = {}
    with _stage(seconds, "prepare"):
        database = prepare(standard_library() if corpus is None else corpus, out / "db", **options)
    metrics = {}
    for name, own_words in _RUNS.items():
        with _stage(seconds, name, f"Training {out / name}"):
            metrics[name] = train(database, out / name, overrides=[*words, *own_words]).metrics
    with keeping_freed_memory(), scratch_folder() as folder:
        with _stage(seconds, "eval", "Scoring the held-out documents"):
            model, baseline = (load_for_inference(out / name) for name in _RUNS)
            table = database.tables.for_model("validation", neighbors_read_by(model.config), folder)
            scores = score(model, table)
            report = summarize(scores, score(baseline, scores.table))
        with _stage(seconds, "generate", "Writing a sample"):
            prompt, completion = _sample(model, database, scores)

    report |= {
        "names": {key: printable(str(out / name)) for key, name in _FOLDERS.items()},
        "seconds": seconds,
        "training_seconds": {name: rows[-1]["seconds"] for name, rows in metrics.items()},
        "sample": {"prompt": prompt, **completion.to_dict()},
    }
    REPORT_FORMAT.write(out, report)
    write_report(out / "report.html", render_report(report, scores, metrics))
    comparison = Comparison._of(REPORT_FORMAT.header | report)
    return dataclasses.replace(comparison, sample=format_with_sources(prompt + ">>>", completion))


def _require_room(out: Path) -> None:
    require_room_for_report(out / "report.html", "`out`")
    require_replaceable(out / REPORT_FORMAT.manifest, REPORT_FORMAT.signature, "`out`")
    for name in _RUNS:
        RUN_FORMAT.require_room(out / name)


def _checked_settings(overrides: list[str], options: dict[str, Any], out: Path) -> RunConfig:
    """Return the settings, having found any mistakes before anything is written."""
    composed = Composition({}, overrides).compose()
    require(not (composed.db or composed.out), "quickstart sets db and out itself; use `out`")
    require(not composed.init, "quickstart trains new models; for init, use `retro.train`")
    sizes = {
        name: options[name] for name in ("chunk_size", "validation_fraction") if name in options
    }
    database = DatabaseConfig(**sizes)
    require(database.validation_fraction, "quickstart needs a `validation_fraction` above 0")
    config = RunConfig.from_dict(composed.settings, {"chunk_size": database.chunk_size})
    require(
        not config.minutes, "quickstart compares at equal tokens; for minutes, use `retro.train`"
    )
    require(
        not config.data.blend, "quickstart trains on its corpus; for data.blend, use `retro.train`"
    )
    with quiet_lightning():
        make_trainer(config, out, loggers=[])
        fit_to_memory(config, has_full_batches=True)
    return config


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

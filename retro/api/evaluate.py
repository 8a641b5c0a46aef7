"""`retro.evaluate`."""

import copy
import dataclasses
import logging
import numbers
import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

import torch
from torch import nn

from retro.api.arguments import check_keywords
from retro.api.train import Run
from retro.checkpoint.run_folder import RunFolder, read_metrics
from retro.checkpoint.stored_model import StoredModel
from retro.config import ParallelConfig
from retro.config.database import DataKind
from retro.corpus.input_file import printable
from retro.corpus.inputs import Documents, Examples, ReadingOptions, open_material, paths_in
from retro.corpus.pairs import Pairs
from retro.corpus.questions import Questions
from retro.datasets.pairs import PairDataset
from retro.errors import RetroError, require
from retro.evaluation import tables
from retro.evaluation.answers import score_answers
from retro.evaluation.questions import score_questions
from retro.evaluation.report import render_report, require_room_for_report, write_report
from retro.evaluation.rivals import with_best_passage
from retro.evaluation.scores import Scores, require_text, score
from retro.evaluation.summary import summarize
from retro.evaluation.sweeps import Sweeps, plan_sweeps, variants_of
from retro.model.loading import load_for_inference
from retro.model.opening import open_model
from retro.model.retro import RetroModel
from retro.ops.hardware import best_device, dtype_for
from retro.parallel import launch
from retro.parallel.collectives import all_gather_object
from retro.parallel.groups import Group, Groups, initialize_groups
from retro.process import keeping_freed_memory
from retro.retrieval.database import Database
from retro.retrieval.neighbors import neighbors_read_by
from retro.retrieval.tables import RetrievalTable
from retro.storage import StrPath, require_path, scratch_folder

log = logging.getLogger(__name__)

Summary = dict[str, Any]
_Page = str | RetroError | None  # the report, or why it could not be made


@dataclass(frozen=True)
class Score:
    """How well a model predicts the text under one condition."""

    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float | None  # None for tokens that were imported without a tokenizer
    exact_match: float | None = None  # these two are for prompts with completions
    f1: float | None = None


@dataclass(frozen=True)
class Evaluation:
    """A model's scores. Printing it gives the tables of `retro eval`."""

    retrieval: Score  # with the real neighbours
    random: Score  # with unrelated ones
    off: Score  # with none
    baseline: Score | None
    baseline_with_suffixes: Score | None  # mixed with counts of what followed its longest suffix
    baseline_with_passage: Score | None  # a pretrained one, with the best passage in its prompt
    warnings: list[str]
    _summary: Summary = field(repr=False)

    @classmethod
    def _of(cls, summary: Summary) -> Self:
        retrieval, random, off = (Score(**summary[x]) for x in ("retrieval", "random", "off"))

        def rival(name: str) -> Score | None:
            found = summary.get(name)
            return found and Score(found["loss"], found["perplexity"], found["bits_per_byte"])

        return cls(
            retrieval,
            random,
            off,
            rival("baseline"),
            rival("baseline_with_suffixes"),
            rival("baseline_with_passage"),
            summary.get("warnings", []),
            summary,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return all the figures as JSON values, with those by overlap and of any sweeps."""
        return copy.deepcopy(self._summary)

    def __str__(self) -> str:
        return tables.describe(self._summary)


@dataclass(frozen=True)
class AnswerScore:
    """How well a model answers under one condition, as shares of the questions."""

    exact_match: float
    f1: float
    contained: float  # the reply has a right answer's words, whatever else it says
    intervals: dict[str, list[float]]  # 95%, for each of the above


@dataclass(frozen=True)
class QuestionEvaluation:
    """A model's scores on questions. Printing it gives the table of `retro eval`."""

    ask: AnswerScore  # as `Engine.ask` answers
    off: AnswerScore  # with no documents
    neighbors: AnswerScore | None  # a RETRO's, with no passage in its prompt
    recall: float  # the share of questions whose passages hold an answer
    _summary: Summary = field(repr=False)

    @classmethod
    def _of(cls, summary: Summary) -> Self:
        ask, off = AnswerScore(**summary["ask"]), AnswerScore(**summary["off"])
        neighbors = AnswerScore(**summary["neighbors"]) if "neighbors" in summary else None
        return cls(ask, off, neighbors, summary["recall"], summary)

    def to_dict(self) -> dict[str, Any]:
        """Return all the figures as JSON values."""
        return copy.deepcopy(self._summary)

    def __str__(self) -> str:
        return tables.describe(self._summary)


class ReportError(RetroError):
    """The report could not be written. The scores are not lost: they are in `evaluation`."""

    evaluation: Evaluation


def evaluate(
    model: StrPath | nn.Module,
    db: Database | StrPath | None = None,
    data: Documents | None = None,
    baseline: StrPath | nn.Module | None = None,
    report: StrPath | None = None,
    *,
    data_kind: DataKind | None = None,
    k: int | None = None,
    rerank: bool | str = False,
    sequence_length: int | None = None,
    stride: int | None = None,
    sweep: bool | None = None,
    precision: str | None = None,
    devices: int | None = None,
    tensor_parallel: int = 1,
    **reading: Unpack[ReadingOptions],
) -> Evaluation | QuestionEvaluation:
    """Score `model` with its real neighbours, with random ones, and with none.

    It is scored on the validation split of `db`, or on `data`: text, or prompts with completions.
    `baseline` is a second model to compare with, and `report` an HTML file to write. Text is scored
    in windows of `sequence_length` tokens that advance by `stride`. `sweep` also varies the number
    of neighbours and the size of the database, as a report does by default.

    If `data` holds questions with answers, they are asked as `Engine.ask` does with `k` and
    `rerank`, and the result is a `QuestionEvaluation`. `data_kind` says what `data` holds, for
    records that could be of several kinds.

    One device works in this process. For more `devices`, this starts workers, unless this process
    is already one of torchrun's ranks. Each `tensor_parallel` of them share one copy of the model.
    """
    check_keywords(evaluate, reading)
    sequence_length = _whole(sequence_length, "sequence_length")
    stride, devices = _whole(stride, "stride"), _whole(devices, "devices")
    tensor_parallel = _whole(tensor_parallel, "tensor_parallel") or 0
    if report:
        require_path(report, "report")
        require_room_for_report(Path(report), "`report`")
    database = db if db is None or isinstance(db, Database) else Database.open(db)
    material = open_material(data, data_kind, **reading)
    examples = material if isinstance(material, Examples) else None
    corpus = None if isinstance(material, Examples) else material
    kind = "questions" if isinstance(material, Questions) else "pairs"
    require(
        database or isinstance(material, Pairs),
        "`db` is missing; give a database made by `retro.prepare`",
    )
    require(
        isinstance(material, Questions) or (k is None and not rerank),
        "k and `rerank` are for questions, and `data` holds none; leave them out",
    )
    lengths = {"sequence_length": sequence_length, "stride": stride}
    for name, value in {"report": report, "baseline": baseline, "sweep": sweep, **lengths}.items():
        require(
            value is None or not examples, f"`{name}` is for text, and `data` holds {kind}; drop it"
        )
    for name, tokens in lengths.items():
        size = database.chunk_size if database else 1
        require(
            tokens is None or (tokens > 0 and tokens % size == 0),
            f"`{name}` is {tokens}; it must be a positive multiple of the chunk size, {size}",
        )
    dtype_for(precision, best_device(), None)  # refuses an unknown one before any work

    with scratch_folder() as folder:
        job = _Job(
            model=_stored(model, "model", folder),
            baseline=None if baseline is None else _stored(baseline, "baseline", folder),
            database=database and database.pinned(),
            examples=examples,
            k=_whole(k, "k"),
            rerank=rerank,
            has_corpus=corpus is not None,
            text_folder=folder / "text",
            names=_names(model, baseline, database, data),
            sequence_length=sequence_length,
            stride=stride,
            sweeps=bool(report) if sweep is None else sweep,
            has_report=bool(report),
            precision=precision,
            tensor_parallel=tensor_parallel,
        )
        job.check(asks_for_sweep=bool(sweep))
        count, are_running = _ranks(devices, tensor_parallel)
        is_node_leader = not are_running or os.environ.get("LOCAL_RANK", "0") == "0"
        if job.database and not examples and is_node_leader:
            if corpus is not None:
                job.database.tables.for_documents(corpus, job.text_folder, job.num_neighbors())
            table = job.table(job.text_folder)
            require_text(table)
            table.suffixes.open()  # before the other ranks, as that may upgrade the database
        if count == 1 or are_running:
            summary, page = job.run(count)
        else:
            with launch.Workers(count) as workers:
                summary, page = workers.call(job.for_workers().run, count)

    if isinstance(material, Questions):
        return QuestionEvaluation._of(summary)
    evaluation = Evaluation._of(summary)
    if report and page:
        try:
            if isinstance(page, RetroError):
                raise page
            write_report(Path(report), page)
        except (OSError, RetroError) as error:
            failure = ReportError(f"cannot write the report: {error}; check the path and the disk")
            failure.evaluation = evaluation
            raise failure from error
    return evaluation


@dataclass(frozen=True, kw_only=True)
class _Job:
    """An evaluation, as each rank carries it out."""

    model: StoredModel | str
    baseline: StoredModel | str | None
    database: Database | None
    examples: Examples | None
    k: int | None
    rerank: bool | str
    has_corpus: bool  # whether `data` is text
    text_folder: Path  # where the node's first rank puts that, and any neighbours that it finds
    names: dict[str, str]
    sequence_length: int | None
    stride: int | None
    sweeps: bool
    has_report: bool
    precision: str | None
    tensor_parallel: int

    def for_workers(self) -> "_Job":
        """Return this job with its models by name, for other processes to open."""
        model, baseline = (getattr(x, "name", None) for x in (self.model, self.baseline))
        return dataclasses.replace(self, model=str(model), baseline=baseline)

    def check(self, asks_for_sweep: bool) -> None:
        """Refuse models that do not suit the database or the options."""
        for role, source in (("model", self.model), ("baseline", self.baseline)):
            if source is None:
                continue
            stored, name = self._open(source), self._name(role)
            config, tensor = stored.config, self.tensor_parallel
            reads_only_text = isinstance(self.examples, Questions) and stored.tokenizer
            if self.database and not reads_only_text:
                self.database.check_model(config, stored.tokenizer, self.names.get(role, "MODEL"))
            require(
                (self.stride or 0) <= config.sequence_length,
                f"`stride` is {self.stride}; it must be at most the length of {name}'s windows, "
                f"{config.sequence_length}",
            )
            require(
                1 <= tensor <= config.num_heads,
                f"`tensor_parallel` is {tensor}; it must be from 1 to the model's "
                f"{config.num_heads} heads",
            )
        require(
            self._open(self.model).config.retrieves or not asks_for_sweep,
            f"{self._name('model')} does not retrieve, so there is nothing to vary; leave `sweep` "
            "out",
        )

    def num_neighbors(self) -> int:
        """Return the most neighbours that either model reads."""
        models = (self._open(x) for x in (self.model, self.baseline) if x is not None)
        return max(neighbors_read_by(model.config) for model in models)

    def table(self, folder: Path) -> RetrievalTable:
        """Return the text to score with its neighbours, which only the first call has to find."""
        assert self.database
        if self.has_corpus:
            return self.database.tables.open_documents(folder)
        count = self.num_neighbors()
        return self.database.tables.for_model("validation", count, folder, with_additions=True)

    def run(self, count: int) -> tuple[Summary, _Page]:
        """Do this rank's share. Return the summary, and on the first rank the report's page."""
        groups, device, world = Groups(), best_device(), Group()
        if count > 1:
            device = launch.join_ranks(device)
            groups = initialize_groups(ParallelConfig(tensor=self.tensor_parallel))
            world = Group.world()
        with keeping_freed_memory(), scratch_folder() as folder:
            if isinstance(self.examples, Questions):
                return self._score_questions(self.examples, groups, device), None
            if self.examples:
                return self._score_pairs(self.examples, groups, device), None
            summary, page = self._score_text(groups, device, world, folder)
            # The wait for it also keeps the joined text until every rank has finished.
            return all_gather_object(summary, world)[0], page

    def _score_questions(
        self, questions: Questions, groups: Groups, device: torch.device
    ) -> Summary:
        assert self.database
        model = load_for_inference(self._open(self.model), self.precision, groups, device)
        summary = score_questions(model, self.database, questions, self.k, self.rerank)
        return summary | {"names": self.names}

    def _score_pairs(self, given: Pairs, groups: Groups, device: torch.device) -> Summary:
        stored = self._open(self.model)
        pairs = PairDataset(given, stored.config, stored.tokenizer, self.database)
        if limit := stored.config.max_length:
            pairs.require_fit(limit, "the model's limit", "shorten it")
        model = load_for_inference(stored, self.precision, groups, device)
        return score_answers(model, pairs, self._name("model")) | {"names": self.names}

    def _score_text(
        self, groups: Groups, device: torch.device, world: Group, folder: Path
    ) -> tuple[Summary, _Page]:
        database = self.database
        assert database
        local_rank = int(os.environ.get("LOCAL_RANK", 0)) if world.size > 1 else 0
        table = self.table(all_gather_object(self.text_folder, world)[world.rank - local_rank])

        def load(source: StoredModel | str) -> RetroModel:
            return load_for_inference(self._open(source), self.precision, groups, device)

        sweeps = self._plan_sweeps(database, table, folder)
        score_text = partial(score, table=table, stride=self.stride)
        scores = score_text(load(self.model), further=variants_of(sweeps), name=self._name("model"))
        baseline = with_passage = None
        if self.baseline:
            model = load(self.baseline)
            baseline = score_text(model, conditions=["retrieval"], name=self._name("baseline"))
            if model.config.is_imported and not model.config.retrieves:
                with_passage = _try_best_passage(model, baseline, database)
        if world.rank:
            return {}, None
        summary = summarize(scores, baseline, sweeps, with_passage) | {"names": self.names}
        if not self.has_report:
            return summary, None
        runs = {"retro": self.names.get("model"), "baseline": self.names.get("baseline")}
        files = {key: RunFolder(Path(run)).metrics for key, run in runs.items() if run}
        try:
            metrics = {key: read_metrics(file) for key, file in files.items()}
        except RetroError as error:  # which must not lose the scores
            return summary, error
        return summary, render_report(summary, scores, metrics)

    def _plan_sweeps(self, database: Database, table: RetrievalTable, folder: Path) -> Sweeps:
        def search_fraction(fraction: float) -> RetrievalTable:
            return database.tables.search_again(
                table.text, folder / str(fraction), fraction, table.width
            )

        config = self._open(self.model).config
        if not (self.sweeps and config.retrieves and table.has_neighbors):
            return {}
        if database.tables.why_no_search():
            log.info("The database's size is not varied, as its neighbours cannot be found again")
            return plan_sweeps(config, table, None)
        return plan_sweeps(config, table, search_fraction)

    def _open(self, source: StoredModel | str) -> StoredModel:
        stored = open_model(source)
        length = self.sequence_length or stored.config.sequence_length
        config = dataclasses.replace(stored.config, sequence_length=length)
        return dataclasses.replace(stored, config=config)

    def _name(self, role: str) -> str:
        return self.names.get(role, f"the {role}")


def _try_best_passage(model: RetroModel, scores: Scores, database: Database) -> Summary | None:
    """Measure that rival, unless the database cannot be searched. The other scores still count."""
    try:
        return with_best_passage(model, scores, database.without_validation().passage_index())
    except RetroError as error:
        log.warning("The baseline is not scored with the best passage: %s", error)
        return None


def _whole(value: Any, argument: str) -> int | None:
    """Return an integer, which may be NumPy's, as Python's."""
    if value is None:
        return None
    require(isinstance(value, numbers.Integral), f"`{argument}` is {value!r}; give a whole number")
    return int(value)


def _stored(model: StrPath | nn.Module, argument: str, scratch: Path) -> StoredModel:
    """Open `model`. An object is saved into `scratch`, so that scoring leaves it as it is."""
    if not isinstance(model, nn.Module):
        require_path(model, argument)
        return open_model(model)
    ours = model if isinstance(model, RetroModel) else RetroModel.from_pretrained(model)
    require(
        ours.groups.layout == ParallelConfig(), "this model is split; save it, and give its folder"
    )
    ours.save_pretrained(scratch / argument)
    return open_model(scratch / argument)


def _names(
    model: object, baseline: object, database: Database | None, data: Documents | None
) -> dict[str, str]:
    """Return the paths as they were given, so that a report shows no more of the machine."""
    given = {"model": model, "baseline": baseline, "database": database and database.path}
    names = {key: os.fspath(x) for key, x in given.items() if isinstance(x, str | os.PathLike)}
    for key, run in given.items():
        if isinstance(run, Run) and run.path.is_relative_to(Path.cwd()):
            names[key] = str(run.path.relative_to(Path.cwd()))
    if paths := paths_in(data):
        names["data"] = ", ".join(os.fspath(path) for path in paths)
    return {key: printable(name) for key, name in names.items()}


def _ranks(devices: int | None, tensor_parallel: int) -> tuple[int, bool]:
    """Return how many ranks evaluate, and whether they are running already, as torchrun's are."""
    require(devices is None or devices >= 1, f"`devices` is {devices}; it must be at least 1")
    # A rank's child, such as the command in a wrapper script, joins the others if it asks for more.
    asks_for_more = max(devices or 1, tensor_parallel) > 1 and "TORCHELASTIC_RUN_ID" in os.environ
    are_running = devices != 1 and (launch.is_torchrun_rank() or asks_for_more)
    local = count = devices or tensor_parallel
    if are_running:
        local, count = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
        require(
            devices in (None, local),
            f"`devices` is {devices}, and torchrun started {local}; leave it out",
        )
    gpus = torch.cuda.device_count()
    require(not 0 < gpus < local, f"`devices` is {local}; it must be at most the {gpus} GPUs")
    require(
        count % tensor_parallel == 0,
        f"`tensor_parallel` is {tensor_parallel}; it must be a divisor of the devices ({count})",
    )
    return count, are_running

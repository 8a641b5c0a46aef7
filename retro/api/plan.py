"""`retro.plan`."""

import dataclasses
import logging
import numbers
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from retro.api.arguments import check_keywords
from retro.api.configuration import Overrides, keyed, override_words, superseded
from retro.api.train import (
    database_of,
    logger_class,
    open_blend,
    open_data,
    run_config,
    training_composition,
)
from retro.checkpoint.run_folder import RUN_FORMAT
from retro.config import RetroConfig
from retro.config.database import DataKind
from retro.corpus.inputs import Documents, Examples, ReadingOptions
from retro.datasets.blend.passes import CorpusPasses, plan_passes
from retro.errors import RetroError, require
from retro.evaluation.tables import as_text
from retro.process import importing, quiet_lightning
from retro.retrieval.database import Database
from retro.retrieval.neighbors import neighbors_read_by
from retro.storage import StrPath

log = logging.getLogger(__name__)

_MOST_GPU_GIB = 4096  # more would be a size in another unit


@dataclass(frozen=True)
class Plan:
    """What a run would need. Printing it gives a table."""

    model: RetroConfig = dataclasses.field(repr=False)
    parameters: int
    flops_per_token: float  # forward and backward
    devices: int
    accelerator: str
    precision: str
    layout: dict[str, Any]  # the keys `parallel.*`, and `data`
    micro_batch_size: int
    micro_batches: int  # in a step, on each rank
    idle_fraction: float  # of a step, for a pipeline's stages
    memory: dict[str, int]  # bytes on the fullest rank, by what holds them
    checkpoint_copy: int  # bytes of the host's memory for a rank, while it saves in the background
    stages: list[dict[str, Any]] = dataclasses.field(repr=False)  # one for each pipeline rank
    suggestions: list[dict[str, Any]] | None = None  # for a `gpu_memory`, the fastest first
    blend: list[CorpusPasses] | None = None  # what the run takes from each corpus

    def to_dict(self) -> dict[str, Any]:
        """Return the figures as JSON values."""
        return {name: x for name, x in dataclasses.asdict(self).items() if name != "model"}

    def __str__(self) -> str:
        model, layout = self.model, self.layout
        sizes = (f"{name} {layout[name]}" for name in ("tensor", "pipeline", "context", "data"))
        devices = f"{self.devices} {self.accelerator} in {self.precision} = {' x '.join(sizes)}"
        if layout["sequence"]:
            devices += ", with sequence parallelism"
        if layout["shard_weights"]:
            devices += ", with sharded weights"
        step = f"{self.micro_batches} x {self.micro_batch_size} x {model.sequence_length:,}"
        step += " (micro-batches, sequences, tokens)"
        if layout["pipeline"] > 1:
            step += f"; stages idle {self.idle_fraction:.0%} of it"
        lines = [
            f"Parameters: {self.parameters:,}, with a vocabulary of {model.vocab_size:,} and "
            f"chunks of {model.chunk_size}",
            f"FLOPs per token: {self.flops_per_token:.3g}, forward and backward",
            f"Devices: {devices}",
            f"Step: {step}",
            "",
            "Memory per rank, calculated:",
            as_text(self._memory_rows()),
        ]
        if self.checkpoint_copy:
            copy = self._size(self.checkpoint_copy)
            lines.append(f"While it saves, a rank also has a copy of {copy} in the host's memory.")
        if self.blend:
            lines += ["", *map(str, self.blend)]
        if self.suggestions is not None:
            lines += ["", *self._suggested()]
        return "\n".join(lines)

    def _memory_rows(self) -> list[list[str]]:
        rows = [["Layers", "FLOPs", *map(str.capitalize, self.memory)]]
        for stage in self.stages:
            sizes = map(self._size, stage["memory"].values())
            rows.append([_ranges(stage["layers"]), f"{stage['flops_share']:.0%}", *sizes])
        return rows

    def _size(self, size: int) -> str:
        if self.memory["total"] >= 2**30:
            return f"{size / 2**30:,.2f} GiB"
        return f"{size / 2**20:,.1f} MiB"

    def _suggested(self) -> list[str]:
        if not self.suggestions:
            return ["No layout fits these GPUs; use more, a smaller model or shorter sequences."]
        rows = [["Overrides", "Memory", "Time"]]
        for x in self.suggestions:
            overrides = " ".join(x["overrides"]) or "(as given)"
            rows.append([overrides, self._size(x["memory"]), f"{x['relative_time']:.2f}"])
        return ["Layouts that fit, by estimated time (1 is the arithmetic alone):", as_text(rows)]


def _ranges(layers: list[int]) -> str:
    """Spell a rank's layers as in "0-3, 8-11"."""
    firsts = [layer for layer in layers if layer - 1 not in layers]
    lasts = [layer for layer in layers if layer + 1 not in layers]
    return ", ".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))


def plan(
    db: Database | StrPath | None = None,
    out: StrPath | None = None,
    preset: str | None = None,
    overrides: Overrides = None,
    *,
    init: StrPath | None = None,
    data: Documents | None = None,
    data_kind: DataKind | None = None,
    gpu_memory: float | None = None,
    config_dir: StrPath | None = None,
    config_name: str | None = None,
    **reading: Unpack[ReadingOptions],
) -> Plan:
    """Check what `train` would be given, and calculate the run's size, FLOPs and memory.

    Nothing is allocated or written, and the devices need not exist. Given `gpu_memory`, the GiB of
    one GPU, it also suggests layouts for as many GPUs as `trainer.devices` and `.num_nodes` say.
    """
    check_keywords(plan, reading)
    material = open_data(data, data_kind, **reading)
    words = override_words(overrides, preset)
    if gpu_memory is not None:
        words = _for_gpus(words, gpu_memory)
    composition = training_composition(db, out, init, words, material, config_dir, config_name)
    composed = composition.compose()
    database = database_of(composed, db)
    config, initial = run_config(composed, database, material)
    blend = open_blend(config, database, material, data_kind=data_kind, **reading)
    with importing():  # which is slow, so only once the settings are good
        from retro.planning.hardware import shortage
        from retro.planning.plan import Planner
        from retro.planning.suggestions import suggest
        from retro.training.data import ExamplesDataModule, RetroDataModule

    if composed.out:
        RUN_FORMAT.require_room(Path(composed.out))
    if composed.logger:
        logger_class(composed.logger)
    tokenizer = initial.tokenizer if initial else None
    if isinstance(material, Examples):
        if database or tokenizer:  # without which their lengths are unknown
            ExamplesDataModule.of(material, config, tokenizer, database)  # refuses any too long
    elif database and not material:
        RetroDataModule(database, config.data).check(config.model)
    elif database:
        database.tables.index_for_other_text()
        database.tables.check_num_neighbors("validation", neighbors_read_by(config.model))
    with quiet_lightning():
        planner = Planner(config)
        suggestions = None if gpu_memory is None else suggest(planner, gpu_memory * 2**30)
        try:
            figures = planner.figures(config)
        except RetroError as error:
            if not suggestions:
                raise
            raise RetroError(f"{error}, or add {' '.join(suggestions[0]['overrides'])}") from error
    if blend:
        figures["blend"] = plan_passes(blend, config, database)
    if reason := shortage(figures, config.trainer.get("num_nodes", 1)):
        log.warning("`retro.train` would refuse this here: %s", reason)
    if replaced := superseded(words):
        log.info("Later overrides replace %s", " ".join(replaced))
    return Plan(config.model, **figures, suggestions=suggestions)


def _for_gpus(overrides: list[str], gpu_memory: object) -> list[str]:
    """Check `gpu_memory`, and return `overrides` that plan for GPUs."""
    is_size = isinstance(gpu_memory, numbers.Real) and 1 <= float(gpu_memory) < _MOST_GPU_GIB
    require(is_size, f"`gpu_memory` is {gpu_memory!r}; give the GiB of one GPU, such as 80")
    accelerator = keyed(overrides).get("trainer.accelerator")
    if accelerator is None:
        return [*overrides, "trainer.accelerator=gpu"]
    require(
        accelerator.strip("'\"") in ("gpu", "cuda"),
        f"`gpu_memory` plans for GPUs; leave out trainer.accelerator={accelerator}",
    )
    return overrides

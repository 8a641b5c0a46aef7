"""`retro.plan`."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from retro.api.arguments import check_keywords
from retro.api.configuration import Overrides, override_words, superseded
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
from retro.datasets.blend.passes import plan_passes
from retro.evaluation.tables import as_text
from retro.process import importing, quiet_lightning
from retro.retrieval.database import Database
from retro.retrieval.neighbors import neighbors_read_by
from retro.storage import StrPath

log = logging.getLogger(__name__)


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
    stages: list[dict[str, Any]] = dataclasses.field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the figures as JSON values."""
        return {name: x for name, x in dataclasses.asdict(self).items() if name != "model"}

    def __str__(self) -> str:
        model, layout = self.model, self.layout
        sizes = (f"{name} {layout[name]}" for name in ("tensor", "pipeline", "context", "data"))
        devices = f"{self.devices} {self.accelerator} in {self.precision} = {' x '.join(sizes)}"
        if layout["sequence"]:
            devices += ", with sequence parallelism"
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
        return "\n".join(lines)

    def _memory_rows(self) -> list[list[str]]:
        is_large = self.memory["total"] >= 2**30
        unit, name, digits = (2**30, "GiB", 2) if is_large else (2**20, "MiB", 1)
        rows = [["Layers", "FLOPs", *map(str.capitalize, self.memory)]]
        for stage in self.stages:
            layers = f"{stage['layers'][0]}-{stage['layers'][-1]}"
            sizes = (f"{size / unit:,.{digits}f} {name}" for size in stage["memory"].values())
            rows.append([layers, f"{stage['flops_share']:.0%}", *sizes])
        return rows


def plan(
    db: Database | StrPath | None = None,
    out: StrPath | None = None,
    preset: str | None = None,
    overrides: Overrides = None,
    *,
    init: StrPath | None = None,
    data: Documents | None = None,
    data_kind: DataKind | None = None,
    config_dir: StrPath | None = None,
    config_name: str | None = None,
    **reading: Unpack[ReadingOptions],
) -> Plan:
    """Check what `train` would be given, and calculate the run's size, FLOPs and memory.

    Nothing is allocated or written, and the devices need not exist.
    """
    check_keywords(plan, reading)
    material = open_data(data, data_kind, **reading)
    words = override_words(overrides, preset)
    composition = training_composition(db, out, init, words, material, config_dir, config_name)
    composed = composition.compose()
    database = database_of(composed, db)
    config, initial = run_config(composed, database, material)
    blend = open_blend(config, database, material, data_kind=data_kind, **reading)
    with importing():  # which is slow, so only once the settings are good
        from retro.planning.hardware import shortage
        from retro.planning.plan import plan as calculate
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
        figures = calculate(config)
    for passes in plan_passes(blend, config, database) if blend else ():
        log.info("%s", passes)
    if reason := shortage(figures, config.trainer.get("num_nodes", 1)):
        log.warning("`retro.train` would refuse this here: %s", reason)
    if replaced := superseded(words):
        log.info("Later overrides replace %s", " ".join(replaced))
    return Plan(config.model, **figures)

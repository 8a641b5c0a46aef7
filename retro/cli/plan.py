"""`retro plan`."""

import logging
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from retro.checkpoint.run_folder import RUN_FORMAT
from retro.cli.output import show
from retro.cli.process import importing, quieten_lightning
from retro.cli.train import (
    Job,
    compose,
    material_of,
    preset_for,
    run_config,
    starting_model,
    superseded,
)
from retro.corpus.corpus import Corpus
from retro.corpus.pairs import Pair
from retro.retrieval.database import Database
from retro.retrieval.neighbors import require_stored_neighbors

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    material = material_of(arguments)
    compose(partial(_plan, material), arguments, new_preset=preset_for(material))


def _plan(material: Corpus | list[Pair] | None, arguments: Namespace, job: Job) -> None:
    places = job.places
    database = Database.open(str(places["db"])) if places["db"] else None
    config, _ = run_config(job.settings, database, starting_model(places))
    with importing():  # which is slow, so only once the settings are good
        from retro.evaluation.tables import as_text
        from retro.planning.hardware import shortage
        from retro.planning.plan import plan
        from retro.training.data import RetroDataModule

    quieten_lightning()
    if places["out"]:
        RUN_FORMAT.require_room(Path(str(places["out"])))
    if database and not material:
        RetroDataModule(database, config.data).training_sequences(config.model)
    elif not isinstance(material, list):
        require_stored_neighbors(config.model)
    figures = plan(config)
    if reason := shortage(figures, config.trainer.get("num_nodes", 1)):
        log.warning("retro train would refuse this here: %s", reason)
    if replaced := superseded(arguments.words):
        log.info("Later overrides replace %s", " ".join(replaced))
    model, layout = config.model, figures["layout"]
    sizes = (f"{name} {layout[name]}" for name in ("tensor", "pipeline", "context", "data"))
    idle = f"; stages idle {figures['idle_fraction']:.0%} of it" if layout["pipeline"] > 1 else ""
    lines = [
        f"Parameters: {figures['parameters']:,}, with a vocabulary of {model.vocab_size:,} and "
        f"chunks of {model.chunk_size}",
        f"FLOPs per token: {figures['flops_per_token']:.3g}, forward and backward",
        f"Devices: {figures['devices']} {figures['accelerator']} in {figures['precision']} = "
        + " x ".join(sizes)
        + (", with sequence parallelism" if layout["sequence"] else ""),
        f"Step: {figures['micro_batches']} x {figures['micro_batch_size']} x "
        f"{model.sequence_length:,} (micro-batches, sequences, tokens){idle}",
        "",
        "Memory per rank, calculated:",
        as_text(_memory_rows(figures["stages"])),
    ]
    show(arguments.json, figures, "\n".join(lines))


def _memory_rows(stages: list[dict[str, Any]]) -> list[list[str]]:
    is_large = max(stage["memory"]["total"] for stage in stages) >= 2**30
    unit, name, digits = (2**30, "GiB", 2) if is_large else (2**20, "MiB", 1)
    return [["Layers", "FLOPs", *(part.capitalize() for part in stages[0]["memory"])]] + [
        [
            f"{stage['layers'][0]}-{stage['layers'][-1]}",
            f"{stage['flops_share']:.0%}",
            *(f"{size / unit:,.{digits}f} {name}" for size in stage["memory"].values()),
        ]
        for stage in stages
    ]

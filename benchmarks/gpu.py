"""Measure training on one GPU in bf16: against two peers, a plain decoder, and the reference.

Ours is `retro train` by the wall clock, on real packed text. A peer's is a bare step on random
tokens. What is not timed runs first, side by side, and leaves its compiled kernels in the caches.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from bench import FOLDER
from results import Column, Samples, Table, add_round, ratio
from rounds import json_from, run

from retro import Database
from retro.checkpoint.run_folder import read_metrics
from retro.config import DatabaseConfig
from retro.corpus.corpus import standard_library
from retro.errors import RetroError, require
from retro.ops.hardware import peak_flops
from retro.retrieval.build.prepare import prepare

DATABASE = DatabaseConfig(vocab_size=32_000, chunk_size=64)
PAPER, SMALL = ("model=paper_172m",), ("model=small",)
PLAIN = (*SMALL, "model.cross_attention_layers=[]")
GIB_FOR_A_JOB = 26


@dataclass(frozen=True)
class Runner:
    """Starts each entrant in a process of its own. A rehearsal has tiny batches, on the CPU."""

    scratch: Path
    db: Path
    rows: int
    is_rehearsal: bool

    def _options(self, batch: int) -> list[str]:
        common = [f"--db={self.db}", "trainer.precision=bf16-mixed"]
        if self.is_rehearsal:
            return [*common, "data.global_batch_size=1", "data.sequence_length=128"]
        return [*common, "trainer.accelerator=cuda", f"data.global_batch_size={batch}"]

    def _model(self, model: tuple[str, ...]) -> list[str]:
        return [*model, f"data.micro_batch_size={self.rows}"] if model == PAPER else [*model]

    def train(
        self, model: tuple[str, ...], batch: int, steps: int, interval: int, kernels: str = "auto"
    ) -> list[dict[str, float]]:
        """Return the metrics, which are logged at this `interval`."""
        if self.is_rehearsal:
            steps, interval = 2, 1
        with tempfile.TemporaryDirectory(dir=self.scratch) as out:
            words = (
                *("train", f"--out={out}", *self._model(model), *self._options(batch)),
                # As `auto` chooses for a run of the preset's own length.
                f"compile={kernels == 'auto' and not self.is_rehearsal}",
                *(f"trainer.max_steps={steps}", f"trainer.log_every_n_steps={interval}"),
                *("trainer.limit_val_batches=0", "trainer.enable_checkpointing=false"),
                "optimizer.warmup_steps=10",
            )
            run([sys.executable, "-m", "retro", *words], variables={"RETRO_KERNELS": kernels})
            return read_metrics(Path(out, "metrics.csv"))

    def timed(self, model: tuple[str, ...], batch: int, steps: int) -> dict[str, float]:
        """Return the medians of all readings but the first, which includes compiling."""
        rows = self.train(model, batch, steps, interval=10)[1:]
        plan = [sys.executable, "-m", "retro", "plan", "--json"]
        planned = json.loads(
            run([*plan, *self._model(model), *self._options(batch)], variables={}).stdout
        )
        return {
            "speed": statistics.median(row["tokens_per_second"] for row in rows),
            "mfu": statistics.median(row["mfu"] for row in rows),
            "memory": rows[-1]["peak_memory_gib"],
            "planned": planned["memory"]["total"] / 2**30,
        }

    def peer(self, name: str, steps: int, batch: int = 64) -> dict[str, float]:
        options = [f"--batch={batch}", f"--rows={self.rows}", "--compile", f"--steps={steps}"]
        if self.is_rehearsal:
            options = ["--device=cpu", "--batch=1", "--rows=1", "--length=128", "--steps=1"]
        script = FOLDER / "peers/run_on_gpu.py"
        return json_from([sys.executable, script, name, *options], variables={})


def side_by_side(workers: int, *jobs: Callable[[], Any]) -> list[Any]:
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(lambda job: job(), jobs))


def loss_note(ours: list[dict[str, float]], reference: list[dict[str, float]]) -> str:
    pairs = zip(ours, reference, strict=True)
    gap = max(abs(x["train_loss"] / y["train_loss"] - 1) for x, y in pairs)
    return (
        f"Over {len(ours)} steps, the loss falls from {ours[0]['train_loss']:.2f} to "
        f"{ours[-1]['train_loss']:.2f}, within {gap:.2%} of the reference back end's."
    )


def measure(runner: Runner, device: torch.device) -> list[Table]:
    workers = 2
    if device.type == "cuda":
        workers = max(1, torch.cuda.mem_get_info(device)[1] // (GIB_FOR_A_JOB * 2**30))

    def make_database() -> None:
        if not runner.db.exists():
            prepare(standard_library(), runner.db, DATABASE)

    check_kernels = partial(run, [sys.executable, "-m", "retro", "doctor"], variables={})
    warm_sketch = partial(runner.peer, "sketch", steps=1, batch=runner.rows)
    print(side_by_side(3, check_kernels, make_database, warm_sketch)[0].stdout, flush=True)
    curve = partial(runner.train, PAPER, batch=8, steps=50, interval=1)
    warm_ups = [partial(runner.train, x, batch=16, steps=1, interval=1) for x in (SMALL, PLAIN)]
    ours, *_, reference = side_by_side(
        workers, curve, *warm_ups, partial(curve, kernels="reference")
    )

    own: Samples = {}
    add_round(own, "paper_172m", runner.timed(PAPER, batch=64, steps=30))
    add_round(own, "small", runner.timed(SMALL, batch=16, steps=100))
    add_round(own, "small, plain decoder", runner.timed(PLAIN, batch=16, steps=100))
    rivals: Samples = {"retro": own["paper_172m"] | {"rows": [runner.rows]}}
    add_round(rivals, "compiled sketch", runner.peer("sketch", steps=5))
    add_round(rivals, "retro-pytorch", runner.peer("retro-pytorch", steps=3))

    speed = Column("Tokens/s", "speed")
    against = (
        ratio("To the sketch", "speed", "compiled sketch"),
        ratio("To retro-pytorch", "speed", "retro-pytorch"),
    )
    memory = Column("Peak GiB", "memory", ".1f"), Column("Planned GiB", "planned", ".1f")
    share = own["small"]["speed"][0] / own["small, plain decoder"]["speed"][0]
    notes = [
        f"`small` has {share:.0%} of its plain decoder's speed.",
        f"MFU is a share of {peak_flops(device, torch.bfloat16) / 1e12:,.1f} TFLOP/s.",
    ]
    return [
        Table(
            "paper_172m",
            [speed, *against, Column("Micro-batch", "rows")],
            rivals,
            [loss_note(ours, reference)],
        ),
        Table("retro train", [speed, Column("MFU", "mfu", ".1%"), *memory], own, notes),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--db", type=Path, metavar="DIR", help="prepared with --vocab-size 32000 --chunk-size 64")
    add("--micro-batch-size", type=int, choices=[1, 2, 4, 8], default=8, help="of paper_172m")
    add("--rehearse", action="store_true", help="check this script, on the CPU")
    arguments, start = parser.parse_args(), time.perf_counter()
    device = torch.device("cpu" if arguments.rehearse else "cuda")
    require(arguments.rehearse or torch.cuda.is_available(), "PyTorch finds no GPU that it can use")
    require(
        find_spec("retro_pytorch"), "a peer is missing; pip install --no-deps retro-pytorch==0.3.9"
    )
    if arguments.db:
        db = Database.open(arguments.db)
        require(
            (db.tokenizer.vocab_size, db.chunk_size) == (DATABASE.vocab_size, DATABASE.chunk_size),
            f"--db needs {DATABASE.vocab_size} ids and chunks of {DATABASE.chunk_size}",
        )
    with tempfile.TemporaryDirectory() as scratch:
        db_path = arguments.db or Path(scratch, "db")
        runner = Runner(Path(scratch), db_path, arguments.micro_batch_size, arguments.rehearse)
        for table in measure(runner, device):
            print(table.markdown(), end="\n\n")
    print(f"PyTorch {torch.__version__}; {time.perf_counter() - start:.0f} seconds in all.")


if __name__ == "__main__":
    try:
        main()
    except RetroError as error:
        sys.exit(f"gpu.py: error: {error}")

"""Measure memory per rank on CPUs: `retro plan` against real runs, and a ring against one process.

    python benchmarks/memory.py DB

*State* is what a rank's tensors take between two steps. The other figures are the peak of its
resident memory, less what it held before.
"""

import contextlib
import ctypes
import gc
import io
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from retro import RetroConfig, RetroModel
from retro.cli.main import main
from retro.config import ParallelConfig
from retro.parallel.collectives import all_gather_object
from retro.parallel.groups import Group, Groups, initialize_groups
from retro.parallel.sharding import local
from retro.training import RetroModule

RUN = (
    *("model=small", "model.num_layers=6", "data.sequence_length=512", "data.global_batch_size=4"),
    *("data.micro_batch_size=1", "trainer.accelerator=cpu", "trainer.precision=32"),
)
BRIEF = ("trainer.max_steps=2", "trainer.limit_val_batches=0", "trainer.enable_progress_bar=false")
TINY = ("model.hidden_size=32", "model.ffn_hidden_size=32", "data.sequence_length=128")
SHARDED = "parallel.shard_weights=true"
LAYOUTS = {
    "one process": (1, ()),
    "tensor 2, sequence": (2, ("parallel.tensor=2", "parallel.sequence=true")),
    "pipeline 2": (2, ("parallel.pipeline=2",)),
    "context 2": (2, ("parallel.context=2",)),
    "data 2": (2, ()),
    "pipeline 2, interleaved": (2, ("parallel.pipeline=2", "parallel.interleave=2")),
    "data 4, sharded weights": (4, (SHARDED,)),
    "tensor 2, pipeline 2": (4, ("parallel.tensor=2", "parallel.pipeline=2")),
}
LONG = RetroConfig(vocab_size=8192, hidden_size=256, num_layers=6, num_heads=4)
_M_MMAP_THRESHOLD = -3


def _status(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def peak_bytes(work) -> int:
    """Return how far resident memory grows during `work()`."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # so that the system sees each tensor come and go
    gc.collect()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def activation_bytes(config: RetroConfig, groups: Groups, length: int) -> int:
    """Measure both passes over one sequence, beyond the weights and their gradients."""
    model, size = RetroModel(config, groups), config.chunk_size

    def step(length: int) -> None:
        torch.manual_seed(0)
        tokens = torch.randint(2, config.vocab_size, (1, length))
        shape = (1, length // size, config.num_neighbors, 2 * size)
        neighbors = torch.randint(2, config.vocab_size, shape)
        model(tokens, neighbors, tokens, return_logits=False).loss.backward()

    step(8 * size)  # which loads the code, and makes the gradients
    return peak_bytes(lambda: step(length))


def command(*words: str) -> str:
    """Run `retro` in this process, and return what it prints."""
    with (
        mock.patch.object(sys, "argv", ["retro", *words]),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        main()
    return out.getvalue()


def training_bytes(db: str, folder: str, *overrides: str) -> int:
    """Measure a whole `retro train`, saving included, after a tiny one that loads the code."""
    words = ("train", "--db", db, *overrides, *BRIEF)
    command(*words, *TINY, "--out", f"{folder}/warm")
    return peak_bytes(lambda: command(*words, "--out", f"{folder}/run"))


def tensor_bytes(*words: str) -> int:
    """Measure `training_bytes`, with freed memory going back to the system."""
    with mock.patch("retro.training.run.keeping_freed_memory"):
        return training_bytes(*words)


def live_tensor_bytes() -> int:
    """Add up the storage of every tensor that Python can reach, with its gradient."""
    gc.collect()
    tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]
    tensors += [x.grad for x in tensors if x.is_leaf and x.grad is not None]
    return sum(x.nbytes() for x in {local(x).untyped_storage() for x in tensors if not x.is_meta})


def state_bytes(db: str, folder: str, *overrides: str) -> int:
    """Measure what a run keeps after a step: weights, gradients, moments and any buffers."""
    sizes, before, end_step = [], live_tensor_bytes(), RetroModule.on_train_batch_end

    def measure_step(module, *arguments):
        end_step(module, *arguments)
        if module.global_step == 2:
            sizes.append(live_tensor_bytes() - before)

    with mock.patch.object(RetroModule, "on_train_batch_end", measure_step):
        command("train", "--db", db, *overrides, *BRIEF, "--out", f"{folder}/state")
    return sizes[0]


def as_rank(kind: str, *words: str) -> None:
    """Take one `kind` of measurement as one of torchrun's ranks. The first prints the largest."""
    if kind == "ring":
        dist.init_process_group("gloo")
        groups = initialize_groups(ParallelConfig(context=dist.get_world_size()))
        used = activation_bytes(LONG, groups, 8192)
    elif kind == "state":
        used = state_bytes(*words)
    elif kind == "resident":
        used = training_bytes(*words)
    else:
        used = tensor_bytes(*words)
    world = Group.world()
    peaks = all_gather_object(used, world)
    if world.rank == 0:
        print(max(peaks))


def measure(ranks: int, *words: str) -> float:
    """Run `as_rank` on so many `ranks`, and return the fullest one's MiB."""
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    line = [sys.executable, *torchrun, f"--nproc-per-node={ranks}", __file__, "--rank", *words]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return int(done.stdout) / 2**20


def compare(db: str) -> None:
    """Print the ring's saving, and then the plan beside the measurement for each layout."""
    alone, ring = measure(1, "ring"), measure(4, "ring")
    print(f"8192 tokens: {alone:.0f} MiB alone, {ring:.0f} MiB with context 4 ({ring / alone:.1%})")
    print("Layout | State | Total | Resident, each as planned and as measured")
    for name, (ranks, overrides) in LAYOUTS.items():
        words = ("plan", "--db", db, *RUN, *overrides, f"trainer.devices={ranks}", "--json")
        memory, cells = json.loads(command(*words))["memory"], [name]
        memory["state"] = memory["weights"] + memory["gradients"] + memory["optimizer"]
        for kind in ("state", "total", "resident"):
            with tempfile.TemporaryDirectory() as folder:
                used = measure(ranks, kind, db, folder, *RUN, *overrides)
            planned = memory[kind] / 2**20
            cells.append(f"{planned:.0f}, {used:.0f} ({planned / used - 1:+.0%})")
        print(" | ".join(cells), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        as_rank(*sys.argv[2:])
    elif len(sys.argv) == 2:
        compare(sys.argv[1])
    else:
        sys.exit(__doc__)

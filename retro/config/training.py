"""How a model is trained."""

import math
from dataclasses import dataclass
from typing import Literal

from retro.config.model import RetroConfig
from retro.config.settings import Settings


@dataclass(frozen=True, kw_only=True)
class DataConfig(Settings):
    prefix = "data."

    sequence_length: int = 256
    micro_batch_size: int | None = None  # at most. None: a rank's whole share, or 1 in a pipeline
    global_batch_size: int = 8
    neighbor_dropout: float = 0.0  # the share of chunks that are given random neighbours
    num_workers: int | None = None  # threads that make batches ahead. None: 2 on a GPU, else 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_least(1, "sequence_length", "micro_batch_size", "global_batch_size")
        self._check_at_least(0, "num_workers")
        self._check_fraction("neighbor_dropout")

    def micro_batches(self, data_ranks: int, stages: int = 1) -> tuple[int, int]:
        """The size of a micro-batch, and how many of them each rank takes in a step."""
        share, rest = divmod(self.global_batch_size, data_ranks)
        self._check(
            "global_batch_size", not rest, f"a multiple of the data-parallel ranks ({data_ranks})"
        )
        most = min(share, self.micro_batch_size or (share if stages == 1 else 1))
        size = next(size for size in range(most, 0, -1) if share % size == 0)
        return size, share // size

    def check_chunk_size(self, chunk_size: int) -> None:
        self._check(
            "sequence_length",
            self.sequence_length % chunk_size == 0,
            f"a multiple of the database's chunk size, {chunk_size}",
        )


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Settings):
    prefix = "checkpoint."

    every_n_steps: int = 500
    keep: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_least(1, "every_n_steps", "keep")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Settings):
    """AdamW, with a linear warm-up and then a decay that ends with the last step."""

    prefix = "optimizer."

    lr: float = 3e-3
    base_lr: float | None = None  # for the weights that do not serve retrieval, if not `lr`
    beta1: float = 0.9
    beta2: float = 0.95
    weight_decay: float = 0.1
    warmup_steps: int = 50
    decay: Literal["linear", "cosine", "constant"] = "linear"
    final_lr_ratio: float = 0.02
    apex: bool = False  # NVIDIA Apex's `FusedAdam` takes the steps

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_least(0, "lr", "base_lr", "weight_decay", "warmup_steps")
        self._check_fraction("beta1", "beta2", "final_lr_ratio")

    @property
    def freezes_base(self) -> bool:
        return self.base_lr == 0

    def check_model(self, model: RetroConfig) -> None:
        is_sound = model.retrieves or self.base_lr is None
        self._check("base_lr", is_sound, "null for a model without retrieval, which is all base")

    def lr_factor(self, step: int, total_steps: int) -> float:
        """The share of `lr` that the 0-based `step` uses."""
        done = (step - self.warmup_steps) / max(1, total_steps - 1 - self.warmup_steps)
        return self.lr_factor_when(step, done)

    def lr_factor_when(self, step: int, done: float) -> float:
        """The same, when the share `done` of the decay is over."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        done = min(1.0, done)
        left = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
        return self.final_lr_ratio + (1 - self.final_lr_ratio) * left[self.decay]

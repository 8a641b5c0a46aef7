"""A training checkpoint: whole weights and optimizer state, so any layout can load it."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from retro.checkpoint.tensors import read_tensors, write_tensors
from retro.storage import Format, staged_folder

CHECKPOINT_FORMAT = Format("checkpoint", "checkpoint.json", 1, made_by="retro train")


@dataclass(frozen=True)
class TrainingState:
    step: int
    seconds: float  # spent on training so far
    weights: dict[str, Tensor]
    optimizer: dict[str, dict[str, Tensor]]  # by parameter name, then by kind such as "exp_avg"
    loss_scaler: dict[str, Any] | None  # of fp16 training

    def write(self, folder: Path, staging: Path) -> None:
        moments = {
            f"{name}/{kind}": tensor
            for name, state in self.optimizer.items()
            for kind, tensor in state.items()
        }
        with staged_folder(folder, staging):
            write_tensors(staging, "model", self.weights)
            write_tensors(staging, "optimizer", moments)
            CHECKPOINT_FORMAT.write(
                staging,
                {"step": self.step, "seconds": self.seconds, "loss_scaler": self.loss_scaler},
            )

    @classmethod
    def read(cls, folder: Path) -> "TrainingState":
        manifest = CHECKPOINT_FORMAT.read(folder)
        with CHECKPOINT_FORMAT.reading(folder, SafetensorError):
            optimizer: dict[str, dict[str, Tensor]] = defaultdict(dict)
            for key, tensor in read_tensors(folder, "optimizer"):
                name, kind = key.split("/")
                optimizer[name][kind] = tensor.clone()
            weights = dict(read_tensors(folder, "model"))
            return cls(weights=weights, optimizer=dict(optimizer), **manifest)

"""NVIDIA Apex's optimizer and norms, in forms that leave no trace in what a run stores."""

import importlib
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from retro.errors import RetroError, one_line, require
from retro.model.norms import Norm

DEVICE_TYPE = "cuda"

# For each key: Apex's module, and the CUDA extension that a build may lack.
_PARTS = {
    "optimizer.apex": ("apex.optimizers", "amp_C"),
    "apex_norms": ("apex.normalization", "fused_layer_norm_cuda"),
}
_HOW_TO_BUILD = (
    "build it from NVIDIA's source (PyPI's apex is unrelated) with APEX_CPP_EXT=1 APEX_CUDA_EXT=1 "
    "pip install --no-build-isolation git+https://github.com/NVIDIA/apex"
)


def check_apex(trainer: pl.Trainer, *, optimizer: bool, norms: bool) -> None:
    """Refuse the parts of Apex that are chosen and that `trainer` cannot run."""
    device, precision = trainer.strategy.root_device.type, trainer.precision
    for key, is_chosen in (("optimizer.apex", optimizer), ("apex_norms", norms)):
        if not is_chosen:
            continue
        _import_apex(key)
        require(
            device == DEVICE_TYPE,
            f"{key} needs a CUDA device, and this run's is {device}; set {key}=false",
        )
    # Apex's kernel assumes fp32 moments, and PyTorch loads them in the weights' precision.
    require(
        not optimizer or precision in ("32-true", "bf16-mixed", "16-mixed"),
        f"optimizer.apex needs fp32 weights, and trainer.precision is {precision}; "
        "use 32, bf16 or 16",
    )


def fused_adam() -> type[Optimizer]:
    """Return a subclass of `FusedAdam` that has `AdamW`'s methods and state."""
    return type("FusedAdam", (_LikeAdamW, _import_apex("optimizer.apex").FusedAdam), {})


def fuse_norms(model: nn.Module) -> None:
    """Swap the plain norms of `model` for Apex's, which take over their parameters."""
    apex = _import_apex("apex_norms")
    layer_norm, rms_norm = (
        type(kind.__name__, (_WithoutAutocast, kind), {})
        for kind in (apex.FusedLayerNorm, apex.FusedRMSNorm)
    )
    for name, norm in list(model.named_modules()):
        if type(norm) is not Norm:
            continue
        require(
            not norm.is_zero_centered,
            "Apex has no zero-centered norm, which this model needs; set apex_norms=false",
        )
        kind = rms_norm if norm.bias is None else layer_norm
        fused = kind(norm.weight.shape, eps=norm.epsilon).train(norm.training)
        for parameter_name, parameter in norm.named_parameters():
            fused.register_parameter(parameter_name, parameter)
        model.set_submodule(name, fused)


def _import_apex(key: str) -> ModuleType:
    """Import the part of Apex that the setting `key` needs."""
    module, extension = _PARTS[key]
    try:
        importlib.import_module(extension)
        return importlib.import_module(module)
    except ImportError as error:
        raise RetroError(
            f"{key} needs a CUDA device and NVIDIA Apex ({one_line(error)}); {_HOW_TO_BUILD}"
        ) from error


class _WithoutAutocast(nn.Module):
    """Keeps autocast from rounding a norm's input and weights, which it does only for Apex's."""

    weight: Tensor

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype))


class _LikeAdamW(Optimizer):
    """Counts steps for each parameter, as `AdamW` does. Apex counts them for each group."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        Optimizer.zero_grad(self, set_to_none)  # Apex's takes no argument

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        by_count = defaultdict(set)  # one entry, unless some have at times had no gradient
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_count[int(self.state[parameter].get("step", 0))].add(parameter)
        for count, parameters in by_count.items():
            self._step_from(count, parameters)
        return loss

    def _step_from(self, count: int, parameters: set[Tensor]) -> None:
        """Update `parameters`, which have all taken `count` steps so far."""
        # Apex pairs the groups with a list of its own, so empty ones keep their places.
        all_groups = self.param_groups
        self.param_groups = [
            self.defaults  # a group that `AdamW` stored lacks some of Apex's options
            | group
            | {"params": [x for x in group["params"] if x in parameters], "step": count}
            for group in all_groups
        ]
        try:
            super().step()
        finally:
            self.param_groups = all_groups
        for parameter in parameters:
            self.state[parameter]["step"] = torch.tensor(count + 1.0)

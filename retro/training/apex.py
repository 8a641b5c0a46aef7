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
    for key in ["optimizer.apex"] * optimizer + ["apex_norms"] * norms:
        _imported(key)
        require(
            device == DEVICE_TYPE,
            f"{key} needs a CUDA device, and this run's is {device}; set {key}=false",
        )
    # Its kernel takes the moments for fp32, and PyTorch loads them in the weights' precision.
    require(
        not optimizer or precision in ("32-true", "bf16-mixed", "16-mixed"),
        f"optimizer.apex needs fp32 weights, and trainer.precision is {precision}; "
        "use 32, bf16 or 16",
    )


def fused_adam() -> type[Optimizer]:
    """`FusedAdam`, with `AdamW`'s methods and state."""
    return type("FusedAdam", (_LikeAdamW, _imported("optimizer.apex").FusedAdam), {})


def fuse_norms(model: nn.Module) -> None:
    """Swap PyTorch's norms for Apex's, which take over their parameters."""
    apex = _imported("apex_norms")
    for plain, theirs in ((nn.LayerNorm, apex.FusedLayerNorm), (nn.RMSNorm, apex.FusedRMSNorm)):
        kind = type(theirs.__name__, (_WithoutAutocast, theirs), {})
        for name, norm in list(model.named_modules()):
            if isinstance(norm, plain):
                fused = kind(norm.normalized_shape, eps=norm.eps).train(norm.training)
                for parameter_name, parameter in norm.named_parameters():
                    fused.register_parameter(parameter_name, parameter)
                model.set_submodule(name, fused)


def _imported(key: str) -> ModuleType:
    module, extension = _PARTS[key]
    try:
        importlib.import_module(extension)
        return importlib.import_module(module)
    except ImportError as error:
        raise RetroError(
            f"{key} needs a CUDA device and NVIDIA Apex ({one_line(error)}); {_HOW_TO_BUILD}"
        ) from error


class _WithoutAutocast(nn.Module):
    """Under autocast Apex would round the input and the weights, which PyTorch's norms do not."""

    weight: Tensor

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype))


class _LikeAdamW(Optimizer):
    """Apex counts steps for each group. This keeps them for each parameter, as `AdamW` does."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        Optimizer.zero_grad(self, set_to_none)  # Apex's takes no argument

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        due = (x for group in self.param_groups for x in group["params"] if x.grad is not None)
        by_count = defaultdict(set)  # one entry, unless some have at times had no gradient
        for parameter in due:
            by_count[int(self.state[parameter].get("step", 0))].add(parameter)
        for count, parameters in by_count.items():
            self._step_from(count, parameters)
        return loss

    def _step_from(self, count: int, parameters: set[Tensor]) -> None:
        # Apex pairs the groups with a list of its own, so empty ones keep their places.
        lasting = self.param_groups
        self.param_groups = [
            self.defaults  # which a group that `AdamW` stored has only in part
            | group
            | {"params": [x for x in group["params"] if x in parameters], "step": count}
            for group in lasting
        ]
        try:
            super().step()
        finally:
            self.param_groups = lasting
        for parameter in parameters:
            self.state[parameter]["step"] = torch.tensor(count + 1.0)

"""The back ends, and the choice of one for each kind of device."""

import os
from functools import cache

import torch
from torch import Tensor

from retro.errors import import_extra, require
from retro.ops.backends.base import Backend
from retro.ops.backends.cpu.backend import CpuBackend
from retro.ops.backends.cpu.build import library
from retro.ops.backends.cuda.backend import CudaBackend
from retro.ops.backends.cuda.selftest import UNCHECKED, has_passed

VARIABLE = "RETRO_KERNELS"
_CHOICES = ("auto", "reference", "triton")
BACKENDS: dict[str, Backend] = {
    "reference": Backend(),
    "cpu": CpuBackend(),
    "cuda": CudaBackend(may_use=has_passed),
    "unchecked cuda": UNCHECKED,
}


def backend_for(x: Tensor, training: bool = True) -> Backend:
    """Return the back end of the device that holds `x`.

    A layer also says whether it is `training`. If not, an ordinary fp32 pass on a CPU takes
    PyTorch's own operations, so that a pretrained model rounds just as it does in transformers.
    """
    if not x.is_cpu:
        return backend_on(x.device.type)
    if not training and x.dtype == torch.float32 and _is_ordinary_pass():
        return BACKENDS["reference"]
    return backend_on("cpu")


def _is_ordinary_pass() -> bool:
    if torch.is_autocast_enabled("cpu"):
        return False
    return torch.compiler.is_compiling() or not torch.is_inference_mode_enabled()


def backend_on(device_type: str) -> Backend:
    return BACKENDS[_chosen(device_type)]


@torch.compiler.assume_constant_result
def _chosen(device_type: str) -> str:
    return choose(device_type)


@cache
def choose(device_type: str) -> str:
    """Return the name of a device's back end. The first call for a CPU builds its kernels."""
    choice = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    require(choice in _CHOICES, f"{VARIABLE} is {choice!r}; use one of {', '.join(_CHOICES)}")
    if choice == "reference":
        return "reference"
    is_interpreted = device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if choice == "triton" and (device_type == "cuda" or is_interpreted):
        import_extra("triton", "triton")
        return "unchecked cuda"
    if device_type == "cuda":
        return "cuda"
    return "cpu" if device_type == "cpu" and library() else "reference"

"""The registry of back ends, and the choice of one for each kind of device.

To add a back end, subclass `Backend` and call `register_backend` at the end of this file.
"""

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

BACKENDS: dict[str, Backend] = {
    "reference": Backend(),
    "cpu": CpuBackend(),
    "cuda": CudaBackend(may_use=has_passed),
    "unchecked cuda": UNCHECKED,
}
_CHOICES = ["auto", "reference", "triton"]  # the values that RETRO_KERNELS may have


def register_backend(name: str, backend: Backend) -> None:
    """Make RETRO_KERNELS=`name` select `backend`, on each device that it supports."""
    require(
        name.isidentifier() and name.islower(),
        f"a back end cannot be named {name!r}; use lower-case letters, digits and underscores",
    )
    require(
        name not in BACKENDS and name not in _CHOICES,
        f"the back end name {name!r} is taken; choose another",
    )
    require(
        isinstance(backend, Backend),
        f"the back end {name!r} is {backend!r}; give an instance of a subclass of Backend",
    )
    BACKENDS[name] = backend
    _CHOICES.append(name)


def backend_for(x: Tensor, training: bool = True) -> Backend:
    """Return the back end for the device that holds `x`.

    Layers also pass `training`. Outside training and inference mode, an fp32 pass on a CPU skips
    the C++ kernels, so that a pretrained model rounds exactly as it does in transformers.
    """
    if not x.is_cpu:
        return backend_on(x.device.type)
    name = _choose_while_tracing("cpu")
    if not training and name == "cpu" and x.dtype == torch.float32 and _is_ordinary_pass():
        return BACKENDS["reference"]
    return BACKENDS[name]


def _is_ordinary_pass() -> bool:
    """Return whether this pass is neither autocast nor, unless compiled, in inference mode."""
    if torch.is_autocast_enabled("cpu"):
        return False
    return torch.compiler.is_compiling() or not torch.is_inference_mode_enabled()


def backend_on(device_type: str) -> Backend:
    """Return the back end for a kind of device, such as "cpu" or "cuda"."""
    return BACKENDS[_choose_while_tracing(device_type)]


@torch.compiler.assume_constant_result
def _choose_while_tracing(device_type: str) -> str:
    """Call `choose`, whose result `torch.compile` then takes as a constant."""
    return backend_name(device_type)


@cache
def backend_name(device_type: str) -> str:
    """Return the name of a device's back end. The first call for a CPU builds its kernels."""
    choice = os.environ.get("RETRO_KERNELS", "").strip().lower() or "auto"
    require(choice in _CHOICES, f"RETRO_KERNELS is {choice!r}; use one of {', '.join(_CHOICES)}")
    is_interpreted = device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if choice == "triton" and (device_type == "cuda" or is_interpreted):
        import_extra("triton", "triton")
        return "unchecked cuda"
    if choice in BACKENDS and BACKENDS[choice].supports_device(device_type):
        return choice
    if device_type == "cuda":
        return "cuda"
    if device_type == "cpu" and library():
        return "cpu"
    return "reference"

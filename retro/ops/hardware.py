"""Choosing a device and a precision, and measuring what the device can do."""

import re
import resource
import time
from functools import cache
from pathlib import Path

import torch

from retro.errors import require
from retro.ops.backends import backend_for

_DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
# For each of Lightning's precisions: the dtype of the weights, and of matmuls.
TRAINING_DTYPES = {
    "64-true": (torch.float64, torch.float64),
    "32-true": (torch.float32, torch.float32),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "16-mixed": (torch.float32, torch.float16),
    "bf16-true": (torch.bfloat16, torch.bfloat16),
    "16-true": (torch.float16, torch.float16),
}
# From NVIDIA's data sheets: dense TFLOP/s in half precision. The first matching pattern wins.
_PEAK_TERAFLOPS = {
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H[18]00 PCIe": 756,
    "H100|H800|H200|GH200": 989,
    "L40S": 362,
    "A100|A800": 312,
    "A10": 125,
    "L4": 121,
}


def best_device() -> torch.device:
    """Return the GPU if there is one, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def best_precision(device: torch.device) -> str:
    """Return the fastest precision on `device`: "bf16", "16" or "32".

    Without bf16 instructions, a GPU is fastest in fp16 and a CPU in fp32.
    """
    if device.type == "cuda":
        if not torch.cuda.is_available():  # when planning for a GPU, assume a recent one
            return "bf16"
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "16"
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "32"


def default_precision(device: torch.device, original_dtype: str | None) -> str:
    """Return the fastest precision on `device` that keeps all the digits of `original_dtype`.

    A model that was not trained in bf16 may suffer from its rounding: Pythia's perplexity can grow
    fivefold.
    """
    if original_dtype == "float32":
        return "32"
    if original_dtype == "float16":
        return "16" if device.type == "cuda" else "32"  # a CPU gains no speed from fp16
    return best_precision(device)


def dtype_for(
    precision: str | int | None, device: torch.device, original_dtype: str | None = None
) -> torch.dtype:
    """Return the dtype that `precision` names, or else that of the default precision."""
    name = str(precision or default_precision(device, original_dtype))
    require(name in _DTYPES, f"`precision` is {name!r}; it must be one of {', '.join(_DTYPES)}")
    return _DTYPES[name]


def precision_name(dtype: torch.dtype) -> str:
    """Return the short name of `dtype`, such as "fp32" or "bf16"."""
    return "bf16" if dtype == torch.bfloat16 else f"fp{8 * dtype.itemsize}"


def listed_peak_flops(device: torch.device) -> float | None:
    """Return a GPU's dense half-precision FLOP/s from its data sheet, or None if it is unknown."""
    if device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(device)
    for pattern, teraflops in _PEAK_TERAFLOPS.items():
        if re.search(rf"\b({pattern})\b", name):
            return 1e12 * teraflops
    return None


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the device's listed peak FLOP/s in `dtype`, or else measure a large matmul."""
    if dtype.itemsize == 2 and (listed := listed_peak_flops(device)):
        return listed
    side = 640 if device.type == "cpu" else 4096
    x = torch.ones(side, side, dtype=dtype, device=device)
    seconds = []
    for _ in range(5):
        synchronize(device)
        start = time.perf_counter()
        backend_for(x).linear(x, x)
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def synchronize(device: torch.device) -> None:
    """Wait until a GPU has done all that is queued for it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_memory(device: torch.device) -> int:
    """Return this process's peak bytes: of allocated tensors on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if peak := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
        return 1024 * int(peak[1])
    # This may be the parent's peak instead, but gVisor offers nothing else.
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

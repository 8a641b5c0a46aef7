"""Choosing the device and the precision that suit the machine, and what that device can do."""

import re
import resource
import time
from functools import cache
from pathlib import Path

import torch

from retro.errors import require
from retro.ops.backends import backend_for

_DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
# From NVIDIA's data sheets: dense TFLOP/s in half precision. The first name that fits counts.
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
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def best_precision(device: torch.device) -> str:
    """bf16 where the hardware multiplies it. A CPU that has to emulate it is faster in fp32."""
    if device.type == "cuda":
        if not torch.cuda.is_available():  # a GPU that is only planned for is a recent one
            return "bf16"
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "16"
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "32"


def default_precision(device: torch.device, original_dtype: str | None) -> str:
    """Return the fastest precision on `device` that keeps all the digits of `original_dtype`.

    A model that never met bf16's rounding may not bear it: Pythia's perplexity can grow fivefold.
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
    require(name in _DTYPES, f"precision is {name!r}; it must be one of {', '.join(_DTYPES)}")
    return _DTYPES[name]


def precision_name(dtype: torch.dtype) -> str:
    """Return the short name of `dtype`, such as "fp32" or "bf16"."""
    return "bf16" if dtype == torch.bfloat16 else f"fp{8 * dtype.itemsize}"


def listed_peak_flops(device: torch.device) -> float | None:
    """Return a GPU's dense peak in half precision, if it is one that we know."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    fitting = (x for pattern, x in _PEAK_TERAFLOPS.items() if re.search(rf"\b({pattern})\b", name))
    return next((1e12 * x for x in fitting), None)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the device's listed peak in `dtype`, or else the speed of its fastest matmul."""
    if dtype.itemsize == 2 and (listed := listed_peak_flops(device)):
        return listed
    side = 640 if device.type == "cpu" else 4096
    x, seconds = torch.ones(side, side, dtype=dtype, device=device), []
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
    """Return the most bytes that this process has had in a GPU's tensors, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # `getrusage` may report the parent's peak instead, but gVisor has nothing else.
    own = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * (int(own[1]) if own else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

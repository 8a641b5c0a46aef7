"""Choosing the device and the precision that suit the machine."""

import torch

from retro.errors import require

_DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def best_precision(device: torch.device) -> str:
    """bf16 where the hardware multiplies it. A CPU that has to emulate it is faster in fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "16"
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "32"


def dtype_for(precision: str | int | None, device: torch.device) -> torch.dtype:
    name = str(precision or best_precision(device))
    require(name in _DTYPES, f"precision is {name!r}; it must be one of {', '.join(_DTYPES)}")
    return _DTYPES[name]

"""RETRO: language models that read passages retrieved from a text database."""

import importlib
from typing import TYPE_CHECKING, Any

from retro.config import RetroConfig
from retro.errors import RetroError, require_supported_system

if TYPE_CHECKING:
    from retro.inference.engine import Engine
    from retro.inference.sampler import SamplingParams
    from retro.model.retro import RetroModel
    from retro.retrieval.database import Database

__all__ = ["Database", "Engine", "RetroConfig", "RetroError", "RetroModel", "SamplingParams"]

# These load on first use, so that the command starts without importing PyTorch.
_HOMES = {
    "Database": "retro.retrieval.database",
    "Engine": "retro.inference.engine",
    "RetroModel": "retro.model.retro",
    "SamplingParams": "retro.inference.sampler",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'retro' has no attribute {name!r}")
    require_supported_system()
    return getattr(importlib.import_module(_HOMES[name]), name)

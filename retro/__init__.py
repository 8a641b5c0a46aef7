"""RETRO: language models that read passages retrieved from a text database."""

import importlib
from typing import TYPE_CHECKING, Any

from retro.config import RetroConfig
from retro.errors import RetroError, require_supported_system
from retro.version import VERSION

if TYPE_CHECKING:
    from retro.api.evaluate import Evaluation, Score, evaluate
    from retro.api.export import Export, export
    from retro.api.plan import Plan, plan
    from retro.api.prepare import prepare
    from retro.api.quickstart import quickstart
    from retro.api.serve import serve
    from retro.api.train import Run, retrofit, train
    from retro.inference.answers import Answer
    from retro.inference.engine import Engine
    from retro.inference.request import Completion
    from retro.inference.sampler import SamplingParams
    from retro.model.retro import RetroModel
    from retro.retrieval.database import Database, ModelInputs
    from retro.retrieval.index.builtin import DenseRetriever, HybridRetriever, LexicalRetriever
    from retro.retrieval.index.retriever import Chunks, Queries, Retriever
    from retro.retrieval.passages.passage import Passage

__version__ = VERSION
__all__ = [
    "Answer",
    "Chunks",
    "Completion",
    "Database",
    "DenseRetriever",
    "Engine",
    "Evaluation",
    "Export",
    "HybridRetriever",
    "LexicalRetriever",
    "ModelInputs",
    "Passage",
    "Plan",
    "Queries",
    "Retriever",
    "RetroConfig",
    "RetroError",
    "RetroModel",
    "Run",
    "SamplingParams",
    "Score",
    "evaluate",
    "export",
    "plan",
    "prepare",
    "quickstart",
    "retrofit",
    "serve",
    "train",
]

# These load on first use, so that the command starts without importing PyTorch.
_MODULES = {
    "retro.api.evaluate": ("Evaluation", "Score", "evaluate"),
    "retro.api.export": ("Export", "export"),
    "retro.api.plan": ("Plan", "plan"),
    "retro.api.prepare": ("prepare",),
    "retro.api.quickstart": ("quickstart",),
    "retro.api.serve": ("serve",),
    "retro.api.train": ("Run", "retrofit", "train"),
    "retro.inference.answers": ("Answer",),
    "retro.inference.engine": ("Engine",),
    "retro.inference.request": ("Completion",),
    "retro.inference.sampler": ("SamplingParams",),
    "retro.model.retro": ("RetroModel",),
    "retro.retrieval.database": ("Database", "ModelInputs"),
    "retro.retrieval.passages.passage": ("Passage",),
    "retro.retrieval.index.builtin": ("DenseRetriever", "HybridRetriever", "LexicalRetriever"),
    "retro.retrieval.index.retriever": ("Chunks", "Queries", "Retriever"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            require_supported_system()
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'retro' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""Frozen, validated settings."""

from retro.config.database import DatabaseConfig
from retro.config.model import IGNORED, LayerSpec, RetroConfig
from retro.config.parallel import ParallelConfig
from retro.config.run import CheckpointConfig, DataConfig, OptimizerConfig, RunConfig

__all__ = [
    "IGNORED",
    "CheckpointConfig",
    "DataConfig",
    "DatabaseConfig",
    "LayerSpec",
    "OptimizerConfig",
    "ParallelConfig",
    "RetroConfig",
    "RunConfig",
]

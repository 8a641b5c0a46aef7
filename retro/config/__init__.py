"""Frozen, validated settings."""

from retro.config.database import DatabaseConfig
from retro.config.layer import LayerSpec
from retro.config.model import IGNORED, RetroConfig
from retro.config.parallel import ParallelConfig
from retro.config.run import RunConfig
from retro.config.training import CheckpointConfig, DataConfig, OptimizerConfig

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

"""Frozen, validated settings."""

from retro.config.database import DatabaseConfig
from retro.config.model import IGNORED, RetroConfig
from retro.config.training import DataConfig, OptimizerConfig, ParallelConfig

__all__ = ["IGNORED", "DataConfig", "DatabaseConfig", "OptimizerConfig", "ParallelConfig", "RetroConfig"]

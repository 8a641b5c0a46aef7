"""Training with Lightning."""

from retro.config import DataConfig, OptimizerConfig
from retro.training.data import RetroDataModule
from retro.training.module import RetroModule
from retro.training.strategy import MegatronStrategy

__all__ = ["DataConfig", "MegatronStrategy", "OptimizerConfig", "RetroDataModule", "RetroModule"]

"""Learned positions."""

import torch.nn.functional as F
from torch import Tensor, nn

from retro.config import RetroConfig
from retro.model.weights import input_weight


class Positions(nn.Module):
    """Adds a vector for each position, if the model has `learned_positions`."""

    def __init__(self, config: RetroConfig) -> None:
        super().__init__()
        count = config.learned_positions
        self.weight = (
            nn.Parameter(input_weight(config, count, config.hidden_size)) if count else None
        )

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """`x` [..., n, hidden] stands at `positions` [n] or [..., n]; by default 0 to n - 1."""
        if self.weight is None:
            return x
        if positions is None:
            return x + self.weight[: x.shape[-2]]
        return x + F.embedding(positions, self.weight)

"""Dropout on attention weights, of which each tensor rank holds different heads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from retro.parallel.groups import Group


class AttentionDropout(nn.Module):
    """Calls an attention function with its `dropout` rate, which is zero outside training."""

    def __init__(self, rate: float, group: Group) -> None:
        super().__init__()
        self.rate, self.group = rate, group

    def forward(self, attend: Callable[..., Tensor], query: Tensor, *others: Any) -> Tensor:
        rate = self.rate if self.training else 0.0
        if not rate or self.group.size == 1:
            return attend(query, *others, dropout=rate)
        # Ranks share one random stream, which must stay in step, so each branches off it here.
        seed = int(torch.randint(2**62, ())) + self.group.rank
        with torch.random.fork_rng(devices=[query.device] if query.is_cuda else []):
            torch.manual_seed(seed)
            return attend(query, *others, dropout=rate)

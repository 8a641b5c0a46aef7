"""Dropout on attention weights, of which each tensor rank holds different heads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from retro.ops.attention import AttentionParams
from retro.parallel.groups import Group


class AttentionDropout(nn.Module):
    """Calls an attention function with a layer's `params`, whose dropout is only for training."""

    def __init__(self, params: AttentionParams, group: Group) -> None:
        super().__init__()
        self.params, self.group = params, group
        self.evaluation_params = params._replace(dropout=0.0)

    def forward(self, attend: Callable[..., Tensor], query: Tensor, *others: Any) -> Tensor:
        params = self.params if self.training else self.evaluation_params
        if not params.dropout or self.group.size == 1:
            return attend(query, *others, params)
        # Ranks share one random stream, which must stay in step, so each branches off it here.
        seed = int(torch.randint(2**62, ())) + self.group.rank
        with torch.random.fork_rng(devices=[query.device] if query.is_cuda else []):
            torch.manual_seed(seed)
            return attend(query, *others, params)

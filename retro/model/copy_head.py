"""The copy head, which moves probability onto tokens that stand in the neighbours."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retro.attention.context import Neighbors
from retro.config import RetroConfig
from retro.model.weights import rank_table
from retro.ops.chunks import MAX_MATCH
from retro.ops.deferred import zeros

_STARTING_BIAS = (-7.0, -4.0, -2.5, -1.5, -1.0, -0.5, 0.0, 0.0, 1.0)  # by match length


class Candidates(NamedTuple):
    """The neighbour tokens that each position could copy. All are [b, n, k]."""

    tokens: Tensor
    match: Tensor  # their match lengths
    allowed: Tensor  # false at padding, and where a position reads nothing
    ranks: Tensor  # the neighbour that each is in, 0 for the nearest

    @classmethod
    def of(cls, neighbors: Neighbors) -> "Candidates":
        """Give each position the neighbour tokens of its window."""
        assert neighbors.match is not None, "match lengths are computed for a copy head"
        windows = (
            neighbors.tokens[:, None].expand_as(neighbors.match),
            neighbors.match,
            neighbors.reads[:, :, None] & neighbors.is_token[:, None, :],
        )
        tokens, match, allowed = map(neighbors.layout.from_windows, windows)
        return cls(tokens, match, allowed, neighbors.ranks.expand_as(tokens))


class CopyHead(nn.Module):
    """Scores for copies of neighbour tokens, which a `Mixture` adds to the model's own p.

    Candidate j gets the mass exp(w . h + b + t log p(j)), whose w, b and t go by match length.
    With `neighbor_ranks`, the exponent also has u . h, where its neighbour's place in the search
    results chooses u.
    """

    sees_all_positions = True  # even under sequence parallelism

    def __init__(self, config: RetroConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(zeros(MAX_MATCH + 1, config.hidden_size))
        self.bias = nn.Parameter(torch.tensor(_STARTING_BIAS))
        self.trust = nn.Parameter(torch.full((MAX_MATCH + 1,), 0.3))
        self.rank_weight = rank_table(config, config.hidden_size)
        self.readout_scale = config.readout_scale

    def forward(self, hidden: Tensor, log_p: Tensor, candidates: Candidates) -> Tensor:
        """Return the log masses [..., k], from `hidden` [..., hidden] and the tokens' `log_p`."""
        base = torch.add(self.bias, F.linear(hidden, self.weight).float(), alpha=self.readout_scale)
        match = candidates.match.long()
        trust = self.trust.float().expand_as(base).gather(-1, match)
        scores = torch.addcmul(base.gather(-1, match), trust, log_p)
        if self.rank_weight is not None:
            ranks = candidates.ranks.clamp(max=len(self.rank_weight) - 1)
            by_rank = F.linear(hidden, self.rank_weight).float().gather(-1, ranks)
            scores = torch.add(scores, by_rank, alpha=self.readout_scale)
        return scores.where(candidates.allowed, -torch.inf)

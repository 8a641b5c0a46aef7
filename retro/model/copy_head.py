"""The copy head, which moves probability onto tokens that stand in the neighbours."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retro.attention.context import Neighbors
from retro.config import RetroConfig
from retro.model.weights import rank_table
from retro.ops.chunks import MAX_MATCH

_STARTING_BIAS = (-7.0, -4.0, -2.5, -1.5, -1.0, -0.5, 0.0, 0.0, 1.0)
_MAX_SCORE = 60.0  # keeps sums of exponentials finite in fp32


class Candidates(NamedTuple):
    """The neighbour tokens that each position could copy. All are [b, n, k]."""

    tokens: Tensor
    match: Tensor
    allowed: Tensor
    ranks: Tensor  # of their neighbours, 0 for the nearest

    @classmethod
    def of(cls, neighbors: Neighbors) -> "Candidates":
        assert neighbors.match is not None, "match lengths are computed for a copy head"
        windows = (
            neighbors.tokens[:, None].expand_as(neighbors.match),
            neighbors.match,
            neighbors.reads[:, :, None] & neighbors.real[:, None, :],
        )
        tokens, match, allowed = map(neighbors.from_windows, windows)
        return cls(tokens, match, allowed, neighbors.ranks.expand_as(tokens))


class CopyHead(nn.Module):
    """Gives candidate j the mass exp(w[l] . h + b[l] + t[l] log p(j)), where l is its match length.

    A token's new probability is p plus the mass of its occurrences, over 1 plus all the mass.
    With `neighbor_ranks`, the exponent also has u[r] . h, where r is the rank of j's neighbour.
    """

    sees_all_positions = True  # even under sequence parallelism

    def __init__(self, config: RetroConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(MAX_MATCH + 1, config.hidden_size))
        self.bias = nn.Parameter(torch.tensor(_STARTING_BIAS))
        self.trust = nn.Parameter(torch.full((MAX_MATCH + 1,), 0.3))
        self.rank_weight = rank_table(config, config.hidden_size)

    def forward(self, hidden: Tensor, log_p: Tensor, candidates: Candidates) -> Tensor:
        """The masses [b, n, k], from `hidden` [b, n, hidden] and the candidates' `log_p`."""
        base = F.linear(hidden, self.weight).float() + self.bias
        trust = self.trust.float().expand_as(base).gather(-1, candidates.match)
        scores = torch.addcmul(base.gather(-1, candidates.match), trust, log_p)
        if self.rank_weight is not None:
            ranks = candidates.ranks.clamp(max=len(self.rank_weight) - 1)
            scores = scores + F.linear(hidden, self.rank_weight).float().gather(-1, ranks)
        return scores.clamp(max=_MAX_SCORE).exp() * candidates.allowed

    def logits(self, hidden: Tensor, logits: Tensor, candidates: Candidates) -> Tensor:
        """Raise the candidates' `logits` [b, n, vocabulary], and leave the others as they are."""
        wide = logits.float()
        log_total = wide.logsumexp(-1, keepdim=True)
        mass = self(hidden, wide.gather(-1, candidates.tokens) - log_total, candidates)
        mass_by_token = torch.zeros_like(wide).scatter_add(-1, candidates.tokens, mass)
        return _add_mass(wide, mass_by_token, log_total).to(logits.dtype)

    def log_likelihood(
        self, hidden: Tensor, log_p: Tensor, targets: Tensor, candidates: Candidates
    ) -> Tensor:
        """Of `targets` [b, n], from `log_p` [b, n, 1 + k]: theirs, then the candidates'."""
        target_log_p, candidate_log_p = log_p.split([1, log_p.shape[-1] - 1], dim=-1)
        mass = self(hidden, candidate_log_p, candidates)
        target_mass = (mass * (candidates.tokens == targets[..., None])).sum(-1)
        return _add_mass(target_log_p.squeeze(-1), target_mass) - mass.sum(-1).log1p()


def _add_mass(log_p: Tensor, mass: Tensor, log_scale: Tensor | float = 0.0) -> Tensor:
    """log(p + scale * mass), which is exactly `log_p` where there is no mass."""
    log_mass = mass.clamp(min=torch.finfo(mass.dtype).tiny).log() + log_scale
    return torch.where(mass > 0, torch.logaddexp(log_p, log_mass), log_p)

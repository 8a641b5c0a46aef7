"""The copy head, which moves probability onto tokens that stand in the neighbours."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retro.attention.context import Neighbors
from retro.config import RetroConfig
from retro.model.weights import rank_table
from retro.ops.backends import backend_for
from retro.ops.chunks import MAX_MATCH
from retro.ops.tensors import sum_duplicates

_STARTING_BIAS = (-7.0, -4.0, -2.5, -1.5, -1.0, -0.5, 0.0, 0.0, 1.0)  # by match length
_MAX_SCORE = 60.0  # keeps sums of exponentials finite in fp32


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
    """A mixture of the model's own prediction p with copies of neighbour tokens.

    Candidate j gets the mass exp(w . h + b + t log p(j)), whose w, b and t go by match length.
    With `neighbor_ranks`, the exponent also has u . h, where its neighbour's place in the search
    results chooses u. A token's new probability is p plus the mass of its occurrences, over 1 plus
    all the mass.
    """

    sees_all_positions = True  # even under sequence parallelism

    def __init__(self, config: RetroConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(MAX_MATCH + 1, config.hidden_size))
        self.bias = nn.Parameter(torch.tensor(_STARTING_BIAS))
        self.trust = nn.Parameter(torch.full((MAX_MATCH + 1,), 0.3))
        self.rank_weight = rank_table(config, config.hidden_size)

    def forward(self, hidden: Tensor, log_p: Tensor, candidates: Candidates) -> Tensor:
        """Return the masses [..., k], from `hidden` [..., hidden] and the candidates' `log_p`."""
        base = F.linear(hidden, self.weight).float() + self.bias
        match = candidates.match.long()
        trust = self.trust.float().expand_as(base).gather(-1, match)
        scores = torch.addcmul(base.gather(-1, match), trust, log_p)
        if self.rank_weight is not None:
            ranks = candidates.ranks.clamp(max=len(self.rank_weight) - 1)
            scores = scores + F.linear(hidden, self.rank_weight).float().gather(-1, ranks)
        return scores.clamp(max=_MAX_SCORE).exp() * candidates.allowed

    def shares(self, hidden: Tensor, log_p: Tensor, candidates: Candidates) -> Tensor:
        """Return each candidate's share [..., k] of the probability. The logits keep the rest."""
        mass = self(hidden, log_p, candidates)
        return mass / (1 + mass.sum(-1, keepdim=True))

    def logits(self, hidden: Tensor, logits: Tensor, candidates: Candidates) -> Tensor:
        """Raise the candidates' `logits` [b, n, vocabulary], and leave the others as they are.

        They are changed in place, unless the backward pass needs them.
        """
        tokens = candidates.tokens
        selected = backend_for(logits).select_logits(logits.flatten(0, 1), tokens.flatten(0, 1))
        candidate_logits, lse = (x.unflatten(0, logits.shape[:2]) for x in selected)
        mass = self(hidden, candidate_logits - lse, candidates)
        raised = _add_mass(candidate_logits, sum_duplicates(tokens, mass), lse)
        if not raised.requires_grad:
            return logits.scatter_(-1, tokens, raised.to(logits.dtype))
        # Each occurrence of a token writes the same value, and would be given its whole gradient.
        occurrences = sum_duplicates(tokens, torch.ones_like(raised))
        raised = raised.detach() + (raised - raised.detach()) / occurrences
        return logits.scatter(-1, tokens, raised.to(logits.dtype))

    def log_likelihood(
        self, hidden: Tensor, log_p: Tensor, targets: Tensor, candidates: Candidates
    ) -> Tensor:
        """Return the new log-probabilities of `targets` [n].

        `log_p` [n, 1 + k] holds the model's own: the target's, and then the candidates'.
        """
        target_log_p, candidate_log_p = log_p.split([1, log_p.shape[-1] - 1], dim=-1)
        mass = self(hidden, candidate_log_p, candidates)
        target_mass = (mass * (candidates.tokens == targets[..., None])).sum(-1)
        return _add_mass(target_log_p.squeeze(-1), target_mass) - mass.sum(-1).log1p()


def _add_mass(log_p: Tensor, mass: Tensor, log_scale: Tensor | float = 0.0) -> Tensor:
    """Return log(p + scale * mass), which is exactly `log_p` where there is no mass."""
    log_mass = mass.clamp(min=torch.finfo(mass.dtype).tiny).log() + log_scale
    return torch.where(mass > 0, torch.logaddexp(log_p, log_mass), log_p)

"""Mixing the tokens that the copy head and the suffix head propose into the model's prediction."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from retro.model.suffix_head import SuffixHead
from retro.ops.backends import backend_for
from retro.ops.tensors import sum_duplicates

_MAX_LOG_MASS = 60.0  # keeps sums of masses finite in fp32
# Adam ignores a gradient's scale. At its full size, the heads' would decide how all are clipped.
HEADS_GRADIENT_SCALE = 1 / 16


@dataclass(frozen=True)
class Mixture:
    """Heads, each with the tokens that it proposes at each position.

    A head gives each of its proposals a mass. A token's new probability is the model's own plus
    the mass of its proposals, over 1 plus all the mass.
    """

    heads: list[nn.Module]
    proposals: list[Any]  # for each head, a named tuple of tensors [..., k] that has `tokens`

    @property
    def tensors(self) -> list[Tensor]:
        """All that the proposals consist of."""
        return [x for proposals in self.proposals for x in proposals]

    def with_tensors(self, tensors: Iterable[Tensor]) -> Self:
        """Return the mixture of other positions, given their rows of each of `tensors`."""
        rest = iter(tensors)
        return type(self)(self.heads, [x._make(next(rest) for _ in x) for x in self.proposals])

    def at(self, rows: Tensor, columns: Tensor) -> Self:
        """Return the mixture of the positions at `rows` and `columns` [t], as one row [1, t]."""
        return self.with_tensors(x[rows, columns][None] for x in self.tensors)

    @property
    def tokens(self) -> Tensor:
        """The proposed tokens [..., k] of all heads."""
        return torch.cat([x.tokens.long() for x in self.proposals], dim=-1)

    def masses(self, hidden: Tensor, log_p: Tensor) -> Tensor:
        """Return the masses [..., k], from `hidden` [..., hidden] and the `log_p` of `tokens`."""
        each = log_p.split([x.tokens.shape[-1] for x in self.proposals], dim=-1)
        parts = zip(self.heads, each, self.proposals, strict=True)
        log_masses = torch.cat([head(hidden, own, x) for head, own, x in parts], dim=-1)
        return log_masses.clamp(max=_MAX_LOG_MASS).exp()

    def shares(self, hidden: Tensor, log_p: Tensor) -> Tensor:
        """Return each proposal's share [..., k] of the probability. The logits keep the rest."""
        mass = self.masses(hidden, log_p)
        return mass / (1 + mass.sum(-1, keepdim=True))

    def logits(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """Raise the proposed tokens' `logits` [b, n, vocabulary], and leave the others as they are.

        They are changed in place, unless the backward pass needs them.
        """
        tokens = self.tokens
        selected = backend_for(logits).select_logits(logits.flatten(0, 1), tokens.flatten(0, 1))
        proposed_logits, lse = (x.unflatten(0, logits.shape[:2]) for x in selected)
        mass = self.masses(hidden, proposed_logits - lse)
        raised = _add_mass(proposed_logits, sum_duplicates(tokens, mass), lse)
        if not raised.requires_grad:
            return logits.scatter_(-1, tokens, raised.to(logits.dtype))
        # Each occurrence of a token writes the same value, and would be given its whole gradient.
        occurrences = sum_duplicates(tokens, torch.ones_like(raised))
        raised = raised.detach() + (raised - raised.detach()) / occurrences
        return logits.scatter(-1, tokens, raised.to(logits.dtype))

    def log_likelihood(self, hidden: Tensor, log_p: Tensor, targets: Tensor) -> Tensor:
        """Return the new log-probabilities of `targets` [n].

        `log_p` [n, 1 + k] holds the model's own: the target's, and then those of `tokens`.

        While a suffix head learns apart, the gradient is not that of the result. The heads learn to
        improve the model's own prediction, and that learns as if there were none. Otherwise it
        would leave unlearned all that the heads can predict, and they would end up worse together.
        """
        if not any(isinstance(x, SuffixHead) and x.training and x.learns_apart for x in self.heads):
            return self._log_likelihood(hidden, log_p, targets)
        mixed = self._log_likelihood(hidden.detach(), log_p.detach(), targets)
        objective = log_p[:, 0] + HEADS_GRADIENT_SCALE * mixed
        return mixed.detach() + (objective - objective.detach())

    def _log_likelihood(self, hidden: Tensor, log_p: Tensor, targets: Tensor) -> Tensor:
        target_log_p, proposed_log_p = log_p.split([1, log_p.shape[-1] - 1], dim=-1)
        mass = self.masses(hidden, proposed_log_p)
        target_mass = (mass * (self.tokens == targets[..., None])).sum(-1)
        return _add_mass(target_log_p.squeeze(-1), target_mass) - mass.sum(-1).log1p()


def _add_mass(log_p: Tensor, mass: Tensor, log_scale: Tensor | float = 0.0) -> Tensor:
    """Return log(p + scale * mass), which is exactly `log_p` where there is no mass."""
    log_mass = mass.clamp(min=torch.finfo(mass.dtype).tiny).log() + log_scale
    return torch.where(mass > 0, torch.logaddexp(log_p, log_mass), log_p)

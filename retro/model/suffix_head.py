"""The suffix head, which moves probability onto what followed the text's last tokens elsewhere."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retro.config import RetroConfig
from retro.ops.deferred import deferred, drawn, zeros
from retro.ops.tensors import wide_dtype

GATE_WIDTH = 32
_GAIN = 4  # so that the gate is learned in tens of steps, at the rate that suits the matrices
_LOWEST_LOG_P = -20.0
# The score before any training: a weight for each of the `_features`, and a constant.
# They are rounded from a fit for SmolLM2-135M, on training text of Linux's documentation.
# The two weights for shared pairs are guesses.
_STARTING_WEIGHTS = (1.0, 2.2, 1.1, 0.2, -0.9, -0.5, 0.8, 0.2, 0.6, -0.3, -0.3)
_STARTING_BIAS = -4.4


class Continuations(NamedTuple):
    """The different tokens that followed a position's suffixes in the database. All are [..., k].

    They are the last dimension of `suffix_matches`. Only the longest occurrences are counted.
    """

    tokens: Tensor
    lengths: Tensor  # of the longest suffix that the token followed, or 0 for no token
    counts: Tensor  # how often it followed that suffix
    total_counts: Tensor  # how often it followed a suffix of any length
    suffix_counts: Tensor  # how often that suffix stands, whatever followed
    longer_counts: Tensor  # how often the suffix that is one token longer stands
    shared_pairs: Tensor  # the most bigrams that the text shares with what precedes any such match


class SuffixHead(nn.Module):
    """A gate that scores each continuation, for a `Mixture`.

    It has one hidden layer, and sees the position's state, the match's length and counts, and the
    probability that the model itself gives to the token.
    """

    sees_all_positions = True  # even under sequence parallelism

    def __init__(self, config: RetroConfig) -> None:
        super().__init__()
        self.learns_apart = not config.joint_gradient  # as `Mixture.log_likelihood` explains
        base_width = config.mup_base_width or config.hidden_size
        self.state_scale = _GAIN * base_width**-0.5 * config.readout_scale
        features = len(_STARTING_WEIGHTS)
        self.state_weight = nn.Parameter(zeros(GATE_WIDTH, config.hidden_size))
        normal = drawn(GATE_WIDTH, features, Tensor.normal_)
        self.feature_weight = nn.Parameter(deferred(lambda x: x / (3 * _GAIN), normal))
        self.hidden_bias = nn.Parameter(torch.zeros(GATE_WIDTH))
        self.output = nn.Parameter(torch.zeros(GATE_WIDTH))
        self.direct = nn.Parameter(torch.tensor(_STARTING_WEIGHTS) / _GAIN)
        self.bias = nn.Parameter(torch.tensor([_STARTING_BIAS / _GAIN]))

    def forward(self, hidden: Tensor, log_p: Tensor, found: Continuations) -> Tensor:
        """Return the log masses [..., k], from `hidden` [..., hidden] and the tokens' `log_p`."""
        wide, size = wide_dtype(hidden), hidden.shape[-1]
        # A pretrained model's states may have any scale.
        state = F.linear(F.rms_norm(hidden, [size], None, 1e-6), self.state_weight).to(wide)
        state = torch.add(self.hidden_bias.to(wide), state, alpha=self.state_scale)
        features = _features(log_p, found)
        inner = F.linear(features, self.feature_weight.to(wide)) + state[..., None, :]
        scores = _GAIN * (inner.relu() @ self.output.to(wide)) + (features * self.direct).sum(-1)
        return (_GAIN * (scores + self.bias)).where(found.lengths > 0, -torch.inf)


def _features(log_p: Tensor, found: Continuations) -> Tensor:
    """Return what the gate knows of each continuation, as [..., k, features] around zero."""
    of_position = (
        found.lengths[..., :1],
        found.total_counts.sum(-1, keepdim=True, dtype=found.lengths.dtype),
        (found.lengths > 0).sum(-1, keepdim=True, dtype=found.lengths.dtype),
        found.shared_pairs.amax(-1, keepdim=True),
    )
    counts = torch.stack(torch.broadcast_tensors(*found[1:], *of_position), -1)
    own = log_p.clamp(min=_LOWEST_LOG_P)[..., None] / 4 + 1.5
    return torch.cat([own, counts.to(log_p.dtype).log1p() - 1.5], -1)

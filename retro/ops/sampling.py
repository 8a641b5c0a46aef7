"""Drawing tokens from logits, with noise that comes from a counter.

Every token runs a race: its time is an exponential variable over its probability, and the fastest
wins. That is the Gumbel-max trick. As each token has noise of its own, rounding that differs
between batches changes a draw only in a near tie. Inverting a cumulative sum is far more sensitive.

The noise is a hash of the row's key and the token's id. The kernels compute the same hash.
"""

import torch
from torch import Tensor

NOT_FINITE = -1  # drawn from logits that have overflowed
_LOW_BITS = 2**32 - 1


def race_times(keys: Tensor, vocab_size: int) -> Tensor:
    """Return exponential variables [n, vocabulary] in fp32, for the int64 `keys` [n]."""
    ids = torch.arange(vocab_size, device=keys.device)
    low, high = keys[:, None] & _LOW_BITS, keys[:, None] >> 32 & _LOW_BITS
    uniform = (_mix(_mix(ids ^ low) ^ high).float() + 0.5) * 2**-32
    return -(-uniform.clamp(max=1 - 2**-24)).log1p()


def _mix(x: Tensor) -> Tensor:
    """Scramble 32 bits, with the constants of Chris Wellons's lowbias32."""
    x = (x ^ x >> 16) * 0x7FEB352D & _LOW_BITS
    x = (x ^ x >> 15) * 0x846CA68B & _LOW_BITS
    return x ^ x >> 16


def sampling_weights(logits: Tensor, options: Tensor) -> Tensor:
    """Return weights [n, v] in proportion to the probabilities with which tokens are drawn.

    `options` [n, 3] holds each row's temperature, top_k and top_p. Tokens that tie stay together.
    """
    temperature, top_k, top_p = options[..., None].unbind(1)
    ordered, order = logits.sort(descending=True)
    weights = ((ordered - ordered[:, :1]) / temperature).exp()
    num_above = torch.searchsorted(-ordered, -ordered)
    weights = weights.where((top_k == 0) | (num_above < top_k), 0)
    mass = weights.double().cumsum(-1)
    mass_above = (mass - weights).gather(-1, num_above)
    is_kept = (top_p == 1) | (num_above == 0) | (mass_above < top_p * mass[:, -1:])
    return torch.empty_like(weights).scatter_(-1, order, weights * is_kept)

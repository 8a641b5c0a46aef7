"""Plain, slow forms of the operations, written to be checked by eye."""

import torch
from torch import Tensor

from retro.ops.rotary import rotary_angles


def attention(
    query: Tensor, key: Tensor, value: Tensor, forbidden: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`query` [b, q, heads, size] over `key` and `value` [b, k, kv heads, size].

    `forbidden` is [b, q, k] and `bias` [b, heads, q, k]. A query with no allowed key gets zeros.
    """
    repeats = query.shape[2] // key.shape[2]
    key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
    scores = torch.einsum("bqhe,bkhe->bhqk", query, key) / query.shape[-1] ** 0.5
    if bias is not None:
        scores = scores + bias
    scores = scores.masked_fill(forbidden[:, None], torch.finfo(scores.dtype).min)
    weights = scores.softmax(-1).masked_fill(forbidden[:, None], 0)
    return torch.einsum("bhqk,bkhe->bqhe", weights, value)


def rotate(x: Tensor, positions: Tensor, width: int, base: float) -> Tensor:
    """Turn the first `width` channels of `x` [b, n, heads, size] to `positions` [n]."""
    angles = rotary_angles(positions, width, base)[:, None, :]
    first, second, rest = x[..., : width // 2], x[..., width // 2 : width], x[..., width:]
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)

"""Slow, obviously correct forms of the operations, against which back ends are checked."""

import torch
import torch.nn.functional as F
from torch import Tensor

from retro.ops.masks import PADDING
from retro.ops.rotary import rotary_angles


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    attn_bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Attend from `query` [b, q, heads, size] to `key` and `value` [b, k, kv heads, size].

    `mask` is [b, q, k] and `attn_bias` [b, heads, q, k]. A query that sees no key gets zeros.
    """
    repeats = query.shape[2] // key.shape[2]
    key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
    scores = torch.einsum("bqhe,bkhe->bhqk", query, key) * (scale or query.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if attn_bias is not None:
        scores = scores + attn_bias
    scores = scores.where(mask[:, None], torch.finfo(scores.dtype).min)
    weights = scores.softmax(-1).where(mask[:, None], 0)
    return torch.einsum("bhqk,bkhe->bqhe", weights, value)


def match_attention(by_length: Tensor, by_neighbor: Tensor, match: Tensor, value: Tensor) -> Tensor:
    """Compute `Backend.match_attention` from its definition."""
    length_flags = F.one_hot(match.long(), by_length.shape[-1] + 1)[..., 1:].to(by_length.dtype)
    by_key = by_neighbor.repeat_interleave(match.shape[2] // by_neighbor.shape[1], 1)
    scores = torch.einsum("wskl,wshl->wskh", length_flags, by_length) + by_key[:, None]
    powers = scores.exp() * (match > 0)[..., None]
    weights = powers / (1 + powers.sum(2, keepdim=True))
    value = value.repeat_interleave(by_length.shape[2] // value.shape[2], 2)
    return torch.einsum("wskh,wkhe->wshe", weights, value)


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    block_tables: Tensor,
    documents: Tensor,
    rows: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Compute `Kernels.paged_attention`, a token at a time."""
    results = []
    for token_query, row, position in zip(query, rows, positions.tolist(), strict=True):
        blocks = block_tables[row, : position // keys.shape[1] + 1]
        key, value = (x[blocks].flatten(0, 1)[None, : position + 1] for x in (keys, values))
        ids = documents[row, : position + 1]
        mask = (ids == ids[-1]) & (ids != PADDING)
        if window is not None:
            mask[mask.nonzero()[:-window]] = False
        inputs = token_query[None, None], key, value, mask[None, None]
        results.append(attention(*inputs, scale=scale, softcap=softcap)[0])
    return torch.cat(results)


def rotate(x: Tensor, positions: Tensor, width: int, base: float) -> Tensor:
    """Turn the first `width` channels of `x` [b, n, heads, size] to `positions` [n]."""
    angles = rotary_angles(positions, width, base)[:, None, :]
    first, second, rest = x[..., : width // 2], x[..., width // 2 : width], x[..., width:]
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)

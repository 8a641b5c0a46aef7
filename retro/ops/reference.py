"""Plain, slow forms of the operations, written to be checked by eye."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from retro.ops.masks import PADDING
from retro.ops.rotary import rotary_angles

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
}


def activate(kind: str, x: Tensor, up: Tensor | None = None) -> Tensor:
    return ACTIVATIONS[kind](x) if up is None else ACTIVATIONS[kind](x) * up


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, centred: bool, epsilon: float) -> Tensor:
    if centred:
        return F.layer_norm(x, weight.shape, weight, bias, epsilon)
    return F.rms_norm(x, list(weight.shape), weight, epsilon)


def softmax(
    scores: Tensor, scale: float = 1.0, forbidden: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Over the keys of `scores` [..., q, k]. A row that sees no key has zeros."""
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32)) * scale
    if forbidden is not None:
        wide = wide.masked_fill(forbidden.bool(), -torch.inf)
    if causal:
        queries, keys = scores.shape[-2:]
        later = scores.new_ones(queries, keys, dtype=torch.bool).triu(1 + keys - queries)
        wide = wide.masked_fill(later, -torch.inf)
    is_empty = (wide == -torch.inf).all(-1, keepdim=True)
    return (wide.masked_fill(is_empty, 0).softmax(-1) * ~is_empty).to(scores.dtype)


def chosen_and_total(
    hidden: Tensor, table: Tensor, bias: Tensor | None, ids: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits of `ids` [..., k], with 0 outside the table, and the log-sum-exp [..., 1]."""
    logits, inside = F.linear(hidden, table, bias), (ids >= 0) & (ids < len(table))
    return logits.gather(-1, ids * inside) * inside, logits.logsumexp(-1, keepdim=True)


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    block_tables: Tensor,
    documents: Tensor,
    rows: Tensor,
    positions: Tensor,
) -> Tensor:
    """As `Kernels.paged_attention`, a token at a time."""
    results = []
    for own, row, position in zip(query, rows, positions.tolist(), strict=True):
        blocks = block_tables[row, : position // keys.shape[1] + 1]
        key, value = (x[blocks].flatten(0, 1)[None, : position + 1] for x in (keys, values))
        ids = documents[row, : position + 1]
        forbidden = (ids != ids[-1]) | (ids == PADDING)
        results.append(attention(own[None, None], key, value, forbidden[None, None])[0])
    return torch.cat(results)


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

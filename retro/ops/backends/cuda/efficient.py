"""PyTorch's memory-efficient attention, for blocks of ring attention.

It serves the blocks that flash attention cannot: those in fp32, those with an `attn_bias`, and all
of them on cards older than Ampere.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from retro.ops.attention import AttentionParams, BlockMask
from retro.ops.backends.base import heads_first, repeat_kv, sum_kv_grads
from retro.ops.backends.fused import mark_empty_rows


def supports(query: Tensor, params: AttentionParams) -> bool:
    """Return whether the kernel takes this head size and these options."""
    return query.shape[-1] % 8 == 0 and not (params.dropout or params.softcap)


def block_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, params: AttentionParams
) -> tuple[Tensor, Tensor]:
    """Compute `Backend.block_attention`."""
    query, key, value = heads_first(query, key, value)
    key, value = repeat_kv(query, key, value)
    bias = mask.bias(query.dtype)
    attended, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        query, key, value, _aligned(bias, query), True, 0.0, mask.is_causal, scale=params.scale
    )
    return mark_empty_rows(attended, lse[..., : query.shape[2]], bias, mask)


def block_attention_backward(
    grad: Tensor, saved: list[Tensor], mask: BlockMask, params: AttentionParams
) -> list[Tensor]:
    """Compute `Backend.block_attention_backward`."""
    grad, query, key, value, attended, lse = heads_first(grad, *saved)
    # The kernel expects the log-sum-exp to be padded to a multiple of 32 queries.
    lse = F.pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf).contiguous()
    bias = _aligned(mask.bias(query.dtype), query)
    no_seed = torch.zeros((), dtype=torch.long, device="cpu")
    query_grad, *grads, _ = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
        *(grad, query, *repeat_kv(query, key, value), bias, attended, lse),
        *(no_seed, no_seed, 0.0, [True, True, True, False], mask.is_causal),
        scale=params.scale,
    )
    return [x.transpose(1, 2) for x in (query_grad, *sum_kv_grads(key, *grads))]


def _aligned(bias: Tensor | None, query: Tensor) -> Tensor | None:
    """Expand `bias` to [b, heads, q, k], with its rows a multiple of 16 apart."""
    if bias is None:
        return None
    length = bias.shape[-1]
    return F.pad(bias, (0, -length % 16)).contiguous()[..., :length].expand(*query.shape[:3], -1)

"""PyTorch's flash attention, with each document as a segment of `cu_seqlens`.

The two aten operators are called directly. `varlen_attn` wraps the same ones, but takes grouped
heads only from PyTorch 2.13. It also has no backward pass for ring attention, whose log-sum-exp
spans several blocks.
"""

from typing import Any

import torch
from torch import Tensor

from retro.ops.attention import (
    AttentionMetadata,
    AttentionParams,
    BlockMask,
    empty_attention,
    empty_gradients,
)
from retro.ops.masks import PADDING
from retro.ops.paged import Packing, PagedMetadata, read_cache

DTYPES = (torch.bfloat16, torch.float16)


def supports_heads(dtype: torch.dtype, size: int) -> bool:
    """Return whether flash attention takes heads of this dtype and size."""
    return dtype in DTYPES and size % 8 == 0 and size <= 256


def supports(query: Tensor, params: AttentionParams) -> bool:
    """Return whether flash attention takes this query and these options."""
    return supports_heads(query.dtype, query.shape[-1]) and not (params.dropout or params.softcap)


@torch.library.custom_op("retro::flash_attention", mutates_args=())
def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: list[Tensor],
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    """Compute `Backend.causal_attention`, and its log-sum-exp [b, n, heads].

    This is an operator, so that a compiled graph does not depend on the number of segments.
    """
    batch = AttentionMetadata(*metadata)
    packed = [batch.pack(x) for x in (query, key, value)]
    results = _forward(packed, [_segments_of(batch)] * 2, True, AttentionParams(scale, window))
    attended, lse = (batch.unpack(x).contiguous() for x in results)
    # The kernel has let padding attend to the document before it. With an infinite log-sum-exp,
    # its weights are zero in the backward pass.
    is_padding = (batch.documents == PADDING)[..., None]
    return attended.masked_fill_(is_padding[..., None], 0), lse.masked_fill_(is_padding, torch.inf)


@torch.library.custom_op("retro::flash_attention_backward", mutates_args=())
def _causal_attention_backward(
    grad: Tensor, saved: list[Tensor], metadata: list[Tensor], scale: float, window: int | None
) -> list[Tensor]:
    batch = AttentionMetadata(*metadata)
    packed = [batch.pack(x) for x in (grad, *saved)]
    grads = _backward(packed, [_segments_of(batch)] * 2, True, AttentionParams(scale, window))
    return [batch.unpack(x).contiguous() for x in grads]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, metadata, *ctx.options = inputs
    ctx.save_for_backward(query, key, value, *output, *metadata)


def _autograd_backward(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Any, ...]:
    tensors = list(ctx.saved_tensors)
    saved, metadata = tensors[:5], tensors[5:]
    grads = _causal_attention_backward(grad, saved, metadata, *ctx.options)
    return *grads, [None] * len(metadata), None, None


causal_attention.register_fake(empty_attention)
causal_attention.register_autograd(_autograd_backward, setup_context=_setup_context)
_causal_attention_backward.register_fake(empty_gradients)


def _segments_of(batch: AttentionMetadata) -> Packing:
    """Return the batch's segments, without the empty ones that would each launch thread blocks."""
    lengths = batch.segment_lengths()
    return Packing(None, batch.cu_seqlens[: len(lengths) + 1], int(lengths.max()))


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, metadata: PagedMetadata, params: AttentionParams
) -> Tensor:
    """Compute `Backend.paged_attention`, on a copy of the keys and values that the queries see."""
    if metadata.packings is None:
        return torch.zeros_like(query)
    queries, seen = packings = metadata.packings
    assert seen.indexes is not None
    packed = [_pack(query[None], queries), *(read_cache(x, seen.indexes) for x in (keys, values))]
    # Under the causal mask, the kernel takes a segment's queries for the last of its keys.
    attended, _ = _forward(packed, packings, True, params)
    return _unpack(attended, queries, query[None])[0]


def block_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, params: AttentionParams
) -> tuple[Tensor, Tensor]:
    """Compute `Backend.block_attention`, for a `mask` without an `attn_bias`."""
    queries, keys = packings = _packings(query, key, mask)
    packed = [_pack(query, queries), _pack(key, keys), _pack(value, keys)]
    attended, lse = _forward(packed, packings, mask.is_causal, params)
    return _unpack(attended, queries, query), _unpack(lse, queries, query, -torch.inf)


def block_attention_backward(
    grad: Tensor, saved: list[Tensor], mask: BlockMask, params: AttentionParams
) -> list[Tensor]:
    """Compute `Backend.block_attention_backward`, for a `mask` without an `attn_bias`."""
    query, key = saved[:2]
    queries, keys = packings = _packings(query, key, mask)
    sides = queries, queries, keys, keys, queries, queries
    packed = [_pack(x, side) for x, side in zip((grad, *saved), sides, strict=True)]
    query_grad, *grads = _backward(packed, packings, mask.is_causal, params)
    return [_unpack(query_grad, queries, query), *(_unpack(x, keys, key) for x in grads)]


def _packings(query: Tensor, key: Tensor, mask: BlockMask) -> list[Packing]:
    """Return the segments of the queries and of the keys. Without documents, each row is one."""
    if mask.documents is not None:
        return mask.documents.packings
    rows = torch.arange(len(query) + 1, dtype=torch.int32, device=query.device)
    return [Packing(None, rows * x.shape[1], x.shape[1]) for x in (query, key)]


def _pack(x: Tensor, packing: Packing) -> Tensor:
    x = x.flatten(0, 1)
    if packing.indexes is None:
        return x
    return x.index_select(0, packing.indexes)


def _unpack(x: Tensor, packing: Packing, like: Tensor, fill: float = 0.0) -> Tensor:
    if packing.indexes is not None:
        unpacked = x.new_full((like.shape[:2].numel(), *x.shape[1:]), fill)
        x = unpacked.index_copy_(0, packing.indexes, x)
    return x.unflatten(0, like.shape[:2])


def _forward(
    tensors: list[Tensor], packings: list[Packing], is_causal: bool, params: AttentionParams
) -> tuple[Tensor, Tensor]:
    """Attend among a query, key and value [t, heads, size]. The log-sum-exp is [t, heads]."""
    attended, lse, *_ = torch.ops.aten._flash_attention_forward(
        *(x.contiguous() for x in tensors),
        **_options(packings, is_causal, params),
        return_debug_mask=False,
    )
    return attended, lse.T


def _backward(
    tensors: list[Tensor], packings: list[Packing], is_causal: bool, params: AttentionParams
) -> list[Tensor]:
    """Return dQ, dK and dV from the gradient, query, key, value, output and log-sum-exp."""
    *heads, lse = tensors
    no_dropout = lse.new_empty(2, dtype=torch.uint64)
    grads = torch.ops.aten._flash_attention_backward(
        *(x.contiguous() for x in (*heads, lse.T)),
        **_options(packings, is_causal, params),
        rng_state=no_dropout,
        unused=no_dropout,
    )
    return list(grads)


def _options(packings: list[Packing], is_causal: bool, params: AttentionParams) -> dict[str, Any]:
    queries, keys = packings
    options = {
        "cum_seq_q": queries.cu_seqlens,
        "cum_seq_k": keys.cu_seqlens,
        # A maximum of 1 would select the kernel's decoding path, which reorders the log-sum-exp.
        "max_q": max(2, queries.max_seqlen),
        "max_k": max(2, keys.max_seqlen),
        "dropout_p": 0.0,
        "is_causal": is_causal,
        "scale": params.scale,
    }
    if params.window is None:
        return options
    return options | {"window_size_left": params.window - 1, "window_size_right": 0}

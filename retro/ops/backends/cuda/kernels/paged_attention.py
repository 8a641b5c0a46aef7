"""Paged attention for decoding, which reads the KV cache in place.

Each program serves one token and one KV head, so grouped query heads read their keys only once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from retro.ops.backends.cuda.kernels.tiles import (
    TILE_SIZE,
    arange_from,
    dot_size,
    launch,
    load_fp32,
    online_softmax_init,
    online_softmax_update,
    reciprocal,
    shifted_exp,
)

_MAX_BLOCK_N = 64  # keys in a tile; more would spill from the registers


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    block_tables: Tensor,
    documents: Tensor,
    rows: Tensor,
    positions: Tensor,
    scale: float,
) -> Tensor:
    """Compute `Kernels.paged_attention`."""
    attended = query.new_empty(query.shape)
    tokens, heads, size = query.shape
    block_size, kv_heads = keys.shape[1:3]
    if attended.numel():
        launch(
            _paged_attention,
            tokens * kv_heads,
            *(query, query.stride(), keys, keys.stride(), values, values.stride(), attended),
            *(block_tables, block_tables.shape[1], documents, documents.shape[1], rows, positions),
            scale=float(scale),
            block_size=block_size,
            kv_heads=kv_heads,
            group=heads // kv_heads,
            size=size,
            block_m=dot_size(heads // kv_heads),
            block_d=dot_size(size),
            block_n=dot_size(min(_MAX_BLOCK_N, TILE_SIZE // dot_size(size))),
            # Three passes on the tensor cores come close to fp32, and one would keep 10 bits.
            precision="ieee" if query.dtype == torch.float32 else "tf32x3",
        )
    return attended


# These lengths grow during decoding, and specialising on them would recompile the kernel.
@triton.jit(do_not_specialize=["table_length", "documents_length"])
def _paged_attention(
    query: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    attended: tl.tensor,
    block_tables: tl.tensor,
    table_length: tl.tensor,
    documents: tl.tensor,
    documents_length: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    scale: tl.tensor,
    block_size: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    block_m: tl.constexpr,
    block_d: tl.constexpr,
    block_n: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    token, kv_head = program // kv_heads, program % kv_heads
    row, position = tl.load(rows + token), tl.load(positions + token)
    block_tables += row * table_length
    documents += row * documents_length
    document = tl.load(documents + position)

    heads, channels = (
        arange_from(kv_head * group, block_m)[:, None],
        arange_from(0, block_d)[None, :],
    )
    in_bounds = (heads < (kv_head + 1) * group) & (channels < size)
    query += token * query_strides[0] + heads * query_strides[1] + channels * query_strides[2]
    q = load_fp32(query, in_bounds)
    keys += kv_head * key_strides[2] + channels
    values += kv_head * value_strides[2] + channels

    row_max, row_sum = online_softmax_init(block_m)
    acc = tl.zeros((block_m, block_d), tl.float32)
    for start in range(0, tl.where(document == -1, 0, position + 1), block_n):
        key_positions = arange_from(start, block_n)
        visible = (
            tl.load(documents + key_positions, key_positions <= position, other=-1) == document
        )
        blocks = tl.load(block_tables + key_positions // block_size, visible, other=0)[:, None]
        slots = (key_positions % block_size)[:, None]
        # Other slots may hold NaN, which a weight of zero would not hide.
        load_mask = visible[:, None] & (channels < size)
        key = load_fp32(keys + blocks * key_strides[0] + slots * key_strides[1], load_mask)
        value = load_fp32(values + blocks * value_strides[0] + slots * value_strides[1], load_mask)
        scores = tl.dot(q, tl.trans(key), input_precision=precision) * scale
        scores = tl.where(visible[None, :], scores, float("-inf"))
        new_max, row_sum = online_softmax_update(scores, row_max, row_sum)
        acc *= shifted_exp(row_max, new_max)
        acc += tl.dot(shifted_exp(scores, new_max), value, input_precision=precision)
        row_max = new_max
    attended += (token * kv_heads * group + heads) * size + channels
    tl.store(attended, acc * reciprocal(row_sum), in_bounds)

"""Attention over a paged cache, which is read in place.

A program serves one token and one key-value head, so grouped heads read their keys only once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from retro.ops.backends.cuda.kernels.tiles import (
    TILE,
    fold,
    launch,
    load_wide,
    nothing_folded,
    reciprocal,
    run_from,
    shifted_exp,
    tile_side,
)

_MOST_KEYS = 64  # in a tile; more would spill from the registers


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
    """`query` [t, heads, size] and caches [blocks, block size, kv heads, size] -> like `query`."""
    attended = query.new_empty(query.shape)
    (tokens, heads, size), (block_size, kv_heads) = query.shape, keys.shape[1:3]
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
            height=tile_side(heads // kv_heads),
            width=tile_side(size),
            span=tile_side(min(_MOST_KEYS, TILE // tile_side(size))),
            # Three passes on the tensor cores come close to fp32, where one would keep 10 bits.
            precision="ieee" if query.dtype == torch.float32 else "tf32x3",
        )
    return attended


# These grow as a text does, and would each time call for another compilation.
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
    height: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    token, kv_head = program // kv_heads, program % kv_heads
    row, position = tl.load(rows + token), tl.load(positions + token)
    block_tables += row * table_length
    documents += row * documents_length
    document = tl.load(documents + position)

    heads, channels = run_from(kv_head * group, height)[:, None], run_from(0, width)[None, :]
    inside = (heads < (kv_head + 1) * group) & (channels < size)
    query += token * query_strides[0] + heads * query_strides[1] + channels * query_strides[2]
    asking = load_wide(query, inside)
    keys += kv_head * key_strides[2] + channels
    values += kv_head * value_strides[2] + channels

    peak, total = nothing_folded(height)
    mixed = tl.zeros((height, width), tl.float32)
    for start in range(0, tl.where(document == -1, 0, position + 1), span):
        places = run_from(start, span)
        seen = tl.load(documents + places, places <= position, other=-1) == document
        blocks = tl.load(block_tables + places // block_size, seen, other=0)[:, None]
        slots = (places % block_size)[:, None]
        # Other slots may hold NaN, which a weight of zero would not hide.
        wanted = seen[:, None] & (channels < size)
        key = load_wide(keys + blocks * key_strides[0] + slots * key_strides[1], wanted)
        value = load_wide(values + blocks * value_strides[0] + slots * value_strides[1], wanted)
        scores = tl.dot(asking, tl.trans(key), input_precision=precision) * scale
        scores = tl.where(seen[None, :], scores, float("-inf"))
        higher, total = fold(scores, peak, total)
        mixed *= shifted_exp(peak, higher)
        mixed += tl.dot(shifted_exp(scores, higher), value, input_precision=precision)
        peak = higher
    attended += (token * kv_heads * group + heads) * size + channels
    tl.store(attended, mixed * reciprocal(total), inside)

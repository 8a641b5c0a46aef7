"""Paged attention for decoding, which reads the KV cache in place.

Each program serves one token and one KV head, so grouped query heads read their keys only once.
If that leaves most of the GPU idle, long texts are split among programs, as in Flash-Decoding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from retro.ops.backends.cuda.kernels.tiles import (
    arange_from,
    dot,
    dot_size,
    launch,
    online_softmax_init,
    online_softmax_update,
    reciprocal,
    shifted_exp,
    tanh,
)

_TILE_BYTES = 16384  # of keys; more would spill from the registers
_MAX_BLOCK_N = 128
_BUSY_PROGRAMS = 512  # a few for each multiprocessor
_MIN_SPLIT = 512  # keys, as merging the splits takes a second kernel
_BLOCK_IDS = 512  # how many document ids are read at once, to find where a window starts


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
    """Compute `Kernels.paged_attention`."""
    attended = query.new_empty(query.shape)
    if not attended.numel():
        return attended
    tokens, heads, size = query.shape
    block_size, kv_heads = keys.shape[1:3]
    block_d, programs = dot_size(size), tokens * kv_heads
    most_keys = documents.shape[1]
    if window is not None:
        most_keys = min(most_keys, window)
    splits = triton.next_power_of_2(
        max(1, min(_BUSY_PROGRAMS // programs, most_keys // _MIN_SPLIT))
    )
    parts, lse = attended, None
    if splits > 1:
        parts = query.new_empty(tokens, heads, splits, size, dtype=torch.float32)
        lse = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    launch(
        _paged_attention,
        programs * splits,
        *(query, query.stride(), keys, keys.stride(), values, values.stride(), parts, lse),
        *(block_tables, block_tables.stride(0), documents, documents.stride(0), rows, positions),
        splits=splits,
        scale=float(scale),
        window=window,
        softcap=float(softcap) if softcap else None,
        block_size=block_size,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        size=size,
        block_m=dot_size(heads // kv_heads),
        block_d=block_d,
        block_n=dot_size(min(_MAX_BLOCK_N, _TILE_BYTES // (block_d * query.itemsize))),
        block_ids=_BLOCK_IDS,
        num_stages=2,
    )
    if lse is not None:
        launch(_merge_splits, tokens * heads, parts, lse, attended, splits, size, block_d)
    return attended


# These vary from step to step, and specialising on them would recompile the kernel.
@triton.jit(
    do_not_specialize=["table_stride", "documents_stride", "splits"],
    do_not_specialize_on_alignment=["rows", "positions"],
)
def _paged_attention(
    query: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    attended: tl.tensor,
    lse: tl.tensor | None,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    documents: tl.tensor,
    documents_stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    window: tl.constexpr,
    softcap: tl.constexpr,
    block_size: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    block_m: tl.constexpr,
    block_d: tl.constexpr,
    block_n: tl.constexpr,
    block_ids: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    program, split = program // splits, program % splits
    token, kv_head = program // kv_heads, program % kv_heads
    row, position = tl.load(rows + token), tl.load(positions + token)
    block_tables += row * table_stride
    documents += row * documents_stride
    document = tl.load(documents + position)
    first = split * block_n
    if window is not None:
        first += _window_start(documents, position, window, block_ids)

    heads = arange_from(kv_head * group, block_m)[:, None]
    channels = arange_from(0, block_d)[None, :]
    in_bounds = (heads < (kv_head + 1) * group) & (channels < size)
    query += token * query_strides[0] + heads * query_strides[1] + channels * query_strides[2]
    q = tl.load(query, in_bounds, other=0.0)
    keys += kv_head * key_strides[2] + channels
    values += kv_head * value_strides[2] + channels

    row_max, row_sum = online_softmax_init(block_m)
    acc = tl.zeros((block_m, block_d), tl.float32)
    for start in range(first, position + 1, splits * block_n):
        key_positions = arange_from(start, block_n)
        is_earlier = key_positions <= position
        blocks = tl.load(block_tables + key_positions // block_size, is_earlier, other=0)[:, None]
        key_documents = tl.load(documents + key_positions, is_earlier, other=-1)
        visible = (key_documents == document) & (document != -1)
        slots = (key_positions % block_size)[:, None]
        # Other slots may hold NaN, which a weight of zero would not hide.
        mask = visible[:, None] & (channels < size)
        key = tl.load(keys + blocks * key_strides[0] + slots * key_strides[1], mask, 0.0)
        value = tl.load(values + blocks * value_strides[0] + slots * value_strides[1], mask, 0.0)
        scores = dot(q, tl.trans(key)) * scale
        if softcap is not None:
            scores = tanh(scores / softcap) * softcap
        scores = tl.where(visible[None, :], scores, float("-inf"))
        new_max, row_sum = online_softmax_update(scores, row_max, row_sum)
        acc = acc * shifted_exp(row_max, new_max) + dot(shifted_exp(scores, new_max), value)
        row_max = new_max
    parts = (token * kv_heads * group + heads) * splits + split
    tl.store(attended + parts * size + channels, acc * reciprocal(row_sum), in_bounds)
    if lse is not None:
        tl.store(lse + parts, row_max - tl.log(reciprocal(row_sum)), heads < (kv_head + 1) * group)


@triton.jit
def _window_start(
    documents: tl.tensor, position: tl.tensor, window: tl.constexpr, block_ids: tl.constexpr
) -> tl.tensor:
    """Return the first position in a token's window, counting back over its document's tokens."""
    document = tl.load(documents + position)
    start, latest, found = position, position, tl.zeros((), tl.int32)
    while (found < window) & (latest >= 0):
        positions = latest - arange_from(0, block_ids)
        ids = tl.load(documents + positions, positions >= 0, other=-1)
        is_own = ((ids == document) & (positions >= 0)).to(tl.int32)
        in_window = (is_own != 0) & (found + tl.cumsum(is_own, 0) <= window)
        start = tl.min(tl.where(in_window, positions, start))
        found += tl.sum(is_own)
        latest -= block_ids
    return start


@triton.jit
def _merge_splits(
    parts: tl.tensor,
    lse: tl.tensor,
    attended: tl.tensor,
    splits: tl.constexpr,
    size: tl.constexpr,
    block_d: tl.constexpr,
) -> None:
    """Average the splits' results for one head of one token, each by its share of the softmax."""
    head = tl.program_id(0).to(tl.int64)
    rows, channels = arange_from(head * splits, splits), arange_from(0, block_d)
    part_lse = tl.load(lse + rows)
    weights = shifted_exp(part_lse, tl.max(part_lse))
    results = tl.load(parts + rows[:, None] * size + channels[None, :], channels[None, :] < size)
    merged = tl.sum(results * weights[:, None], 0) * reciprocal(tl.sum(weights))
    tl.store(attended + head * size + channels, merged, channels < size)

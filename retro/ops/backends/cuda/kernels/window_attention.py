"""Attention within w short windows, each with s queries and k keys of its own.

The encoder, chunked cross-attention and match attention differ only in what a score is made of. It
is the sum of those of these terms that are given:

- `scale` times the product of `query` [w, s, heads, size] and `key` [w, k, kv heads, size];
- the entry of `length_bias` [w, s, heads, lengths] for the pair's length in `match` [w, s, k];
- `key_bias` [w, heads, k].

Any `mask` [w, k] is false at masked keys. Without a query and a key, which is match attention, the
softmax has one more candidate, with the score 0 and no value.

Scores exist only a tile at a time. Each gradient has one program that writes it, so there are no
atomics, and results repeat to the bit.
"""

from collections.abc import Sequence
from typing import Any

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
)
from retro.ops.chunks import MAX_MATCH

_LENGTHS = tl.constexpr(MAX_MATCH + 1)
_LENGTHS_TILE = tl.constexpr(dot_size(MAX_MATCH + 1))


def window_attention(
    query: Tensor | None,
    key: Tensor | None,
    value: Tensor,
    length_bias: Tensor | None,
    key_bias: Tensor | None,
    mask: Tensor | None,
    match: Tensor | None,
    scale: float,
    attended: Tensor,
    lse: Tensor,
) -> None:
    """Fill `attended` [w, s, heads, size] and its log-sum-exp `lse` [w, s, heads]."""
    arguments = _arguments([query, key, value, length_bias, key_bias, mask, match], scale, attended)
    programs = _query_programs(attended, arguments)
    launch(_window_attention, programs, attended, lse, **arguments)


def window_attention_backward(
    grad: Tensor,
    inputs: Sequence[Tensor | None],
    scale: float,
    results: Sequence[Tensor],
    grads: Sequence[Tensor | None],
) -> None:
    """Fill the contiguous `grads` of the first five of `window_attention`'s seven `inputs`."""
    query_grad, key_grad, value_grad, length_bias_grad, key_bias_grad = grads
    grad, attended, lse = (x.contiguous() for x in (grad, *results))
    deltas, arguments = torch.empty_like(lse), _arguments(inputs, scale, grad)
    launch(
        _window_attention_query_backward,
        _query_programs(grad, arguments),
        *(grad, attended, lse, deltas, query_grad, length_bias_grad),
        **arguments,
    )
    key_tiles = triton.cdiv(arguments["keys"], arguments["block_n"])
    launch(
        _window_attention_key_backward,
        len(grad) * arguments["kv_heads"] * key_tiles,
        *(grad, lse, deltas, key_grad, value_grad, key_bias_grad),
        **arguments,
    )


def _query_programs(attended: Tensor, arguments: dict[str, Any]) -> int:
    windows, queries, heads, _ = attended.shape
    return windows * heads * triton.cdiv(queries, arguments["block_m"])


def _with_contiguous_channels(x: Any) -> Any:
    if x is None or x.stride(3) == 1:
        return x
    return x.contiguous()


def _arguments(inputs: Sequence[Any], scale: float, attended: Tensor) -> dict[str, Any]:
    """Return the arguments that all three kernels take. A tile of scores is [block_m, block_n]."""
    query, key, value = map(_with_contiguous_channels, inputs[:3])
    length_bias, key_bias, mask, match = (x if x is None else x.contiguous() for x in inputs[3:])
    _, queries, heads, size = attended.shape
    _, keys, kv_heads, _ = value.shape
    # Larger tiles would spill from the registers.
    if value.dtype == torch.float32:
        max_block_m, max_block_n = 32, 32
    elif size > 64 or match is not None:
        max_block_m, max_block_n = 64, 32
    else:
        max_block_m, max_block_n = 64, 64
    return {
        "query": query,
        "query_strides": None if query is None else query.stride()[:3],
        "key": key,
        "key_strides": None if key is None else key.stride()[:3],
        "value": value,
        "value_strides": value.stride()[:3],
        "length_bias": length_bias,
        "key_bias": key_bias,
        "mask": mask,
        "match": match,
        "scale": float(scale),
        "queries": queries,
        "keys": keys,
        "heads": heads,
        "kv_heads": kv_heads,
        "size": size,
        "block_d": dot_size(size),
        "block_m": min(max_block_m, dot_size(queries)),
        "block_n": min(max_block_n, dot_size(keys)),
        "num_stages": 2,
    }


@triton.jit
def _program_tile(
    tokens: tl.tensor, side: tl.constexpr, heads: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's window, its head, and the indexes [side] of its tokens."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, side)
    pair = program // tiles
    return pair // heads, pair % heads, arange_from(program % tiles * side, side)


@triton.jit
def _load_rows(
    rows: tl.tensor, exists: tl.tensor, size: tl.constexpr, block_d: tl.constexpr
) -> tl.tensor:
    """Load `size` values from each of the pointers `rows` [n], as [n, width]."""
    channels = arange_from(0, block_d)[None, :]
    return tl.load(rows[:, None] + channels, exists[:, None] & (channels < size), other=0.0)


@triton.jit
def _store_rows(rows: tl.tensor, exists: tl.tensor, size: tl.constexpr, tile: tl.tensor) -> None:
    channels = arange_from(0, tile.shape[1])[None, :]
    tl.store(rows[:, None] + channels, tile, exists[:, None] & (channels < size))


@triton.jit
def _offsets(strides: tl.tuple, window: tl.tensor, tokens: tl.tensor, head: tl.tensor) -> tl.tensor:
    return window * strides[0] + head * strides[2] + tokens * strides[1]


@triton.jit
def _load_match(
    match: tl.tensor,
    window: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    in_bounds = (rows < queries)[:, None] & (columns < keys)[None, :]
    starts = (window * queries + rows) * keys
    return tl.load(match + starts[:, None] + columns[None, :], in_bounds, other=0)


@triton.jit
def _add_biases(
    scores: tl.tensor,
    length_bias: tl.tensor,
    key_bias: tl.tensor,
    mask: tl.tensor,
    match: tl.tensor,
    window: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.constexpr,
) -> tl.tensor:
    """Add the biases to a tile of `scores`, and set those of masked keys to -inf."""
    visible = columns < keys
    if match is not None:
        lengths = _load_match(match, window, rows, columns, queries, keys).to(tl.int64)
        row_ids = (window * queries + tl.minimum(rows, queries - 1)) * heads + head
        scores += tl.load(length_bias + row_ids[:, None] * _LENGTHS + lengths)
    if key_bias is not None:
        key_bias += (window * heads + head) * keys
        scores += tl.load(key_bias + columns, visible, other=0.0)[None, :]
    if mask is not None:
        visible &= tl.load(mask + window * keys + columns, visible, other=0) != 0
    return tl.where((rows < queries)[:, None] & visible[None, :], scores, float("-inf"))


# In decoding, the number of queries changes from step to step.
@triton.jit(do_not_specialize=["queries"])
def _window_attention(
    attended: tl.tensor,
    lse: tl.tensor,
    query: tl.tensor,
    query_strides: tl.tuple,
    key: tl.tensor,
    key_strides: tl.tuple,
    value: tl.tensor,
    value_strides: tl.tuple,
    length_bias: tl.tensor,
    key_bias: tl.tensor,
    mask: tl.tensor,
    match: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    block_d: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    """Compute the output and log-sum-exp of one tile of one head's queries."""
    window, head, rows = _program_tile(queries, block_m, heads)
    kv_head, is_query = head // (heads // kv_heads), rows < queries
    row_max, row_sum = online_softmax_init(block_m)
    if query is not None:
        q = _load_rows(query + _offsets(query_strides, window, rows, head), is_query, size, block_d)
    else:  # match attention starts from its extra score of 0
        row_max, row_sum = tl.zeros_like(row_max), row_sum + 1

    acc = tl.zeros((block_m, block_d), tl.float32)
    for start in range(0, keys, block_n):
        columns = arange_from(start, block_n)
        is_key, scores = columns < keys, tl.zeros((block_m, block_n), tl.float32)
        if query is not None:
            k = _load_rows(
                key + _offsets(key_strides, window, columns, kv_head), is_key, size, block_d
            )
            scores = dot(q, tl.trans(k)) * scale
        scores = _add_biases(
            scores,
            length_bias,
            key_bias,
            mask,
            match,
            window,
            head,
            rows,
            columns,
            queries,
            keys,
            heads,
        )
        v = _load_rows(
            value + _offsets(value_strides, window, columns, kv_head), is_key, size, block_d
        )
        new_max, row_sum = online_softmax_update(scores, row_max, row_sum)
        acc = acc * shifted_exp(row_max, new_max) + dot(shifted_exp(scores, new_max), v)
        row_max = new_max

    row_ids = (window * queries + rows) * heads + head
    _store_rows(attended + row_ids * size, is_query, size, acc * reciprocal(row_sum))
    # For a query that sees nothing, any finite number leaves its weights at zero.
    row_lse = tl.where(row_sum == 0, 0.0, row_max - tl.log(reciprocal(row_sum)))
    tl.store(lse + row_ids[:, None], row_lse, is_query[:, None])


@triton.jit(do_not_specialize=["queries"])
def _window_attention_query_backward(
    grad: tl.tensor,
    attended: tl.tensor,
    lse: tl.tensor,
    deltas: tl.tensor,
    query_grad: tl.tensor,
    length_bias_grad: tl.tensor,
    query: tl.tensor,
    query_strides: tl.tuple,
    key: tl.tensor,
    key_strides: tl.tuple,
    value: tl.tensor,
    value_strides: tl.tuple,
    length_bias: tl.tensor,
    key_bias: tl.tensor,
    mask: tl.tensor,
    match: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    block_d: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    """Compute the gradients of one tile of queries and of their `length_bias`.

    It also fills `deltas` for the next kernel: as in FlashAttention, the dot product of each
    query's output with that output's gradient.
    """
    window, head, rows = _program_tile(queries, block_m, heads)
    kv_head, is_query = head // (heads // kv_heads), rows < queries
    row_ids = (window * queries + rows) * heads + head
    grad_out = _load_rows(grad + row_ids * size, is_query, size, block_d)
    result = _load_rows(attended + row_ids * size, is_query, size, block_d)
    delta = tl.sum(grad_out.to(tl.float32) * result.to(tl.float32), 1)
    tl.store(deltas + row_ids, delta, is_query)
    row_lse = tl.load(lse + row_ids, is_query, other=0.0)
    if query is not None:
        q = _load_rows(query + _offsets(query_strides, window, rows, head), is_query, size, block_d)

    q_grad = tl.zeros((block_m, block_d), tl.float32)
    by_length = tl.zeros((block_m, _LENGTHS_TILE), tl.float32)
    for start in range(0, keys, block_n):
        columns = arange_from(start, block_n)
        is_key, scores = columns < keys, tl.zeros((block_m, block_n), tl.float32)
        if query is not None:
            k = _load_rows(
                key + _offsets(key_strides, window, columns, kv_head), is_key, size, block_d
            )
            scores = dot(q, tl.trans(k)) * scale
        scores = _add_biases(
            scores,
            length_bias,
            key_bias,
            mask,
            match,
            window,
            head,
            rows,
            columns,
            queries,
            keys,
            heads,
        )
        v = _load_rows(
            value + _offsets(value_strides, window, columns, kv_head), is_key, size, block_d
        )
        weights = tl.exp(scores - row_lse[:, None])
        score_grad = weights * (dot(grad_out, tl.trans(v)) - delta[:, None])
        if query is not None:
            q_grad += dot(score_grad, k)
        if match is not None:
            lengths = _load_match(match, window, rows, columns, queries, keys)
            for length in tl.static_range(_LENGTHS):
                sums = tl.sum(tl.where(lengths == length, score_grad, 0.0), 1, keep_dims=True)
                by_length += tl.where(tl.arange(0, _LENGTHS_TILE)[None, :] == length, sums, 0.0)

    if query is not None:
        _store_rows(query_grad + row_ids * size, is_query, size, q_grad * scale)
    if match is not None:
        _store_rows(length_bias_grad + row_ids * _LENGTHS, is_query, _LENGTHS, by_length)


@triton.jit(do_not_specialize=["queries"])
def _window_attention_key_backward(
    grad: tl.tensor,
    lse: tl.tensor,
    deltas: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    key_bias_grad: tl.tensor,
    query: tl.tensor,
    query_strides: tl.tuple,
    key: tl.tensor,
    key_strides: tl.tuple,
    value: tl.tensor,
    value_strides: tl.tuple,
    length_bias: tl.tensor,
    key_bias: tl.tensor,
    mask: tl.tensor,
    match: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    block_d: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    """Compute the gradients of one tile of one KV head's keys and values, and of `key_bias`."""
    window, kv_head, columns = _program_tile(keys, block_n, kv_heads)
    is_key = columns < keys
    v = _load_rows(value + _offsets(value_strides, window, columns, kv_head), is_key, size, block_d)
    if query is not None:
        k = _load_rows(key + _offsets(key_strides, window, columns, kv_head), is_key, size, block_d)

    k_grad, v_grad = (
        tl.zeros((block_n, block_d), tl.float32),
        tl.zeros((block_n, block_d), tl.float32),
    )
    for member in range(heads // kv_heads):
        head, by_key = kv_head * (heads // kv_heads) + member, tl.zeros((block_n,), tl.float32)
        for start in range(0, queries, block_m):
            rows = arange_from(start, block_m)
            is_query, scores = rows < queries, tl.zeros((block_m, block_n), tl.float32)
            if query is not None:
                q = _load_rows(
                    query + _offsets(query_strides, window, rows, head), is_query, size, block_d
                )
                scores = dot(q, tl.trans(k)) * scale
            scores = _add_biases(
                scores,
                length_bias,
                key_bias,
                mask,
                match,
                window,
                head,
                rows,
                columns,
                queries,
                keys,
                heads,
            )
            row_ids = (window * queries + rows) * heads + head
            grad_out = _load_rows(grad + row_ids * size, is_query, size, block_d)
            weights = tl.exp(scores - tl.load(lse + row_ids, is_query, other=0.0)[:, None])
            delta = tl.load(deltas + row_ids, is_query, other=0.0)
            score_grad = weights * (dot(grad_out, tl.trans(v)) - delta[:, None])
            v_grad += dot(tl.trans(weights.to(v.dtype)), grad_out)
            if query is not None:
                k_grad += dot(tl.trans(score_grad.to(v.dtype)), q)
            if key_bias is not None:
                by_key += tl.sum(score_grad, 0)
        if key_bias is not None:
            tl.store(key_bias_grad + (window * heads + head) * keys + columns, by_key, is_key)

    starts = ((window * keys + columns) * kv_heads + kv_head) * size
    _store_rows(value_grad + starts, is_key, size, v_grad)
    if query is not None:
        _store_rows(key_grad + starts, is_key, size, k_grad * scale)

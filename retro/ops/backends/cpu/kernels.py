"""Python wrappers of the C++ kernels: first those of the `Kernels` protocol, then the rest."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from retro.ops.attention import AttentionParams
from retro.ops.backends.cpu.calls import call

_LARGE_BYTES = 1 << 20
_ALIGNMENT = 64
_ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "relu", "squared_relu")  # as in activation.h


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate an uninitialised tensor, through NumPy if it is large.

    NumPy asks for huge pages and for no alignment. PyTorch asks for aligned blocks, which glibc
    cannot fit into the holes that freed ones leave, so the heap would grow by a third.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.__array_interface__["data"][0] % _ALIGNMENT
    integers = np.ndarray(shape, f"i{dtype.itemsize}", block, start)  # as NumPy has no bf16
    return torch.from_numpy(integers).view(dtype)


def empty_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return empty(x.shape, dtype or x.dtype)


def _with_contiguous_rows(x: Tensor) -> Tensor:
    if x.stride(-1) == 1:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _flat(*tensors: Tensor | None) -> list[Tensor | None]:
    """Give contiguous tensors a last stride of 1, which a last dimension of size 1 may lack."""
    return [x if x is None or x.stride(-1) == 1 else x.view(-1) for x in tensors]


def _scoring(params: AttentionParams) -> tuple[float, int, float]:
    """Return the scale, window and soft cap as the kernels take them, with 0 for None."""
    return float(params.scale), params.window or 0, float(params.softcap or 0)


def softmax(scores: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
    weights = empty_like(scores)
    call("softmax", scores, float(scale), mask, causal, weights)
    return weights


def softmax_backward(grad: Tensor, weights: Tensor, scale: float) -> Tensor:
    result = empty_like(weights)
    call("softmax_backward", grad, weights, float(scale), result)
    return result


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor, backward: bool) -> Tensor:
    result = empty_like(x)
    call("rotate", x, cos, signed_sin, backward, result)
    return result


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
    indexes = block_tables, documents, rows, positions
    options = _scoring(AttentionParams(scale, window, softcap=softcap))
    result = empty_like(query)
    call("paged_attention", query, keys, values, *indexes, *options, result)
    return result


def logsumexp(logits: Tensor) -> Tensor:
    lse = logits.new_empty(len(logits), dtype=torch.float32)
    call("logsumexp", logits, lse)
    return lse


def logsumexp_backward(logits: Tensor, lse: Tensor, grad: Tensor) -> Tensor:
    result = empty_like(logits)
    call("logsumexp_backward", logits, lse, grad, result)
    return result


def sample(logits: Tensor, options: Tensor, keys: Tensor) -> Tensor:
    tokens = keys.new_empty(len(logits))
    call("sample", logits, options, keys, tokens)
    return tokens


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` for an `x` of a few rows. `weight` must be contiguous."""
    result = x.new_empty((*x.shape[:-1], weight.shape[0]))
    call("linear", x, weight, bias, result)
    return result


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    precision: torch.dtype,
    dtype: torch.dtype,
    row_sums: Tensor | None = None,
) -> Tensor:
    """Multiply `a` [m, k] by `b` [k, n], where k > 0, and add any `bias` [n].

    The inputs are rounded to `precision`, and the result to `dtype`. Any `row_sums` [m] receive the
    sums of the rows of `a`, which should then be a transposed view.
    """
    result = empty((a.shape[0], b.shape[1]), dtype)
    # The kernel wants contiguous rows. Unless told to transpose, it takes [m, k] and [n, k].
    transpose_a = row_sums is not None or a.stride(1) != 1
    transpose_b = b.stride(1) == 1
    left = _with_contiguous_rows(a.T if transpose_a else a)
    right = _with_contiguous_rows(b if transpose_b else b.T)
    call("matmul", left, transpose_a, right, transpose_b, bias, precision, result, row_sums)
    return result


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    centred: bool,
    epsilon: float,
    dtype: torch.dtype,
    kept: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
) -> Tensor:
    """Normalise `x`, and fill any `kept` with the normalised rows and their rstd [rows]."""
    result = empty_like(x, dtype)
    call("norm", x, weight, bias, centred, float(epsilon), result, *kept)
    return result


def norm_affine(normalized: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a norm's weight and bias to rows that are already normalised."""
    # A negative epsilon tells the kernel not to normalise.
    return norm(normalized, weight, bias, centred=False, epsilon=-1, dtype=normalized.dtype)


def norm_backward(
    grad: Tensor,
    normalized: Tensor,
    rstds: Tensor,
    weight: Tensor,
    centred: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """Return the gradients of the input (in `dtype`), the weight and the bias."""
    sums = rstds.new_zeros(torch.get_num_threads(), 2, len(weight))
    result = empty_like(grad, dtype)
    call("norm_backward", grad, normalized, rstds, weight, centred, result, sums)
    return result, *sums.sum(0)


def activate(kind: str, x: Tensor, up: Tensor | None) -> Tensor:
    """Compute `Backend.activate`. `x` and `up` must be contiguous."""
    result = empty_like(x)
    call("activate", _ACTIVATIONS.index(kind), *_flat(x, up), result)
    return result


def activate_backward(
    kind: str, grad: Tensor, x: Tensor, up: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of `x` and of any `up`."""
    up_grad = None if up is None else empty_like(up)
    grads = empty_like(x), up_grad
    call("activate_backward", _ACTIVATIONS.index(kind), *_flat(grad.contiguous(), x, up), *grads)
    return grads


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segment_ids: Tensor,
    params: AttentionParams,
    bias: Tensor | None,
    lse: Tensor | None = None,
) -> Tensor:
    """Attend among tensors [b, n, heads, size], and fill any `lse` [b, q, heads].

    Boolean `segment_ids` [b, k] are a padding mask, true at the keys to attend to. In int64 they
    are document ids, and attention is causal within each document. Only then does a window apply.
    """
    key, value = _with_contiguous_rows(key), _with_contiguous_rows(value)
    result = empty_like(query)
    call("attention", query, key, value, segment_ids, *_scoring(params), bias, result, lse)
    return result


def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segment_ids: Tensor,
    params: AttentionParams,
    bias: Tensor | None,
    result: Tensor,
    lse: Tensor,
) -> list[Tensor]:
    """Return the gradients of the query, the key, the value and any bias."""
    grads = [empty_like(x) for x in (query, key, value)]
    bias_grad = None if bias is None else empty_like(bias).zero_()
    inputs = grad, query, key, value, segment_ids, *_scoring(params), bias, result, lse
    call("attention_backward", *inputs, *grads, bias_grad)
    if bias_grad is not None:
        grads.append(bias_grad)
    return grads

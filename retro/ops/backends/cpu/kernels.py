"""The `Kernels` of a CPU, then those that only it has."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from retro.ops.backends.cpu.calls import call

_LARGE_BYTES, _ALIGNMENT = 1 << 20, 64

_ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "relu", "squared_relu")


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A large tensor is allocated by NumPy, which asks for huge pages and for no alignment.

    glibc cannot fit an aligned block into the hole that its like has left, so PyTorch's own would
    make the heap grow by a third.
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
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _flat(*tensors: Tensor | None) -> list[Tensor | None]:
    """Even a contiguous tensor may have any stride in a dimension of size 1."""
    return [x if x is None or x.stride(-1) == 1 else x.view(-1) for x in tensors]


def softmax(scores: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
    call("softmax", scores, float(scale), mask, causal, weights := empty_like(scores))
    return weights


def softmax_backward(grad: Tensor, weights: Tensor, scale: float) -> Tensor:
    call("softmax_backward", grad, weights, float(scale), result := empty_like(weights))
    return result


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor, backward: bool) -> Tensor:
    call("rotate", x, cos, signed_sin, backward, result := empty_like(x))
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
) -> Tensor:
    indexes, result = (block_tables, documents, rows, positions), empty_like(query)
    call("paged_attention", query, keys, values, *indexes, float(scale), result)
    return result


def logsumexp(logits: Tensor) -> Tensor:
    call("logsumexp", logits, lse := logits.new_empty(len(logits), dtype=torch.float32))
    return lse


def logsumexp_backward(logits: Tensor, lse: Tensor, grad: Tensor) -> Tensor:
    call("logsumexp_backward", logits, lse, grad, result := empty_like(logits))
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a few rows. The weight's own are contiguous."""
    call("linear", x, weight, bias, result := x.new_empty((*x.shape[:-1], weight.shape[0])))
    return result


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    precision: torch.dtype,
    dtype: torch.dtype,
    row_sums: Tensor | None = None,
) -> Tensor:
    """`a` [m, k] times `b` [k, n], with k > 0, rounded to `precision` first and `dtype` last.

    `row_sums` [m] take those of an `a` that is a transposed view.
    """
    result = empty((a.shape[0], b.shape[1]), dtype)
    transpose_a, transpose_b = row_sums is not None or a.stride(1) != 1, b.stride(1) == 1
    left, right = (
        _with_contiguous_rows(a.T if transpose_a else a),
        _with_contiguous_rows(b if transpose_b else b.T),
    )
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
    call("norm", x, weight, bias, centred, float(epsilon), result := empty_like(x, dtype), *kept)
    return result


def norm_affine(normalized: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return norm(normalized, weight, bias, False, -1, normalized.dtype)


def norm_backward(
    grad: Tensor,
    normalized: Tensor,
    rstds: Tensor,
    weight: Tensor,
    centred: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """The gradients of the input, which had the `dtype`, of the weight and of a bias."""
    sums = rstds.new_zeros(torch.get_num_threads(), 2, len(weight))
    result = empty_like(grad, dtype)
    call("norm_backward", grad, normalized, rstds, weight, centred, result, sums)
    return result, *sums.sum(0)


def activate(kind: str, x: Tensor, up: Tensor | None) -> Tensor:
    """Both are contiguous."""
    call("activate", _ACTIVATIONS.index(kind), *_flat(x, up), result := empty_like(x))
    return result


def activate_backward(
    kind: str, grad: Tensor, x: Tensor, up: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    grads = empty_like(x), None if up is None else empty_like(up)
    call("activate_backward", _ACTIVATIONS.index(kind), *_flat(grad.contiguous(), x, up), *grads)
    return grads


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segment_ids: Tensor,
    scale: float,
    bias: Tensor | None,
    lse: Tensor | None = None,
) -> Tensor:
    """Among tensors [b, n, heads, size]. Each row's log-sum-exp goes into `lse` [b, q, heads].

    `segment_ids` [b, k] are a padding mask or, for causal attention, document ids.
    """
    key, value, result = _with_contiguous_rows(key), _with_contiguous_rows(value), empty_like(query)
    call("attention", query, key, value, segment_ids, float(scale), bias, result, lse)
    return result


def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segment_ids: Tensor,
    scale: float,
    bias: Tensor | None,
    result: Tensor,
    lse: Tensor,
) -> list[Tensor]:
    """The gradients of the query, key, value and any bias."""
    grads = [empty_like(x) for x in (query, key, value)]
    bias_grad = None if bias is None else empty_like(bias).zero_()
    inputs = grad, query, key, value, segment_ids, float(scale), bias, result, lse
    call("attention_backward", *inputs, *grads, bias_grad)
    return grads if bias_grad is None else [*grads, bias_grad]

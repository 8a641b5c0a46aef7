"""The two passes over the logits that cross-entropy makes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from retro.ops.backends.cuda.kernels.tiles import (
    fold,
    launch_on_rows,
    load_wide,
    nothing_folded,
    own_rows,
    run_from,
)


def log_sum_exp(logits: Tensor) -> Tensor:
    """Reduce `logits` [n, v] to [n], in fp32."""
    lse = logits.new_empty(len(logits), dtype=torch.float32)
    launch_on_rows(_log_sum_exp, logits.shape, logits, logits.stride(), lse)
    return lse


def log_sum_exp_backward(logits: Tensor, lse: Tensor, grad: Tensor) -> Tensor:
    """Return exp(`logits` [n, v] - `lse` [n]) * `grad` [n], in the logits' dtype."""
    result = logits.new_empty(logits.shape)
    arguments = logits, logits.stride(), lse, lse.stride(0), grad, grad.stride(0), result
    launch_on_rows(_log_sum_exp_backward, logits.shape, *arguments)
    return result


@triton.jit
def _log_sum_exp(
    logits: tl.tensor,
    strides: tl.tuple,
    lse: tl.tensor,
    shape: tl.tuple,
    height: tl.constexpr,
    span: tl.constexpr,
) -> None:
    rows, exists = own_rows(shape, height)
    peak, total = nothing_folded(height)
    for start in range(0, shape[1], span):
        ids = run_from(start, span)[None, :]
        inside = exists & (ids < shape[1])
        x = load_wide(logits + rows * strides[0] + ids * strides[1], inside)
        peak, total = fold(tl.where(inside, x, float("-inf")), peak, total)
    tl.store(lse + rows, peak + tl.log(tl.where(total == 0, 1.0, total)), exists)


@triton.jit
def _log_sum_exp_backward(
    logits: tl.tensor,
    strides: tl.tuple,
    lse: tl.tensor,
    lse_stride: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    result: tl.tensor,
    shape: tl.tuple,
    height: tl.constexpr,
    span: tl.constexpr,
) -> None:
    rows, exists = own_rows(shape, height)
    total = load_wide(lse + rows * lse_stride, exists)
    factor = load_wide(grad + rows * grad_stride, exists)
    for start in range(0, shape[1], span):
        ids = run_from(start, span)[None, :]
        inside = exists & (ids < shape[1])
        x = load_wide(logits + rows * strides[0] + ids * strides[1], inside)
        tl.store(result + rows * shape[1] + ids, tl.exp(x - total) * factor, inside)

"""The log-sum-exp of the logits, and its gradient: the two passes of cross-entropy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from retro.ops.backends.cuda.kernels.tiles import (
    arange_from,
    launch_on_rows,
    load_fp32,
    online_softmax_init,
    online_softmax_update,
    program_rows,
)


def logsumexp(logits: Tensor) -> Tensor:
    """Reduce `logits` [n, v] to [n], in fp32."""
    lse = logits.new_empty(len(logits), dtype=torch.float32)
    launch_on_rows(_logsumexp, logits.shape, logits, logits.stride(), lse)
    return lse


def logsumexp_backward(logits: Tensor, lse: Tensor, grad: Tensor) -> Tensor:
    """Return exp(`logits` [n, v] - `lse` [n]) * `grad` [n], in the logits' dtype."""
    result = logits.new_empty(logits.shape)
    arguments = logits, logits.stride(), lse, lse.stride(0), grad, grad.stride(0), result
    launch_on_rows(_logsumexp_backward, logits.shape, *arguments)
    return result


@triton.jit
def _logsumexp(
    logits: tl.tensor,
    strides: tl.tuple,
    lse: tl.tensor,
    shape: tl.tuple,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    rows, exists = program_rows(shape, block_m)
    row_max, row_sum = online_softmax_init(block_m)
    for start in range(0, shape[1], block_n):
        ids = arange_from(start, block_n)[None, :]
        in_bounds = exists & (ids < shape[1])
        x = load_fp32(logits + rows * strides[0] + ids * strides[1], in_bounds)
        row_max, row_sum = online_softmax_update(
            tl.where(in_bounds, x, float("-inf")), row_max, row_sum
        )
    tl.store(lse + rows, row_max + tl.log(tl.where(row_sum == 0, 1.0, row_sum)), exists)


@triton.jit
def _logsumexp_backward(
    logits: tl.tensor,
    strides: tl.tuple,
    lse: tl.tensor,
    lse_stride: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    result: tl.tensor,
    shape: tl.tuple,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    rows, exists = program_rows(shape, block_m)
    row_lse = load_fp32(lse + rows * lse_stride, exists)
    factor = load_fp32(grad + rows * grad_stride, exists)
    for start in range(0, shape[1], block_n):
        ids = arange_from(start, block_n)[None, :]
        in_bounds = exists & (ids < shape[1])
        x = load_fp32(logits + rows * strides[0] + ids * strides[1], in_bounds)
        tl.store(result + rows * shape[1] + ids, tl.exp(x - row_lse) * factor, in_bounds)

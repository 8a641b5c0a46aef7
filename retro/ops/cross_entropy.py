"""The output projection with the two terms of cross-entropy, a tile of the logits at a time.

The backward pass computes each tile again, so the [tokens, vocabulary] logits never exist.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from retro.ops.blocks import wide_dtype
from retro.ops.kernels import kernels_for, product_dtype
from retro.ops.linear import product

# Tokens by vocabulary. A CPU's tile stays in its cache, and a GPU's is worth a launch.
CPU_TILE, GPU_TILE = (1024, 1024), (8192, 8192)


def chosen_and_total(
    hidden: Tensor, table: Tensor, bias: Tensor | None, ids: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits of `ids` [..., k], and the log-sum-exp [..., 1] of all, in fp32 at least.

    The logits are `hidden` [..., d] times `table` [v, d], plus `bias` [v]. An id outside the table
    gets 0, so that the results of a vocabulary's shards can be summed.
    """
    rows = hidden.flatten(0, -2).to(product_dtype(hidden))
    chosen, totals = _forward(rows, table, bias, ids.flatten(0, -2))
    return chosen.view(ids.shape), totals.view(*ids.shape[:-1], 1)


def _tiles(
    hidden: Tensor, table: Tensor, bias: Tensor | None, ids: Tensor
) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor, Tensor]]:
    """Each tile's rows, columns, weights and logits; where the ids lie in it, and which do."""
    height, width = CPU_TILE if hidden.is_cpu else GPU_TILE
    for left in range(0, len(table), width):
        columns = slice(left, left + width)
        weight, shift = table[columns], None if bias is None else bias[columns]
        for top in range(0, len(hidden), height):
            rows = slice(top, top + height)
            places = ids[rows] - left
            inside = (places >= 0) & (places < len(weight))
            logits = product(hidden[rows], weight.T, hidden.dtype, shift)
            yield rows, columns, weight, logits, places * inside, inside


def _log_sum_exp(logits: Tensor) -> Tensor:
    kernels = kernels_for(logits)
    return kernels.log_sum_exp(logits) if kernels else logits.logsumexp(-1)


def _log_sum_exp_backward(logits: Tensor, totals: Tensor, grad: Tensor) -> Tensor:
    if kernels := kernels_for(logits):
        kernels.log_sum_exp_backward(logits, totals, grad)
        return logits
    return logits.sub_(totals[:, None]).exp_().mul_(grad[:, None])


def _empty_results(hidden: Tensor, table: Tensor, bias: Tensor | None, ids: Tensor) -> list[Tensor]:
    return [hidden.new_empty(size, dtype=wide_dtype(hidden)) for size in (ids.shape, ids.shape[:1])]


@torch.library.custom_op("retro::chosen_and_total", mutates_args=())
def _forward(hidden: Tensor, table: Tensor, bias: Tensor | None, ids: Tensor) -> list[Tensor]:
    chosen, totals = _empty_results(hidden, table, bias, ids)
    chosen.zero_()
    totals.fill_(-torch.inf)
    for rows, _, _, logits, places, inside in _tiles(hidden, table, bias, ids):
        chosen[rows] += torch.where(inside, logits.gather(1, places), 0)
        totals[rows] = totals[rows].logaddexp(_log_sum_exp(logits))
    return [chosen, totals]


def _empty_gradients(
    grads: list[Tensor], hidden: Tensor, table: Tensor, bias: Tensor | None, *others: Any
) -> list[Tensor]:
    """For the states, the table and the bias. Those that are not wanted have no entries."""
    *_, wants_table = others
    shapes = hidden.shape, table.shape if wants_table else 0, 0 if bias is None else bias.shape
    return [hidden.new_empty(shape, dtype=wide_dtype(hidden)) for shape in shapes]


@torch.library.custom_op("retro::chosen_and_total_backward", mutates_args=())
def _backward(
    grads: list[Tensor],
    hidden: Tensor,
    table: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    totals: Tensor,
    wants_table: bool,
) -> list[Tensor]:
    chosen_grad, total_grad = grads
    sums = [x.zero_() for x in _empty_gradients(grads, hidden, table, bias, wants_table)]
    hidden_grad, table_grad, bias_grad = sums
    for rows, columns, weight, logits, places, inside in _tiles(hidden, table, bias, ids):
        grad = _log_sum_exp_backward(logits, totals[rows], total_grad[rows].contiguous())
        # Before any rounding, as a confident token's two terms nearly cancel.
        grad.scatter_add_(1, places, chosen_grad[rows] * inside)
        if bias is not None:
            bias_grad[columns] += grad.sum(0)
        hidden_grad[rows] += product(grad, weight, hidden.dtype)
        if wants_table:
            table_grad[columns] += product(grad.T, hidden[rows], hidden.dtype)
    return sums


def _save(ctx: Any, inputs: tuple[Tensor | None, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[1])


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad
    sums = _backward(grads, *ctx.saved_tensors, wanted[1])
    return *(x if is_wanted else None for x, is_wanted in zip(sums, wanted, strict=False)), None


_forward.register_fake(_empty_results)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)

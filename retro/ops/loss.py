"""A loss whose logits exist for only a slice of the tokens at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from retro.ops.tensors import is_eager, matmul_dtype

Scorer = Callable[..., Tensor]  # takes some rows of each input, and returns a result for each row


def map_slices(score: Scorer, inputs: Sequence[Tensor], rows: int) -> Tensor:
    """Return `score(*inputs)`, computed `rows` at a time.

    If there are several slices, the backward pass computes each one again.
    """
    if len(inputs[0]) <= rows:
        return score(*inputs)
    slices = zip(*(x.split(rows) for x in inputs), strict=True)
    if not torch.is_grad_enabled():
        return torch.cat([score(*part) for part in slices])
    return torch.cat([checkpoint(score, *part, use_reentrant=False) for part in slices])


def sum_slices(
    score: Scorer, inputs: Sequence[Tensor], weights: Sequence[Tensor], rows: int
) -> Tensor:
    """Return `map_slices(score, inputs, rows).sum()`, without recomputing in the backward pass.

    The gradient of a sum is known up to a scalar factor, so each slice's gradient is computed
    straight after its loss. Only `inputs[0]` gets a gradient, and `weights` must list every other
    tensor in `score` that needs one.
    """
    hidden, *others = inputs
    # The loss scale is applied later, and without it an fp16 gradient may underflow.
    is_possible = is_eager(hidden) and matmul_dtype(hidden) != torch.float16
    if len(hidden) <= rows or not (is_possible and hidden.requires_grad):
        return map_slices(score, inputs, rows).sum()

    weights = [x for x in weights if x.requires_grad]
    losses, hidden_grads = [], []
    weight_grads = [torch.zeros_like(x) for x in weights]
    for part, *rest in zip(*(x.split(rows) for x in (hidden.detach(), *others)), strict=True):
        part = part.detach().requires_grad_()
        loss = score(part, *rest).sum()
        with torch._C._DisableAutocast():  # a backward pass must not be autocast
            hidden_grad, *grads = torch.autograd.grad(loss, [part, *weights])
        losses.append(loss.detach())
        hidden_grads.append(hidden_grad)
        for into, grad in zip(weight_grads, grads, strict=True):
            into += grad
    grads = [torch.cat(hidden_grads), *weight_grads]
    return _WithGradients.apply(torch.stack(losses).sum(), grads, hidden, *weights)


class _WithGradients(torch.autograd.Function):
    """Attaches a `loss` to the `tensors` that it came from, with precomputed `grads`."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(grad * factor for grad in ctx.saved_tensors)

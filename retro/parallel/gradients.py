"""The gradient all-reduces that DDP and FSDP do not do, and the global gradient norm."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from retro.parallel.collectives import all_reduce_among, raw_all_reduce
from retro.parallel.groups import Group, Groups
from retro.parallel.sharding import local, owned_parameter_names, shardings_of, tied_ranks

_BUCKET_BYTES = 2**26


def local_gradients(model: nn.Module) -> dict[str, Tensor]:
    """Return this rank's parts of the gradients, by name. They can be changed in place."""
    return {name: local(x.grad) for name, x in model.named_parameters() if x.grad is not None}


def finalize_model_grads(model: nn.Module, groups: Groups) -> None:
    """Sum the partial gradients that sequence parallelism and tied pipeline stages leave.

    Unlike Megatron's function of this name, it does not reduce over the replicas.
    """
    if groups.sequence.size > 1:
        _all_reduce_sequence_parallel_grads(model, groups)
    if groups.pipeline.size > 1:
        gradients = local_gradients(model)
        for name, ranks in tied_ranks(model).items():
            if name in gradients:
                all_reduce_among(gradients[name], groups.pipeline, ranks)


def average_gradients(model: nn.Module, replicas: Group) -> None:
    """Average the gradients over the `replicas`, but for those that FSDP has averaged."""
    gradients = (x.grad for x in model.parameters() if x.grad is not None)
    _all_reduce((x for x in gradients if not isinstance(x, DTensor)), replicas, replicas.size)


def _all_reduce_sequence_parallel_grads(model: nn.Module, groups: Groups) -> None:
    """All-reduce the gradients of parameters that saw only this rank's part of the sequence.

    Sharded parameters see all of it, and so do those of a module that sets `sees_all_positions`.
    Megatron's counterpart is `_allreduce_non_tensor_model_parallel_grads`.
    """
    complete = set(shardings_of(model))
    for path, module in model.named_modules():
        if getattr(module, "sees_all_positions", False):
            complete.update(name for name, _ in module.named_parameters(path))
    partial = (grad for name, grad in local_gradients(model).items() if name not in complete)
    _all_reduce(partial, groups.sequence)


def _all_reduce(gradients: Iterable[Tensor], group: Group, divisor: int = 1) -> None:
    """Replace `gradients` with their sums over the group, divided by `divisor`."""
    if group.size == 1:
        return
    for bucket in _buckets(gradients):
        flat = raw_all_reduce(torch.cat([x.flatten() for x in bucket]).div_(divisor), group)
        for grad, reduced in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
            grad.copy_(reduced.view_as(grad))


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket, size = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        size += tensor.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def gradient_norm(model: nn.Module, groups: Groups) -> Tensor:
    """Return the gradients' norm over all shards and stages, with each parameter counted once.

    Megatron's counterpart is `get_grad_norm_fp32`.
    """
    names = owned_parameter_names(model, groups)
    grads = [grad for name, grad in local_gradients(model).items() if name in names]
    device = next(model.parameters()).device
    square = torch.nn.utils.get_total_norm(grads).to(device, torch.float32).square()
    for group in (groups.tensor, groups.pipeline, groups.weights):
        square = raw_all_reduce(square, group)
    return square.sqrt()


def clip_gradients(model: nn.Module, norm: Tensor, limit: float) -> None:
    """Scale the gradients down, if their global `norm` is above `limit`."""
    if gradients := list(local_gradients(model).values()):
        torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1.0))

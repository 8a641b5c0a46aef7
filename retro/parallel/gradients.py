"""The gradient all-reduces that data parallelism does not do, and the global gradient norm."""

import torch
from torch import Tensor, nn

from retro.parallel.collectives import all_reduce_among, raw_all_reduce
from retro.parallel.groups import Groups
from retro.parallel.sharding import owned_parameter_names, shardings_of, tied_stages


def _gradients(model: nn.Module) -> dict[str, Tensor]:
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def finalize_model_grads(model: nn.Module, groups: Groups) -> None:
    """Sum the partial gradients that sequence parallelism and tied pipeline stages leave.

    Unlike Megatron's function of this name, it leaves the data-parallel reduction to DDP.
    """
    if groups.sequence.size > 1:
        _all_reduce_sequence_parallel_grads(model, groups)
    if groups.pipeline.size > 1:
        gradients = _gradients(model)
        for name, stages in tied_stages(model).items():
            if name in gradients:
                all_reduce_among(gradients[name], groups.pipeline, stages)


def _all_reduce_sequence_parallel_grads(model: nn.Module, groups: Groups) -> None:
    """All-reduce the gradients of parameters that saw only this rank's part of the sequence.

    Sharded parameters see all of it, and so do those of a module that sets `sees_all_positions`.
    Megatron's counterpart is `_allreduce_non_tensor_model_parallel_grads`.
    """
    complete = set(shardings_of(model))
    for path, module in model.named_modules():
        if getattr(module, "sees_all_positions", False):
            complete.update(name for name, _ in module.named_parameters(path))
    partial = [grad for name, grad in _gradients(model).items() if name not in complete]
    if not partial:
        return
    flat = raw_all_reduce(torch.cat([grad.flatten() for grad in partial]), groups.sequence)
    for grad, reduced in zip(partial, flat.split([x.numel() for x in partial]), strict=True):
        grad.copy_(reduced.view_as(grad))


def gradient_norm(model: nn.Module, groups: Groups) -> Tensor:
    """Return the gradients' norm over all shards and stages, with each parameter counted once.

    Megatron's counterpart is `get_grad_norm_fp32`.
    """
    names = owned_parameter_names(model, groups)
    grads = [grad for name, grad in _gradients(model).items() if name in names]
    device = next(model.parameters()).device
    square = torch.nn.utils.get_total_norm(grads).to(device, torch.float32).square()
    return raw_all_reduce(raw_all_reduce(square, groups.tensor), groups.pipeline).sqrt()

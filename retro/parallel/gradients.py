"""The sums that complete a step's gradients, beyond the one over replicas, and their norm."""

import torch
from torch import Tensor, nn

from retro.parallel.collectives import all_reduce_among, raw_all_reduce
from retro.parallel.groups import Groups
from retro.parallel.sharding import own_names, shardings_of, tied_stages


def _gradients(model: nn.Module) -> dict[str, Tensor]:
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def complete_gradients(model: nn.Module, groups: Groups) -> None:
    """Sum the gradients of parameters that saw only some positions, or one of several uses."""
    if groups.sequence.size > 1:
        _sum_over_positions(model, groups)
    if groups.pipeline.size > 1:
        gradients = _gradients(model)
        for name, stages in tied_stages(model).items():
            if name in gradients:
                all_reduce_among(gradients[name], groups.pipeline, stages)


def _sum_over_positions(model: nn.Module, groups: Groups) -> None:
    """Sharded parameters see all positions, as do those of a module with `sees_all_positions`."""
    whole = shardings_of(model).keys() | {
        name
        for path, module in model.named_modules()
        if getattr(module, "sees_all_positions", False)
        for name, _ in module.named_parameters(path)
    }
    if partial := [grad for name, grad in _gradients(model).items() if name not in whole]:
        total = raw_all_reduce(torch.cat([grad.flatten() for grad in partial]), groups.sequence)
        for grad, part in zip(partial, total.split([x.numel() for x in partial]), strict=True):
            grad.copy_(part.view_as(grad))


def gradient_norm(model: nn.Module, groups: Groups) -> Tensor:
    """The norm over all shards and stages, with each parameter counted once."""
    names = own_names(model, groups)
    own = [grad for name, grad in _gradients(model).items() if name in names]
    device = next(model.parameters()).device
    square = torch.nn.utils.get_total_norm(own).to(device, torch.float32).square()
    return raw_all_reduce(raw_all_reduce(square, groups.tensor), groups.pipeline).sqrt()

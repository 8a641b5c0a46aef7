"""Lightning's own `.ckpt` files, which hold unsharded tensors so that any layout can load them."""

import itertools
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from retro.model.loading import meta_model
from retro.model.retro import RetroModel
from retro.parallel.collectives import all_gather_object, gather_objects
from retro.parallel.groups import Groups
from retro.parallel.sharding import NamedTensors, gather_tensors, shard_tensors
from retro.training.optimizer import named_state


def gather_checkpoint(checkpoint: dict[str, Any], module: nn.Module, model: RetroModel) -> None:
    """Gather a checkpoint of `module` on the first rank, which is the one that writes it."""
    groups = model.groups
    weights = checkpoint["state_dict"].items() if groups.is_first_copy else ()
    checkpoint["state_dict"] = dict(gather_tensors(module, groups, weights))
    for optimizer in checkpoint.get("optimizer_states", []):
        tensors = gather_tensors(module, groups, named_state(optimizer))
        if groups.tensor.rank == groups.pipeline.rank == 0:
            tensors = gather_objects(tensors, groups.replicas)
        states = _by_parameter(tensors)
        _refill(optimizer, _names_on_all_stages(optimizer, model), states)


def shard_checkpoint(checkpoint: dict[str, Any], module: nn.Module, groups: Groups) -> None:
    """Cut a gathered checkpoint down to what this rank's `module` holds."""
    local_names = module.state_dict().keys()

    def is_held(name: str) -> bool:
        return groups.pipeline.size == 1 or name in local_names

    weights = ((name, x) for name, x in checkpoint["state_dict"].items() if is_held(name))
    checkpoint["state_dict"] = dict(shard_tensors(module, weights))
    for optimizer in checkpoint.get("optimizer_states", []):
        states = _by_parameter(shard_tensors(module, named_state(optimizer)))
        held = [list(filter(is_held, group["param_names"])) for group in optimizer["param_groups"]]
        _refill(optimizer, held, states)


def _by_parameter(tensors: NamedTensors) -> dict[str, dict[str, Tensor]]:
    """Group an optimizer's tensors, which are named `name/kind`, by name and then by kind."""
    states: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors:
        name, kind = key.split("/")
        states[name][kind] = tensor
    return states


def _names_on_all_stages(optimizer: dict[str, Any], model: RetroModel) -> list[list[str]]:
    """Return each parameter group's names over all stages, in the order of an unsplit model."""
    local_names = [group["param_names"] for group in optimizer["param_groups"]]
    if model.groups.pipeline.size == 1:
        return local_names
    parameters = meta_model(model.config, Groups()).named_parameters("model")
    order = {name: index for index, (name, _) in enumerate(parameters)}
    return [
        sorted(dict.fromkeys(itertools.chain(*names)), key=lambda x: order.get(x, len(order)))
        for names in zip(*all_gather_object(local_names, model.groups.pipeline), strict=True)
    ]


def _refill(
    optimizer: dict[str, Any], names: list[list[str]], states: dict[str, dict[str, Tensor]]
) -> None:
    """Rewrite the state dict `optimizer`, so that its groups have the parameters `names`."""
    indexes = {name: index for index, name in enumerate(itertools.chain(*names))}
    optimizer["state"] = {indexes[name]: states[name] for name in indexes if name in states}
    optimizer["param_groups"] = [
        {**group, "param_names": members, "params": [indexes[name] for name in members]}
        for group, members in zip(optimizer["param_groups"], names, strict=True)
    ]

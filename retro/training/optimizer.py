"""AdamW, alone or sharded over replicas, and its state by parameter name."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from retro.config import OptimizerConfig, RetroConfig
from retro.config.mup import describe_base
from retro.model.lora import is_lora
from retro.model.retrofit import is_base
from retro.model.weights import is_matrix
from retro.parallel.groups import Group
from retro.training.apex import fused_adam
from retro.training.mup import fan_in_growths, possible_growths

log = logging.getLogger(__name__)

_EPSILON = 1e-8  # the default of both PyTorch and Apex


class ShardedAdamW(ZeroRedundancyOptimizer):
    """ZeRO stage 1: each replica updates its own share of the parameters, and sends them round.

    Its state dict has an ordinary optimizer's form, with state for the `held` parameters alone.
    """

    def __init__(
        self, groups: list[dict[str, Any]], kind: type[Optimizer], replicas: Group, **options: Any
    ) -> None:
        super().__init__(groups, kind, replicas.handle, parameters_as_bucket_view=True, **options)
        self.held = {x for group in self.optim.param_groups for x in group["params"]}
        self.state = self.optim.state

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        # The closure may set the learning rate, which the parent would read too early.
        with torch.enable_grad():
            loss = closure() if closure else None
        super().step(**options)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return Optimizer.state_dict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        parameters = [x for group in self.param_groups for x in group["params"]]
        stored = state_dict["state"].items()
        state = {index: moments for index, moments in stored if parameters[index] in self.held}
        Optimizer.load_state_dict(self, {**state_dict, "state": state})
        self.optim.state = self.state


def make_optimizer(
    module: nn.Module, model: RetroConfig, settings: OptimizerConfig, replicas: Group, fused: bool
) -> Optimizer:
    """Build the optimizer of `module`, with its state sharded over any `replicas`."""
    if model.mup_base_width not in (None, model.hidden_size) and Group.world().rank == 0:
        log.info("Scaling from a base model with %s; set any that is wrong", describe_base(model))
    options: dict[str, Any] = {
        "lr": settings.lr,
        "betas": (settings.beta1, settings.beta2),
        "weight_decay": settings.weight_decay,
        "eps": _EPSILON / model.growth.hidden,  # as the gradients shrink with the width
    }
    kind: type[Optimizer]
    if settings.apex:
        kind, options["adam_w_mode"] = fused_adam(), True
    else:
        kind, options["fused"] = torch.optim.AdamW, fused
    groups = parameter_groups(module, model, settings)
    has_parameters = any(group["params"] for group in groups)  # a frozen stage has none
    if replicas.size > 1 and has_parameters:
        return ShardedAdamW(groups, kind, replicas, **options)
    return kind(groups, **options)


def parameter_groups(
    module: nn.Module, model: RetroConfig, settings: OptimizerConfig
) -> list[dict[str, Any]]:
    """Return two groups: the matrices, which decay, and all other parameters.

    A base with its own learning rate has two more such groups. A frozen base is left out, and its
    low-rank updates have one group, and do not decay. Under `mup_base_width`, those groups are
    repeated for each `growth` of a fan-in. Some may be empty, so that every rank has the same ones.
    """

    def new_group(**options: Any) -> dict[str, Any]:
        return {"params": [], "param_names": [], **options}

    # The keys say what part of the model a parameter is of, whether it decays, and its growth.
    groups = {("rest", True, 1.0): new_group(), ("rest", False, 1.0): new_group(weight_decay=0.0)}
    if model.lora_rank:
        groups["lora", False, 1.0] = new_group(weight_decay=0.0, is_lora=True)
    elif settings.base_lr:
        groups["base", True, 1.0] = new_group(is_base=True)
        groups["base", False, 1.0] = new_group(weight_decay=0.0, is_base=True)
    for (part, decays, _), group in list(groups.items()):
        if decays or part == "lora":
            for growth in possible_growths(model):
                groups.setdefault((part, decays, growth), _slowed(group, settings, growth))

    growths = fan_in_growths(module)
    for name, parameter in module.named_parameters():
        if is_lora(name):
            part = "lora"
        elif is_base(name) and settings.freezes_base(model):
            continue
        elif is_base(name) and settings.base_lr:
            part = "base"
        else:
            part = "rest"
        group = groups[part, is_matrix(name, parameter), growths.get(name, 1.0)]
        group["params"].append(parameter)
        group["param_names"].append(name)
    return list(groups.values())


def _slowed(group: dict[str, Any], settings: OptimizerConfig, growth: float) -> dict[str, Any]:
    """Return an empty group like `group`, which learns `growth` times slower and decays as fast."""
    decay = group.get("weight_decay", settings.weight_decay) * growth  # AdamW multiplies it by `lr`
    options = {"growth": growth, "lr": settings.lr / growth, "weight_decay": decay}
    return group | options | {"params": [], "param_names": []}


def set_learning_rates(optimizer: Optimizer, settings: OptimizerConfig, factor: float) -> None:
    """Give each group `factor` times its peak rate: `lr`, `base_lr` or `lora_lr`, over `growth`."""
    for group in optimizer.param_groups:
        if group.get("is_lora"):
            peak = settings.lora_lr
        elif group.get("is_base"):
            peak = settings.base_lr or 0
        else:
            peak = settings.lr
        group["lr"] = peak * factor / group.get("growth", 1)


def holds_state(optimizer: Optimizer, parameter: Tensor) -> bool:
    """Return whether this replica is the one that updates `parameter`."""
    return not isinstance(optimizer, ShardedAdamW) or parameter in optimizer.held


def parameter_names(state_dict: dict[str, Any]) -> list[str]:
    """Return the name of each parameter in an optimizer's state dict, by its index there."""
    return [name for group in state_dict["param_groups"] for name in group["param_names"]]


def named_state(state_dict: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yield an optimizer's tensors as `name/kind`. Moments are sharded like their parameters."""
    names = parameter_names(state_dict)
    for index, state in sorted(state_dict["state"].items()):
        for kind in sorted(state):
            yield f"{names[index]}/{kind}", state[kind]

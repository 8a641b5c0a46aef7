"""The optimizer, and its state by parameter name."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from retro.config import OptimizerConfig
from retro.model.retrofit import serves_retrieval
from retro.parallel.groups import Group
from retro.training.apex import fused_adam


class ShardedAdamW(ZeroRedundancyOptimizer):
    """Each replica updates the parameters that it has `held`, and sends them to the others.

    Its state dict has an ordinary optimizer's form, with state for those parameters alone.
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
        state = {i: x for i, x in state_dict["state"].items() if parameters[i] in self.held}
        Optimizer.load_state_dict(self, {**state_dict, "state": state})
        self.optim.state = self.state


def parameter_groups(module: nn.Module, settings: OptimizerConfig) -> list[dict[str, Any]]:
    """The matrices, which decay, and the rest; then the same for a base with a rate of its own."""
    kinds: list[dict[str, Any]] = [{}, {"weight_decay": 0.0}]
    kinds += [{**kind, "is_base": True} for kind in kinds] if settings.base_lr else []
    groups = [{"params": [], "param_names": [], **kind} for kind in kinds]
    for name, parameter in module.named_parameters():
        is_base = settings.base_lr is not None and not serves_retrieval(name)
        if not (is_base and settings.freezes_base):
            is_matrix = parameter.ndim == 2 and name.endswith(("weight", "projection"))
            group = groups[2 * is_base + (not is_matrix)]
            group["params"].append(parameter)
            group["param_names"].append(name)
    return groups


def make_optimizer(
    module: nn.Module, settings: OptimizerConfig, replicas: Group, fused: bool
) -> torch.optim.Optimizer:
    options: dict[str, Any] = {
        "lr": settings.lr,
        "betas": (settings.beta1, settings.beta2),
        "weight_decay": settings.weight_decay,
        **({"adam_w_mode": True} if settings.apex else {"fused": fused}),
    }
    kind = fused_adam() if settings.apex else torch.optim.AdamW
    groups = parameter_groups(module, settings)
    if replicas.size == 1 or not any(group["params"] for group in groups):  # as in a frozen stage
        return kind(groups, **options)

    from retro.training.optimizer import ShardedAdamW  # which is slow to import

    return ShardedAdamW(groups, kind, replicas, **options)


def holds_state(optimizer: torch.optim.Optimizer, parameter: Tensor) -> bool:
    return not is_sharded(optimizer) or parameter in optimizer.held  # type: ignore[attr-defined]


def is_sharded(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer, "held")


def parameter_names(state_dict: dict[str, Any]) -> list[str]:
    """The name of each parameter in an optimizer's state dict, by its index there."""
    return [name for group in state_dict["param_groups"] for name in group["param_names"]]


def named_state(state_dict: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """An optimizer's tensors as `name/kind`. Moments are sharded like their parameters."""
    names = parameter_names(state_dict)
    for index, state in sorted(state_dict["state"].items()):
        for kind in sorted(state):
            yield f"{names[index]}/{kind}", state[kind]

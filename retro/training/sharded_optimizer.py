"""AdamW whose state is dealt out to the replicas of a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from retro.parallel.groups import Group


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

"""Muon (Jordan et al., 2024): a layer's matrix steps along its orthogonalised momentum."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from retro.parallel.sharding import Sharding

_MOMENTUM = 0.95
_ITERATIONS = 5
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # odd, and takes singular values to about 1 quickly
_ADAMW_STEP_SIZE = 0.2  # as a root mean square, so that one rate suits both (Liu et al., 2025)


def orthogonalised(matrix: Tensor) -> Tensor:
    """[rows, columns], with the same singular vectors and with singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    first, third, fifth = _POLYNOMIAL
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first)
    return x


def with_muon(kind: type[Optimizer], shardings: Mapping[Tensor, Sharding]) -> type[Optimizer]:
    """An optimizer that leaves to `kind` the groups that are not marked `muon`."""
    return type("Muon", (_MuonSteps, kind), {"shardings": shardings})


class _MuonSteps(Optimizer):
    shardings: Mapping[Tensor, Sharding]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            for matrix in group["params"] if group.get("muon") else ():
                if matrix.grad is not None:
                    self._update(matrix, matrix.grad, group["lr"], group["weight_decay"])
        return loss

    @torch.no_grad()
    def _update(self, matrix: Tensor, gradient: Tensor, lr: float, weight_decay: float) -> None:
        state = self.state[matrix]
        if not state:  # under AdamW's names, as it loads all the state
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(matrix))
        state["step"] += 1
        ahead = gradient.lerp(state["exp_avg"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
        sharding = self.shardings.get(matrix)
        whole = orthogonalised(sharding.gather(ahead) if sharding else ahead)
        size = _ADAMW_STEP_SIZE * max(whole.shape) ** 0.5
        matrix.mul_(1 - lr * weight_decay)
        matrix.add_(sharding.shard(whole) if sharding else whole, alpha=-lr * size)

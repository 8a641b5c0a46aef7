"""What retro uses of NVIDIA Apex, for the CPU, with its signatures, its state and its habits."""

import sys
from collections import Counter
from types import ModuleType

import torch
from torch import nn

calls = Counter()


class FusedAdam(torch.optim.Optimizer):
    def __init__(
        self,
        params,
        lr=1e-3,
        bias_correction=True,
        betas=(0.9, 0.999),
        eps=1e-8,
        adam_w_mode=True,
        weight_decay=0.0,
    ):
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, options | {"bias_correction": bias_correction})
        self.adam_w_mode = adam_w_mode
        self.param_groups_master = [[None] * len(group["params"]) for group in self.param_groups]

    def zero_grad(self):
        super().zero_grad(set_to_none=True)

    def step(self, closure=None):
        calls["FusedAdam"] += 1
        loss = closure() if closure else None
        for group, masters in zip(self.param_groups, self.param_groups_master, strict=False):
            if group["params"]:
                group["step"] = group.get("step", 0) + 1
            for x, _ in zip(group["params"], masters, strict=False):
                if x.grad is not None:
                    if not self.state[x]:
                        self.state[x] = {k: torch.zeros_like(x) for k in ("exp_avg", "exp_avg_sq")}
                    state = self.state[x]
                    self._update(group, x.data, x.grad, state["exp_avg"], state["exp_avg_sq"])
        return loss

    def _update(self, group, x, grad, mean, square):
        assert all(t.is_contiguous() and t.dtype == torch.float32 for t in (x, grad, mean, square))
        decay, (beta1, beta2) = group["weight_decay"] * x, group["betas"]
        if not self.adam_w_mode:
            grad, decay = grad + decay, 0
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad.square(), 1 - beta2)
        if group["bias_correction"]:
            mean, square = (
                mean / (1 - beta1 ** group["step"]),
                square / (1 - beta2 ** group["step"]),
            )
        x -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + decay)


class FusedRMSNorm(nn.Module):
    def __init__(self, normalized_shape, eps=1e-5):
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(normalized_shape))

    def forward(self, input):
        calls["FusedRMSNorm"] += 1
        x, weight = _as_the_kernel_takes(input, self.weight)
        return nn.functional.rms_norm(x, weight.shape, weight, self.eps)


class FusedLayerNorm(nn.Module):
    def __init__(self, normalized_shape, eps=1e-5):
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(normalized_shape))
        self.bias = nn.Parameter(torch.zeros(normalized_shape))

    def forward(self, input):
        calls["FusedLayerNorm"] += 1
        x, weight, bias = _as_the_kernel_takes(input, self.weight, self.bias)
        return nn.functional.layer_norm(x, weight.shape, weight, bias, self.eps)


def _as_the_kernel_takes(*tensors):
    if torch.is_autocast_enabled("cpu"):
        return [x.to(torch.get_autocast_dtype("cpu")) for x in tensors]
    assert len({x.dtype for x in tensors}) == 1
    return tensors


def install(patch):
    """Stand in for Apex for as long as `patch`, a `pytest.MonkeyPatch`, lasts."""
    calls.clear()
    for name in ("apex", "amp_C", "fused_layer_norm_cuda"):
        patch.setitem(sys.modules, name, ModuleType(name))
    for name in ("apex.optimizers", "apex.normalization"):
        patch.setitem(sys.modules, name, sys.modules[__name__])
    patch.setattr("retro.training.apex.DEVICE_TYPE", "cpu")

"""The feed-forward layer."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from retro.config import RetroConfig
from retro.model.weights import input_weight, output_weight
from retro.parallel.groups import Groups
from retro.parallel.layers import ColumnLinear, RowLinear
from retro.parallel.norm import ShardedNorm

_tanh_gelu = partial(F.gelu, approximate="tanh")


def _squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": _tanh_gelu,
    "squared_relu": _squared_relu,
    "geglu": F.gelu,
    "geglu_tanh": _tanh_gelu,
    "reglu": F.relu,
    "swiglu": F.silu,
}


class FeedForward(nn.Module):
    def __init__(self, config: RetroConfig, groups: Groups) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[config.activation]

        def widening() -> ColumnLinear:
            weight = input_weight(config, config.ffn_width, config.hidden_size)
            return ColumnLinear(weight, config.bias, groups)

        self.gate = widening() if config.is_gated else None
        self.up = widening()
        self.norm: nn.Module = nn.Identity()
        if config.norm_placement == "normformer":
            channels, centred = self.up.shardings["weight"], config.norm == "layernorm"
            self.norm = ShardedNorm(channels, config.ffn_norm_groups, config.norm_epsilon, centred)
        self.output = RowLinear(output_weight(config, config.ffn_width), config.bias, groups)

    def forward(self, x: Tensor) -> Tensor:
        """[..., hidden] -> [..., hidden]"""
        gate, up = self.widen(x)
        inner = self.activation(up) if gate is None else self.activation(gate) * up
        return self.output(self.norm(inner))

    def widen(self, x: Tensor) -> tuple[Tensor | None, Tensor]:
        return self.gate(x) if self.gate else None, self.up(x)

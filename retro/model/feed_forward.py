"""The feed-forward layer."""

from torch import Tensor, nn

from retro.config import LayerSpec, RetroConfig
from retro.model.weights import input_weight, output_weight
from retro.ops.backends import backend_for
from retro.parallel.groups import Groups
from retro.parallel.layers import ColumnLinear, RowLinear
from retro.parallel.norm import ShardedNorm

_UNGATED = {"geglu": "gelu", "geglu_tanh": "gelu_tanh", "reglu": "relu", "swiglu": "silu"}


class FeedForward(nn.Module):
    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__()
        self.activation = _UNGATED.get(config.activation, config.activation)

        def widening() -> ColumnLinear:
            weight = input_weight(config, spec.ffn_size, spec.hidden_size)
            return ColumnLinear(weight, config.bias, groups)

        self.gate = widening() if config.is_gated else None
        self.up = widening()
        self.norm: nn.Module = nn.Identity()
        if config.norm_placement == "normformer":
            channels, centred = self.up.shardings["weight"], config.norm == "layernorm"
            self.norm = ShardedNorm(channels, config.ffn_norm_groups, config.norm_epsilon, centred)
        self.output = RowLinear(output_weight(config, spec, spec.ffn_size), config.bias, groups)

    def forward(self, x: Tensor) -> Tensor:
        """[..., hidden] -> [..., hidden]"""
        gate, up = self.widen(x)
        inputs = (up,) if gate is None else (gate, up)
        inner = backend_for(up, self.training).activate(self.activation, *inputs)
        return self.output(self.norm(inner))

    def widen(self, x: Tensor) -> tuple[Tensor | None, Tensor]:
        return self.gate(x) if self.gate else None, self.up(x)

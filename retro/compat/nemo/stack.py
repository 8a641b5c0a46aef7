"""What the encoder and the decoder share: their constructor, and a joined feed-forward layer."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from retro.compat.nemo.basics import InitMethod, LayerType, RotaryEmbedding
from retro.compat.nemo.options import LAYER, RECOMPUTING, honoured, takes_config
from retro.compat.nemo.steps import Progress
from retro.compat.nemo.view import View
from retro.config import LayerSpec, RetroConfig
from retro.errors import require
from retro.model.layers import FeedForward
from retro.model.transformer import TransformerLayer
from retro.parallel.groups import Groups
from retro.parallel.layers import ColumnLinear
from retro.parallel.sharding import Sharding
from retro.pretrained.nemo import NemoOptions


class StackView(View, ABC):
    """A stack of layers, built from NeMo's arguments and shown under NeMo's names."""

    _LAYER_TYPES: ClassVar[tuple[LayerType, ...]]

    @takes_config
    def __init__(
        self,
        init_method: InitMethod,
        output_layer_init_method: InitMethod,
        hidden_size: int,
        ffn_hidden_size: int,
        num_layers: int,
        num_attention_heads: int,
        *,
        layer_type: Any = (),
        pre_process: bool = True,
        post_process: bool = True,
        bias_activation_fusion: bool = True,
        turn_off_rop: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        options = honoured(options, [*LAYER, *RECOMPUTING])
        method, granularity, _ = (options.pop(name, None) for name in RECOMPUTING)
        self.layer_type = self._layer_types(layer_type, num_layers)
        self.pre_process, self.post_process = pre_process, post_process
        nemo = NemoOptions(
            hidden_size=hidden_size,
            ffn_hidden_size=ffn_hidden_size,
            num_attention_heads=num_attention_heads,
            bias_gelu_fusion=bias_activation_fusion,
            **options,
        )
        # A stack is given masks and no ids, so it takes a mask's zeros for the pad id.
        fields = {"pad_id": 0, "activation_checkpointing": bool(method or granularity)}
        if turn_off_rop:
            fields["rotary_size"] = 0
        self.config = nemo.native(**fields, **self._depth())
        self.chunk_size = self.config.chunk_size
        with torch.device("meta"):
            native, names = self._build(nemo.joins_gate)
            for layer in native.modules():
                if nemo.joins_gate and isinstance(layer, TransformerLayer):
                    layer.feed_forward = _JoinedFeedForward(self.config, layer.spec, self.groups)
        self.show(native, names)
        self.initialize(init_method, output_layer_init_method)
        if not turn_off_rop:
            self.rotary_pos_emb = RotaryEmbedding(self.config.rotary_width)
        self.progress = Progress()

    def _layer_types(self, given: Any, count: int) -> list[LayerType]:
        """Return one `LayerType` for each layer, from a single one or a list."""
        if not hasattr(given, "__len__"):
            given = [given] * count
        names = [getattr(x, "name", x) for x in given]
        known = [kind.name for kind in self._LAYER_TYPES]
        require(
            len(names) == count and all(name in known for name in names),
            f"layer_type is {names}; give one LayerType for each of the {count} layers, from "
            f"{', '.join(known)}",
        )
        return [LayerType[name] for name in names]

    @abstractmethod
    def _depth(self) -> dict[str, Any]:
        """Return the fields of the config that describe this stack's layers."""

    @abstractmethod
    def _build(self, joins_gate: bool) -> tuple[nn.Module, dict[str, str]]:
        """Build the native module, and the map from NeMo's names to its layers."""


class _Halves(Sharding):
    """The sharding of two equal tensors that are joined: a rank holds its share of each."""

    @property
    def _half(self) -> Sharding:
        return Sharding(self.group, self.size // 2)

    def shard(self, whole: Tensor) -> Tensor:
        return torch.cat([self._half.shard(half) for half in whole.chunk(2)])

    def gather(self, shard: Tensor) -> Tensor:
        return torch.cat([self._half.gather(half) for half in shard.chunk(2)])


class _JoinedFeedForward(FeedForward):
    """The MLP of the `fast-` activations: one parameter holds the gate and what it multiplies."""

    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__(config, spec, groups)
        weight = torch.empty(2 * spec.ffn_size, spec.hidden_size)
        self.gate, self.up = None, ColumnLinear(weight, config.bias, groups, unit=2)
        self.up.shardings = dict.fromkeys(self.up.shardings, _Halves(groups.tensor, len(weight)))

    def activation_inputs(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.up(x).chunk(2, dim=-1))

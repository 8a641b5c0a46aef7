"""The description of one layer."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """What can differ between the layers of a model. `RetroConfig` holds what they all share."""

    index: int  # in its stack, which is the decoder or the encoder
    stack_depth: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    window: int | None  # the sliding window of self-attention
    parallel_residual: bool
    cross_attention: Literal["chunked", "match", "encoder"] | None
    cross_attention_gate: bool

    @property
    def queries_per_key(self) -> int:
        return self.num_heads // self.kv_heads

    @property
    def attention_scale(self) -> float:
        return self.head_size**-0.5

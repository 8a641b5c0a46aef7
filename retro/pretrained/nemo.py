"""Translating NeMo's options into a `RetroConfig`, and its modules' names into ours."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from retro.config import RetroConfig
from retro.config.settings import Settings
from retro.errors import require
from retro.ops.rotary import rotary_angles

ROTARY_BASE = 10000
_MAX_ROTARY_WIDTH = 32
_NORM_PLACEMENTS = {"pre_ln": "pre", "post_ln": "post", "normformer": "normformer"}
_FUSION = "bias_gelu_fusion (on a stack, bias_activation_fusion)"


@dataclass(frozen=True, kw_only=True)
class NemoOptions(Settings):
    """The options that decide what is computed, with NeMo's names and defaults."""

    hidden_size: int
    num_attention_heads: int
    ffn_hidden_size: int | None = None
    kv_channels: int | None = None
    chunk_size: int = 64
    enc_num_layers: int = 4
    dec_num_layers: int = 6
    enc_cross_attention: tuple[int, ...] = (3,)
    dec_cross_attention: tuple[int, ...] = (3, 5)
    add_position_embedding: bool = False
    max_position_embeddings: int | None = None
    normalization: Literal["layernorm", "rmsnorm"] = "layernorm"
    layernorm_epsilon: float = 1e-5
    transformer_block_type: Literal["pre_ln", "post_ln", "normformer"] = "pre_ln"
    activation: Literal[
        "gelu",
        "geglu",
        "swiglu",
        "reglu",
        "squared-relu",
        "fast-geglu",
        "fast-swiglu",
        "fast-reglu",
    ] = "gelu"
    bias_gelu_fusion: bool = True
    bias_dropout_add_fusion: bool = True
    openai_gelu: bool = False
    onnx_safe: bool = False
    bias: bool = True
    version: int = 1
    megatron_lm_compatible: bool = False
    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    init_method_std: float = 0.02

    def _option(self, name: str) -> str:
        return name  # a key of NeMo's config, which no command has an option for

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_least(1, "hidden_size", "num_attention_heads", "kv_channels", "version")
        self._check_fraction("hidden_dropout", "attention_dropout")
        self._check(
            "hidden_size",
            self.kv_channels or self.hidden_size % self.num_attention_heads == 0,
            f"a multiple of num_attention_heads ({self.num_attention_heads}), or set kv_channels",
        )
        self._check(
            "kv_channels" if self.kv_channels else "hidden_size",
            self.megatron_lm_compatible or min(self._head_size, _MAX_ROTARY_WIDTH) % 2 == 0,
            "such that heads have an even size, as rotary positions turn pairs",
        )
        self._check(
            "max_position_embeddings",
            not self.add_position_embedding
            or (self.max_position_embeddings or 0) >= 2 * self.chunk_size,
            f"at least a neighbour's length, {2 * self.chunk_size}, with add_position_embedding",
        )
        has_positions = self.add_position_embedding or not self.megatron_lm_compatible
        self._check("add_position_embedding", has_positions, "true with megatron_lm_compatible")
        self._check(
            "onnx_safe",
            not self.onnx_safe or self.activation.endswith(("gelu", "geglu")),
            f"false, as it would put GELU in the place of {self.activation}",
        )
        # NeMo rejects these, so there is no telling which variant they would mean.
        require(
            not (self.bias_gelu_fusion and self.activation in ("swiglu", "reglu")),
            f"activation {self.activation} has no fused form; turn {_FUSION} off",
        )
        require(
            self.bias or not (self.bias_gelu_fusion or self.bias_dropout_add_fusion),
            f"bias is false, so none can be fused; turn off bias_dropout_add_fusion and {_FUSION}",
        )

    @property
    def joins_gate(self) -> bool:
        """Whether `dense_h_to_4h` holds the gate's rows and then those that it multiplies."""
        return self.activation.startswith("fast-")

    @property
    def _head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def _native_activation(self) -> str:
        name = self.activation.removeprefix("fast-").replace("-", "_")
        if self.bias_gelu_fusion and name in ("gelu", "geglu"):
            return f"{name}_tanh"  # the approximation that the fused kernels use
        if self.openai_gelu and not self.bias_gelu_fusion:
            return "geglu_tanh" if "glu" in name else "gelu_tanh"
        return name

    def native(self, **others: Any) -> RetroConfig:
        """Return the same model as a `RetroConfig`, with `others` as further fields."""
        head_size, is_megatron = self._head_size, self.megatron_lm_compatible
        positions = self.max_position_embeddings if self.add_position_embedding else 0
        fields = {
            "hidden_size": self.hidden_size,
            "num_layers": self.dec_num_layers,
            "num_heads": self.num_attention_heads,
            "head_size": head_size,
            "ffn_hidden_size": self.ffn_hidden_size,
            "norm": self.normalization,
            "norm_epsilon": self.layernorm_epsilon,
            "norm_placement": _NORM_PLACEMENTS[self.transformer_block_type],
            "activation": self._native_activation,
            "bias": self.bias,
            "output_bias": True,
            "rotary_size": 0 if is_megatron else min(head_size, _MAX_ROTARY_WIDTH),
            "rotary_base": ROTARY_BASE,
            "learned_positions": positions,
            "sequence_length": self.max_position_embeddings or RetroConfig.sequence_length,
            "eos_separates_documents": not is_megatron,
            "chunk_size": self.chunk_size,
            "cross_attention_layers": _existing(self.dec_cross_attention, self.dec_num_layers),
            "encoder_num_layers": self.enc_num_layers,
            "encoder_cross_attention_layers": _existing(
                self.enc_cross_attention, self.enc_num_layers
            ),
            "encoder_final_norm": not is_megatron,
            "align_continuation": self.version > 1,
            "cross_attention_bias_everywhere": True,
            "dropout": self.hidden_dropout,
            "attention_dropout": self.attention_dropout,
            "init_std": self.init_method_std,
        }
        return RetroConfig.from_dict(fields | others)


def _existing(layers: Iterable[int], depth: int) -> list[int]:
    """Return those of `layers` that a stack has, as NeMo ignores the rest."""
    return sorted({layer for layer in layers if 0 <= layer < depth})


def first_cross_attention_layer(config: RetroConfig) -> int:
    """Return the decoder layer that NeMo cuts in two, to run the encoder in between."""
    require(
        config.reads_neighbors,
        f"dec_cross_attention names none of the {config.num_layers} layers; give one, from 0",
    )
    return min(config.cross_attention_layers)


def frequencies(width: int, base: float = ROTARY_BASE) -> Tensor:
    """Return the rotary frequencies that NeMo stores as `inv_freq`: [width / 2]."""
    return rotary_angles(torch.ones(()), width, base)


def check_frequencies(name: str, stored: Tensor, exact: Tensor) -> None:
    """Refuse `stored` frequencies that differ from `exact` by more than half precision rounds."""
    require(
        stored.shape == exact.shape and torch.allclose(stored.float().cpu(), exact, 0.01, 1e-7),
        f"{name} holds other rotary frequencies than this model's; check its head size",
    )


def cross_attention_names(theirs: str, ours: str) -> dict[str, str]:
    """Map the projections of NeMo's cross-attention `theirs` to ours, with the prefix `ours`."""
    projections = {"query": "query", "key_value": "key_value", "dense": "output"}
    return {f"{theirs}.{name}": ours + our_name for name, our_name in projections.items()}


def block_names(
    config: RetroConfig,
    cross: Literal["encoder", "chunked"] | None,
    joins_gate: bool,
    half: Literal["first", "second"] | None = None,
) -> dict[str, str]:
    """Map the modules of a NeMo layer to their names in our layer.

    The first `half` is self-attention, and the second is cross-attention and the feed-forward.
    """
    is_post = config.norm_placement == "post"
    is_normformer = config.norm_placement == "normformer"
    first = {
        "input_layernorm": "attention_norm",
        "self_attention.query_key_value": "attention.query_key_value",
        "self_attention.dense": "attention.output",
    }
    second: dict[str, str] = {}
    if is_normformer:
        first["post_attention_normformer_norm"] = "attention_output_norm"
    # NeMo names a norm for the sublayer before it, and we for the one that it serves.
    if is_post:
        second["post_attention_layernorm"] = "feed_forward_norm"
    elif cross:
        first["post_attention_layernorm"] = "cross_norm"
    else:
        first["post_attention_layernorm"] = "feed_forward_norm"
    if cross:
        theirs = "inter_attention"
        if cross == "chunked":
            theirs += ".cross_attention"
        second |= cross_attention_names(theirs, "cross_attention.")
        if is_normformer:
            second["post_inter_attention_normformer_norm"] = "cross_output_norm"
        if is_post:
            second["post_inter_attention_layernorm"] = "cross_norm"
        else:
            second["post_inter_attention_layernorm"] = "feed_forward_norm"
    if config.is_gated and not joins_gate:
        second["mlp.dense_h_to_4h"] = "feed_forward.gate"
        second["mlp.dense_h_to_4h_2"] = "feed_forward.up"
    else:
        second["mlp.dense_h_to_4h"] = "feed_forward.up"
    second["mlp.dense_4h_to_h"] = "feed_forward.output"
    if is_normformer:
        second["mlp.normalization"] = "feed_forward.norm"
    if half == "first":
        return first
    if half == "second":
        return second
    return first | second


def prefixed(theirs: str, ours: str, names: dict[str, str]) -> dict[str, str]:
    """Put each side of `names` below a parent module."""
    return {f"{theirs}.{name}": f"{ours}.{our_name}" for name, our_name in names.items()}


def encoder_names(config: RetroConfig, joins_gate: bool) -> dict[str, str]:
    """Map the modules of NeMo's encoder to their names in an `Encoder`."""
    names: dict[str, str] = {}
    for layer in range(config.encoder_num_layers):
        crosses = layer in (config.encoder_cross_attention_layers or ())
        block = block_names(config, "encoder" if crosses else None, joins_gate)
        names |= prefixed(f"model.layers.{layer}", f"layers.{layer}", block)
    if config.encoder_final_norm and config.norm_placement != "post":
        names["model.final_layernorm"] = "norm"
    return names


def model_names(config: RetroConfig, joins_gate: bool) -> dict[str, str]:
    """Map the modules of NeMo's full model to their names in a `RetroModel`."""
    names = {
        "encoder_embedding.word_embeddings": "embedding",
        "encoder_embedding.position_embeddings": "positions",
        **prefixed("encoder", "encoder", encoder_names(config, joins_gate)),
        "post_decoder.model.final_layernorm": "norm",
        "tokens_head": "head",
    }
    cut = first_cross_attention_layer(config)
    for layer in range(config.num_layers):
        cross: Literal["chunked"] | None = None
        if layer in config.cross_attention_layers:
            cross = "chunked"
        ours = f"layers.{layer}"
        pre_decoder = f"pre_decoder.model.layers.{layer}"
        post_decoder = f"post_decoder.model.layers.{layer - cut}"
        if layer < cut:
            names |= prefixed(pre_decoder, ours, block_names(config, cross, joins_gate))
        elif layer == cut:
            names |= prefixed(pre_decoder, ours, block_names(config, cross, joins_gate, "first"))
            names |= prefixed(post_decoder, ours, block_names(config, cross, joins_gate, "second"))
        else:
            names |= prefixed(post_decoder, ours, block_names(config, cross, joins_gate))
    return names

"""The families of Hugging Face models that map onto our layers.

To add one, add a row to `FAMILIES`. No other code asks which family a model is of.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from retro.config import RetroConfig

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "squared_relu",
}
_GATED_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu",
    "gelu_pytorch_tanh": "geglu_tanh",
    "gelu_new": "geglu_tanh",
    "relu": "reglu",
}
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "tied_head": "tie_word_embeddings",
}


class Translation(NamedTuple):
    """A field of `RetroConfig` that is not simply one of their options."""

    to_ours: Callable[[Any], Any]  # from their config to the field's value
    to_theirs: Callable[[RetroConfig], dict[str, Any]]  # from our config to their options


def _layer_types(config: RetroConfig) -> list[str]:
    windows = (config.layer(index).window for index in range(config.num_layers))
    return ["sliding_attention" if window else "full_attention" for window in windows]


_WINDOW_IF_USED = Translation(
    lambda theirs: theirs.sliding_window,
    lambda ours: {
        "sliding_window": ours.attention_window,
        "use_sliding_window": ours.attention_window is not None,
    },
)
_LAYERS_WITHOUT_WINDOW = Translation(
    lambda theirs: [i for i, kind in enumerate(theirs.layer_types) if kind == "full_attention"],
    lambda ours: {"layer_types": _layer_types(ours)},
)
_LAYERS_WITHOUT_ROTARY = Translation(
    lambda theirs: [i for i in range(theirs.num_hidden_layers) if not theirs.no_rope_layers[i]],
    lambda ours: {
        "no_rope_layers": [int(i not in ours.layers_without_rotary) for i in range(ours.num_layers)]
    },
)
_QUERY_SCALE = Translation(
    lambda theirs: theirs.query_pre_attn_scalar**-0.5,
    lambda ours: {"query_pre_attn_scalar": round(ours.layer(0).attention_scale ** -2)},
)
_ROOT_OF_WIDTH = Translation(lambda theirs: theirs.hidden_size**0.5, lambda ours: {})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How one `model_type` of transformers maps onto `RetroConfig` and our state dict, and back."""

    # The config
    fields: Mapping[str, str | Translation]  # from a field of `RetroConfig` to its option
    constants: Mapping[str, Any]  # fields of `RetroConfig` that are the same for the whole family
    required: Mapping[str, Any]  # options that we support only with this value
    activation: str  # the option that names the activation
    activations: Mapping[str, str]  # from its values to ours
    rotary_base: str = "rope_theta"  # the option for it in published files
    rotary_share: str | None = None  # likewise, if only a share of each head may be rotated
    has_local_rotary: bool = False  # `rope_parameters` has an entry for each type of layer

    # The weights. Each mapping goes from our module's name to theirs. If several of ours name
    # one of theirs, they share out its rows equally.
    body: str  # the prefix of every module but the head, which some files leave out
    older_body: str = ""  # that prefix in files that transformers renames on loading
    modules: Mapping[str, str]  # outside the layers
    layers: str  # the name of their list of layers
    layer_modules: Mapping[str, str | tuple[str, str, str]]  # three are a query, key and value
    head: tuple[str, ...] = ("lm_head",)  # any of these names
    fuses_by_head: bool = True  # False if their one projection has all queries, then keys, values
    is_transposed: bool = False  # a layer's matrices are [in, out]
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)  # ends of names to ignore
    other_parts: tuple[str, ...] = ()  # modules to ignore, such as a vision encoder


_LLAMA = Family(
    fields={
        **_SIZES,
        "num_kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "ffn_hidden_size": "intermediate_size",
        "norm_epsilon": "rms_norm_eps",
        "bias": "mlp_bias",
        "query_key_value_bias": "attention_bias",
        "attention_output_bias": "attention_bias",
    },
    constants={"norm": "rmsnorm"},
    required={"rope_interleaved": False},
    activation="hidden_act",
    activations=_GATED_ACTIVATIONS,
    body="model",
    modules={"embedding": "embed_tokens", "norm": "norm"},
    layers="layers",
    layer_modules={
        "attention_norm": "input_layernorm",
        "attention.query_key_value": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention.output": "self_attn.o_proj",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.gate": "mlp.gate_proj",
        "feed_forward.up": "mlp.up_proj",
        "feed_forward.output": "mlp.down_proj",
    },
)
_WITHOUT_BIASES = {ours: theirs for ours, theirs in _LLAMA.fields.items() if "bias" not in ours}
_ATTENTION_BIASES = dict.fromkeys(
    ("query_key_value_bias", "attention_output_bias"), "attention_bias"
)
_WINDOWS_BY_LAYER = {
    "attention_window": _WINDOW_IF_USED,
    "layers_without_window": _LAYERS_WITHOUT_WINDOW,
}
_QUERY_KEY_NORMS = {
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
}
_OUTPUT_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "feed_forward_output_norm": "post_feedforward_layernorm",
}

_MISTRAL = dataclasses.replace(
    _LLAMA,
    fields={**_WITHOUT_BIASES, "attention_window": "sliding_window"},
    constants={"norm": "rmsnorm", "bias": False},
)
_QWEN2 = dataclasses.replace(
    _LLAMA,
    fields={**_WITHOUT_BIASES, **_WINDOWS_BY_LAYER},
    constants={"norm": "rmsnorm", "bias": False, "query_key_value_bias": True},
)
_QWEN3 = dataclasses.replace(
    _LLAMA,
    fields={**_WITHOUT_BIASES, **_ATTENTION_BIASES, **_WINDOWS_BY_LAYER},
    constants={"norm": "rmsnorm", "bias": False, "query_key_norm": "head"},
    layer_modules={**_LLAMA.layer_modules, **_QUERY_KEY_NORMS},
)
_SMOLLM3 = dataclasses.replace(
    _LLAMA,
    fields={**_LLAMA.fields, **_WINDOWS_BY_LAYER, "layers_without_rotary": _LAYERS_WITHOUT_ROTARY},
)
_PHI3 = dataclasses.replace(
    _MISTRAL,
    rotary_share="partial_rotary_factor",
    layer_modules={
        **_LLAMA.layer_modules,
        "attention.query_key_value": "self_attn.qkv_proj",
        "feed_forward.gate": "mlp.gate_up_proj",
        "feed_forward.up": "mlp.gate_up_proj",
    },
    fuses_by_head=False,
)
_OLMO2 = dataclasses.replace(
    _LLAMA,
    fields={**_WITHOUT_BIASES, **_ATTENTION_BIASES},
    constants={
        "norm": "rmsnorm",
        "bias": False,
        "norm_placement": "output",
        "query_key_norm": "projection",
    },
    layer_modules={
        **{ours: theirs for ours, theirs in _LLAMA.layer_modules.items() if "norm" not in ours},
        **_OUTPUT_NORMS,
        **_QUERY_KEY_NORMS,
    },
)
_GEMMA_FIELDS = {
    **_WITHOUT_BIASES,
    **_ATTENTION_BIASES,
    "attention_window": "sliding_window",
    "layers_without_window": _LAYERS_WITHOUT_WINDOW,
    "attention_scale": _QUERY_SCALE,
    "embedding_scale": _ROOT_OF_WIDTH,
    "logit_softcap": "final_logit_softcapping",
}
_GEMMA2 = dataclasses.replace(
    _LLAMA,
    fields={**_GEMMA_FIELDS, "attention_softcap": "attn_logit_softcapping"},
    constants={"norm": "zero_centered_rmsnorm", "bias": False, "norm_placement": "sandwich"},
    required={"use_bidirectional_attention": False},
    activation="hidden_activation",
    layer_modules={
        **_LLAMA.layer_modules,
        **_OUTPUT_NORMS,
        "feed_forward_norm": "pre_feedforward_layernorm",
    },
)
_GEMMA3_TEXT = dataclasses.replace(
    _GEMMA2,
    fields=_GEMMA_FIELDS,
    constants={**_GEMMA2.constants, "query_key_norm": "head"},
    required={**_GEMMA2.required, "attn_logit_softcapping": None},
    has_local_rotary=True,
    layer_modules={**_GEMMA2.layer_modules, **_QUERY_KEY_NORMS},
)
_GEMMA3 = dataclasses.replace(
    _GEMMA3_TEXT,
    body="model.language_model",
    older_body="language_model.model",
    head=("lm_head", "language_model.lm_head"),
    other_parts=("vision_tower", "multi_modal_projector"),
)
_GPT_NEOX = Family(
    fields={
        **_SIZES,
        "ffn_hidden_size": "intermediate_size",
        "norm_epsilon": "layer_norm_eps",
        "parallel_residual": "use_parallel_residual",
        **_ATTENTION_BIASES,
    },
    constants={},
    required={},
    activation="hidden_act",
    activations=_ACTIVATIONS,
    rotary_base="rotary_emb_base",
    rotary_share="rotary_pct",
    body="gpt_neox",
    modules={"embedding": "embed_in", "norm": "final_layer_norm"},
    layers="layers",
    layer_modules={
        "attention_norm": "input_layernorm",
        "attention.query_key_value": "attention.query_key_value",
        "attention.output": "attention.dense",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.up": "mlp.dense_h_to_4h",
        "feed_forward.output": "mlp.dense_4h_to_h",
    },
    head=("embed_out", "lm_head"),
    buffers=("attention.bias", "attention.masked_bias", "rotary_emb.inv_freq"),
)
_GPT2 = Family(
    fields={
        **_SIZES,
        "ffn_hidden_size": "n_inner",
        "norm_epsilon": "layer_norm_epsilon",
        "learned_positions": "n_positions",
    },
    constants={"rotary_size": 0, "positions_restart": True},
    required={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    activation="activation_function",
    activations=_ACTIVATIONS,
    body="transformer",
    modules={"embedding": "wte", "positions": "wpe", "norm": "ln_f"},
    layers="h",
    layer_modules={
        "attention_norm": "ln_1",
        "attention.query_key_value": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "feed_forward_norm": "ln_2",
        "feed_forward.up": "mlp.c_fc",
        "feed_forward.output": "mlp.c_proj",
    },
    fuses_by_head=False,
    is_transposed=True,
    buffers=(".attn.bias", ".attn.masked_bias"),
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN3,
    "smollm3": _SMOLLM3,
    "phi3": _PHI3,
    "olmo2": _OLMO2,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3_TEXT,
    "gemma3": _GEMMA3,
    "gpt_neox": _GPT_NEOX,
    "gpt2": _GPT2,
}

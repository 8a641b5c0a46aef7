"""The families of Hugging Face models that map onto our layers.

To add one, add a row to `FAMILIES`. No other code asks which family a model is of.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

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
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
    "relu": "reglu",
}
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "tied_head": "tie_word_embeddings",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How one `model_type` of transformers maps onto `RetroConfig` and our state dict."""

    # The config
    fields: Mapping[str, str]  # from a field of `RetroConfig` to the option that gives its value
    constants: Mapping[str, Any]  # fields of `RetroConfig` that are the same for the whole family
    required: Mapping[str, Any]  # options that we support only with this value
    activation: str  # the option that names the activation
    activations: Mapping[str, str]  # from its values to ours
    has_partial_rotary: bool = False

    # The weights. Each mapping goes from our module's name to theirs.
    body: str  # the prefix of every module but the head, which some files leave out
    modules: Mapping[str, str]  # outside the layers
    layers: str  # the name of their list of layers
    layer_modules: Mapping[str, str | tuple[str, str, str]]  # three are a query, key and value
    head: tuple[str, ...] = ("lm_head",)  # any of these names
    fuses_by_head: bool = True  # False if their one projection has all queries, then keys, values
    is_transposed: bool = False  # a layer's matrices are [in, out]
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)  # ends of names to ignore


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
_MISTRAL = dataclasses.replace(
    _LLAMA,
    fields={
        **{ours: theirs for ours, theirs in _LLAMA.fields.items() if "bias" not in ours},
        "attention_window": "sliding_window",
    },
    constants={"norm": "rmsnorm", "bias": False},
)
_QWEN2 = dataclasses.replace(
    _MISTRAL, constants={**_MISTRAL.constants, "query_key_value_bias": True}
)
_GPT_NEOX = Family(
    fields={
        **_SIZES,
        "ffn_hidden_size": "intermediate_size",
        "norm_epsilon": "layer_norm_eps",
        "parallel_residual": "use_parallel_residual",
        "query_key_value_bias": "attention_bias",
        "attention_output_bias": "attention_bias",
    },
    constants={},
    required={},
    activation="hidden_act",
    activations=_ACTIVATIONS,
    has_partial_rotary=True,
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
    "gpt_neox": _GPT_NEOX,
    "gpt2": _GPT2,
}

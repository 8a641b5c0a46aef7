"""The families of Hugging Face models that map onto our layers. Each is a row of `FAMILIES`."""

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
    # Options
    fields: Mapping[str, str]  # each of ours, and the option of theirs that gives it
    constants: Mapping[str, Any]  # fields of ours that are the same for the whole family
    required: Mapping[str, Any]  # options of theirs that must have this value
    activation: str  # the option that names it
    activations: Mapping[str, str]  # from their names to ours
    has_partial_rotary: bool = False

    # Tensors. Modules map from ours to theirs, and several of theirs are query, key and value.
    body: str  # the prefix of all but the head, which some files leave out
    modules: Mapping[str, str]
    layers: str
    layer_modules: Mapping[str, str | tuple[str, str, str]]
    head: tuple[str, ...] = ("lm_head",)  # under any of these names
    fuses_by_head: bool = True  # as we do, rather than all queries, all keys and all values
    is_transposed: bool = False  # a block's matrices are [in, out]
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)  # follow from the options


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

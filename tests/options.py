"""Another value for each field of `RetroConfig`. A new field fails the tests until it has one."""

from typing import Literal, get_args, get_origin, get_type_hints

from retro import RetroConfig
from retro.config.mup import BASE_SIZES
from tests.helpers import AIDS, MATCHES

CHANGES = {
    "vocab_size": 24,
    "pad_id": 2,
    "eos_id": 2,
    "eos_separates_documents": False,
    "hidden_size": 24,
    "num_layers": 4,
    "num_heads": 2,
    "num_kv_heads": 2,
    "head_size": 6,
    "ffn_hidden_size": 32,
    "norm": "rmsnorm",
    "norm_epsilon": 0.1,
    "activation": "geglu",
    "bias": False,
    "output_bias": True,
    "rotary_size": 2,
    "rotary_base": 10.0,
    "cross_attention_layers": (0, 1),
    "encoder_num_layers": 2,
    "encoder_cross_attention_layers": (),
    "encoder_hidden_size": 8,
    "encoder_num_heads": 2,
    "encoder_ffn_hidden_size": 8,
    "align_continuation": False,
    "cross_attention_bias_everywhere": True,
    "dropout": 0.5,
    "attention_dropout": 0.5,
    "norm_placement": "post",
    "ffn_norm_groups": 2,
    "learned_positions": 2048,
    "encoder_final_norm": False,
    "init_std": 0.1,
    "parallel_residual": True,
    "query_key_value_bias": False,
    "attention_output_bias": False,
    "tied_head": False,
    "rotary_scaling": "yarn",
    "rotary_factor": 2.0,
    "rotary_slow_period": 90.0,
    "rotary_fast_period": 9.0,
    "rotary_amplitude": 2.0,
    "positions_restart": True,
    "key_offset": True,
    "cross_attention_gate": True,
    "neighbor_ranks": 2,
    "match_attention": True,
    "cross_attention": "match",
    "query_key_norm": "head",
    "embedding_scale": 2.0,
    "attention_scale": 2.0,
    "attention_softcap": 0.5,
    "logit_softcap": 0.5,
    "attention_window": 2,
    "layers_without_window": (0,),
    "layers_without_rotary": (0,),
    "local_rotary_base": 10.0,
    "rotary_short_length": 5,
    "rotary_short_factors": (3.0, 1.0),
    "rotary_long_factors": (5.0, 1.0),
    "lora_rank": 8,
    "suffix_head": True,
    "mup_base_width": 8,
    "mup_base_num_heads": 2,
    "mup_base_head_size": 4,
    "mup_base_ffn_hidden_size": 24,
    "mup_base_encoder_hidden_size": 16,
    **AIDS,
}
SCALED = {"rotary_scaling": "llama3", "rotary_factor": 4, "rotary_base": 10}
SCALED |= {"rotary_slow_period": 30, "rotary_fast_period": 3}
LONG_ROPE = {"rotary_scaling": "longrope", "rotary_short_length": 14}
LONG_ROPE |= {"rotary_short_factors": (1.0, 1.5), "rotary_long_factors": (2.0, 4.0)}
# Between them, these have what today's open models add to a Llama.
GEMMA = {"norm": "zero_centered_rmsnorm", "norm_placement": "sandwich", "query_key_norm": "head"}
GEMMA |= {"attention_window": 5, "layers_without_window": (1,), "local_rotary_base": 10.0}
GEMMA |= {"attention_softcap": 0.5, "logit_softcap": 1.0, "embedding_scale": 4.0}
OLMO = {"norm": "rmsnorm", "norm_placement": "output", "query_key_norm": "projection", **LONG_ROPE}
# Every factor of a wider model, with every readout that can stand beside the others.
MUP = MATCHES | {"mup_base_width": 6, "copy_head": True, "neighbor_ranks": 2, "suffix_head": True}
NEEDS = {
    "layers_without_window": {"attention_window": 3},
    "local_rotary_base": {"attention_window": 3},
    **dict.fromkeys(LONG_ROPE.keys() - {"rotary_scaling"}, LONG_ROPE),
    "ffn_norm_groups": {"norm_placement": "normformer"},
    **{name: {"mup_base_width": 8} for name in BASE_SIZES},
    "positions_restart": {"learned_positions": 2048},
    **dict.fromkeys(("rotary_scaling", "rotary_slow_period", "rotary_fast_period"), SCALED),
}
# These decide the inputs or the memory, and are tested with the engine, the scores and the loss.
TESTED_ELSEWHERE = {"chunk_size", "num_neighbors", "sequence_length", "activation_checkpointing"}
TESTED_ELSEWHERE |= {"bos_id", "stop_ids", "context_length"}
TESTED_ELSEWHERE |= {"original_dtype", "original_family", "original_name"}
TESTED_ELSEWHERE |= {"suffix_head", "joint_gradient"}


def every_option():
    """Yield changes to `small_config` that set each field, and make each choice that one offers."""
    for name, hint in get_type_hints(RetroConfig).items():
        if name == "prefix" or name in TESTED_ELSEWHERE - CHANGES.keys():
            continue
        for value in get_args(hint) if get_origin(hint) is Literal else [CHANGES[name]]:
            if name != "rotary_scaling":  # whose choices each need other fields
                yield NEEDS.get(name, {}) | {name: value}
    yield from (SCALED, LONG_ROPE)

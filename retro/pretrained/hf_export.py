"""Finding the transformers config that computes one of our decoders.

Each family's row is read backwards, and the result is imported again. A family fits only if that
gives the same decoder, so nothing that it lacks can be dropped unnoticed.
"""

import dataclasses
import math
from typing import Any

from retro.config import RetroConfig
from retro.errors import RetroError, import_extra
from retro.pretrained.families import FAMILIES, Family, Translation
from retro.pretrained.hf_config import native_config

# The fields that make no difference to one document with retrieval off. All others must agree.
_NOT_OF_THE_DECODER = (
    *("pad_id", "eos_", "bos_id", "stop_ids", "sequence_length", "context_length"),
    *("positions_restart", "chunk_size", "num_neighbors", "neighbor_ranks", "align_continuation"),
    *("cross_attention", "encoder_", "suffix_head", "joint_gradient", "match_", "shifted_keys"),
    *("copy_", "dropout", "attention_dropout", "init_std", "activation_checkpointing", "original_"),
)


def hf_config_for(config: RetroConfig) -> Any:
    """Return the transformers config of `config`'s decoder, or say what no family has.

    If several families fit, the one that the model was imported from wins.
    """
    if config.reads_neighbors and config.cross_attention_bias_everywhere and config.bias:
        raise RetroError(
            "its cross-attention adds a bias even with retrieval off, which no family of "
            "transformers does; share the model's own folder instead"
        )
    ours, misses = _spelt_out(config), {}
    for model_type in sorted(FAMILIES, key=lambda name: name != config.original_family):
        if FAMILIES[model_type].other_parts:
            continue
        try:
            theirs = _translated(ours, model_type)
            imported = _spelt_out(native_config(theirs, None))
        except Exception:  # transformers' validators have classes of their own
            continue
        misses[model_type] = _differences(ours, imported)
        if not misses[model_type]:
            return theirs
    message = "its decoder is of no family that transformers has"
    if misses:
        nearest = min(misses, key=lambda name: len(misses[name]))
        message += f" (the nearest, {nearest}, has no {' or '.join(misses[nearest])})"
    raise RetroError(f"{message}; share the model's own folder instead")


def _spelt_out(config: RetroConfig) -> RetroConfig:
    """Return `config` with the value in force wherever a field may be None for a default."""
    biases: dict[str, Any] = {
        name: config.bias if getattr(config, name) is None else getattr(config, name)
        for name in ("query_key_value_bias", "attention_output_bias")
    }
    return dataclasses.replace(
        config,
        num_kv_heads=config.kv_heads,
        head_size=config.head_width,
        ffn_hidden_size=config.ffn_width,
        rotary_size=config.rotary_width,
        attention_scale=config.layer(0).attention_scale,
        layers_without_rotary=tuple(sorted(config.layers_without_rotary)),
        layers_without_window=tuple(sorted(config.layers_without_window)),
        **biases,
    )


def _differences(ours: RetroConfig, imported: RetroConfig) -> list[str]:
    """Return the settings of our decoder that the `imported` one lacks, as overrides."""
    found = []
    for name, value in ours.to_dict().items():
        other = imported.to_dict()[name]
        are_numbers = isinstance(value, float) and isinstance(other, float)
        is_same = math.isclose(value, other) if are_numbers else value == other
        if not (is_same or name.startswith(_NOT_OF_THE_DECODER)):
            found.append(f"model.{name}={str(value).lower()}")
    return found


def _translated(config: RetroConfig, model_type: str) -> Any:
    """Build the config of a `model_type` that comes as near to ours as that family can."""
    family = FAMILIES[model_type]
    options: dict[str, Any] = {
        "bos_token_id": config.bos_id,
        "eos_token_id": config.eos_id if config.eos_id >= 0 else None,
        "pad_token_id": None,
    }
    for field, option in family.fields.items():
        if isinstance(option, Translation):
            options |= option.to_theirs(config)
        else:
            options[option] = getattr(config, field)
    names = (name for name, ours in family.activations.items() if ours == config.activation)
    if activation := next(names, None):
        options[family.activation] = activation
    if "rotary_size" not in family.constants:
        options |= _rotary_options(config, family)
    return import_extra("transformers", "hf").AutoConfig.for_model(model_type, **options)


def _rotary_options(config: RetroConfig, family: Family) -> dict[str, Any]:
    options: dict[str, Any] = {"max_position_embeddings": config.trained_length}
    rope = {"rope_theta": config.rotary_base, **_scaling(config)}
    if family.has_partial_rotary:
        # transformers rounds the width down, which must not take it below ours.
        share = config.rotary_width / config.head_width
        is_exact = int(share * config.head_width) == config.rotary_width
        rope["partial_rotary_factor"] = share if is_exact else math.nextafter(share, 1)
    if config.rotary_short_length:  # Phi-3 reads it here
        options["original_max_position_embeddings"] = config.rotary_short_length
    if family.has_local_rotary:
        base = config.local_rotary_base or config.rotary_base
        local = {"rope_type": "default", "rope_theta": base}
        rope = {"full_attention": rope, "sliding_attention": local}
    return options | {"rope_parameters": rope}


def _scaling(config: RetroConfig) -> dict[str, Any]:
    """Return the entries of `rope_parameters` that scale the rotary positions."""
    kind, slow, fast = config.rotary_scaling, config.rotary_slow_period, config.rotary_fast_period
    if config.rotary_short_length:
        return {
            "rope_type": kind,
            "factor": max(1.0, config.trained_length / config.rotary_short_length),
            "attention_factor": config.rotary_amplitude,
            "original_max_position_embeddings": config.rotary_short_length,
            "short_factor": list(config.rotary_short_factors),
            "long_factor": list(config.rotary_long_factors),
        }
    if config.rotary_factor == 1 and kind == "linear":
        return {"rope_type": "default"}
    scaling: dict[str, Any] = {"rope_type": kind, "factor": config.rotary_factor}
    if slow is None or fast is None:
        return scaling
    original = max(1, round(slow))  # published models have one rotation as their slow bound
    scaling["original_max_position_embeddings"] = original
    if kind == "llama3":
        return scaling | {"low_freq_factor": original / slow, "high_freq_factor": original / fast}
    bounds = {"beta_slow": original / slow, "beta_fast": original / fast}
    return scaling | bounds | {"attention_factor": config.rotary_amplitude}

"""Finding the transformers config that computes one of our decoders.

Each family's row is read backwards, and the result is imported again. A family fits only if that
gives the same decoder, so nothing that it lacks can be dropped unnoticed.
"""

import copy
import dataclasses
import math
from typing import Any, NamedTuple

from retro.config import RetroConfig
from retro.errors import RetroError, import_extra
from retro.pretrained.families import FAMILIES, Family, Translation
from retro.pretrained.hf_config import long_rope_amplitude, native_config
from retro.pretrained.mup import without_mup

_BIASES = ("bias", "query_key_value_bias", "attention_output_bias")
# The fields that make no difference to one document with retrieval off. All others must agree.
_NOT_OF_THE_DECODER = (
    *("pad_id", "eos_", "bos_id", "stop_ids", "sequence_length", "context_length"),
    *("positions_restart", "chunk_size", "num_neighbors", "neighbor_ranks", "align_continuation"),
    *("cross_attention", "encoder_", "suffix_head", "joint_gradient", "match_", "shifted_keys"),
    *("copy_", "dropout", "attention_dropout", "init_std", "activation_checkpointing", "original_"),
)


class Fit(NamedTuple):
    """A family's way to compute one of our decoders."""

    theirs: Any  # the transformers config
    written: dict[str, Any]  # what its config.json holds
    decoder: RetroConfig  # the same as ours, but that it may have more biases, which must be zero


def fit_to_family(config: RetroConfig) -> Fit:
    """Find the family that computes `config`'s decoder, or say what none has.

    If several do, the one that the model was imported from wins, or else the first.
    """
    if config.reads_neighbors and config.cross_attention_bias_everywhere and config.bias:
        raise RetroError(
            "its cross-attention adds a bias even with retrieval off, which no family of "
            "transformers does; share the model's own folder instead"
        )
    transformers = import_extra("transformers", "hf")
    ours, misses = _spelt_out(without_mup(config)), {}
    for model_type in sorted(FAMILIES, key=lambda name: name != config.original_family):
        if FAMILIES[model_type].other_parts:
            continue
        try:
            options = _options(ours, FAMILIES[model_type])
            theirs = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options))
            imported = _spelt_out(native_config(theirs, None))
        except Exception:  # transformers' validators have classes of their own
            continue
        misses[model_type] = _differences(ours, imported)
        if not misses[model_type]:
            written = theirs.to_diff_dict() | options
            written.pop("rope_parameters", None)
            return Fit(theirs, written, imported)
    message = "its decoder is of no family that transformers has"
    if misses:
        nearest = min(misses, key=lambda name: len(misses[name]))
        message += f" (the nearest, {nearest}, has no {' or '.join(misses[nearest])})"
    raise RetroError(f"{message}; share the model's own folder instead")


def _spelt_out(config: RetroConfig) -> RetroConfig:
    """Return `config` with the value in force wherever a field may be None for a default."""
    biases: dict[str, Any] = {
        name: config.bias if getattr(config, name) is None else getattr(config, name)
        for name in _BIASES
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
    found, others = [], imported.to_dict()
    for name, value in ours.to_dict().items():
        other = others[name]
        are_numbers = isinstance(value, float) and isinstance(other, float)
        is_same = math.isclose(value, other) if are_numbers else value == other
        takes_zeros = name in _BIASES and other
        if not (is_same or takes_zeros or name.startswith(_NOT_OF_THE_DECODER)):
            found.append(f"model.{name}={str(value).lower()}")
    return found


def _options(config: RetroConfig, family: Family) -> dict[str, Any]:
    """Return the options with which `family` comes as near to our decoder as it can."""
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
    return options


def _rotary_options(config: RetroConfig, family: Family) -> dict[str, Any]:
    """Spell the rotary positions as published models do.

    Every release of transformers reads that. Older ones would silently ignore `rope_parameters`.
    """
    options: dict[str, Any] = {
        "max_position_embeddings": config.trained_length,
        family.rotary_base: config.rotary_base,
        "rope_scaling": _scaling(config),
    }
    if family.rotary_share:
        # transformers rounds the width down, which must not take it below ours.
        share = config.rotary_width / config.head_width
        is_exact = int(share * config.head_width) == config.rotary_width
        options[family.rotary_share] = share if is_exact else math.nextafter(share, 1)
    if config.rotary_short_length:
        options["original_max_position_embeddings"] = config.rotary_short_length
    if family.has_local_rotary:
        options["rope_local_base_freq"] = config.local_rotary_base or config.rotary_base
    return options


def _scaling(config: RetroConfig) -> dict[str, Any] | None:
    """Return the option `rope_scaling`."""
    kind, slow, fast = config.rotary_scaling, config.rotary_slow_period, config.rotary_fast_period
    scaling: dict[str, Any]
    if short := config.rotary_short_length:
        scaling = {
            "type": kind,
            "short_factor": list(config.rotary_short_factors),
            "long_factor": list(config.rotary_long_factors),
        }
        if config.rotary_amplitude != long_rope_amplitude(short, config.trained_length / short):
            scaling["attention_factor"] = config.rotary_amplitude
        return scaling
    if config.rotary_factor == 1 and kind == "linear":
        return None
    scaling = {"rope_type": kind, "factor": config.rotary_factor}
    if slow is None or fast is None:
        return scaling
    original = max(1, round(slow))  # published models have one rotation as their slow bound
    scaling["original_max_position_embeddings"] = original
    if kind == "llama3":
        return scaling | {"low_freq_factor": original / slow, "high_freq_factor": original / fast}
    bounds = {"beta_slow": original / slow, "beta_fast": original / fast}
    return scaling | bounds | {"attention_factor": config.rotary_amplitude}

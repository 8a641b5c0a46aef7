"""Translating a transformers config into a `RetroConfig`."""

import math
from typing import Any

from retro.config import RetroConfig
from retro.errors import RetroError, require
from retro.pretrained.families import FAMILIES, Family, Translation
from retro.tokenizer.base import NO_EOS_ID, NO_PAD_ID

_REQUIRED = {"quantization_config": None, "is_causal": True, "per_layer_attributes": None}
_ROTARY_KINDS = ("default", "linear", "llama3", "yarn", "longrope")
_LONGEST_DEFAULT_SEQUENCE = 2048


def family_of(model_type: object) -> Family:
    """Return the row of `FAMILIES` for a config's `model_type`, or refuse the model."""
    require(
        isinstance(model_type, str) and model_type in FAMILIES,
        f"model_type is {model_type!r}; use a model of the families {', '.join(FAMILIES)}",
    )
    return FAMILIES[str(model_type)]


def native_config(whole: Any, generation_eos: int | list[int] | None) -> RetroConfig:
    """Translate a transformers config into a `RetroConfig` without retrieval or dropout.

    No token of its vocabulary is padding. `generation_eos` is from the generation config, which
    transformers prefers for stopping.
    """
    family = family_of(whole.model_type)
    theirs = whole.get_text_config() if family.other_parts else whole
    for config in (whole, theirs):
        _require_options(config, {**_REQUIRED, **family.required})
    activation = getattr(theirs, family.activation)
    _require_one_of(family.activation, activation, *family.activations)
    fields: dict[str, Any] = {ours: _value(theirs, x) for ours, x in family.fields.items()}
    fields |= {**family.constants, "activation": family.activations[activation]}
    if "rotary_size" not in fields:
        head_size = getattr(theirs, "head_dim", None) or theirs.hidden_size // fields["num_heads"]
        fields |= _rotary_fields(theirs, family, head_size)
    has_windowed_layer = len(fields.get("layers_without_window", ())) < fields["num_layers"]
    if not (fields.get("attention_window") and has_windowed_layer):
        fields |= {"attention_window": None, "layers_without_window": (), "local_rotary_base": None}
    end_tokens = _end_tokens(whole, generation_eos) or _end_tokens(theirs, generation_eos)
    eos_id, *stop_ids = end_tokens or [NO_EOS_ID]
    length = theirs.max_position_embeddings
    return RetroConfig(
        **fields,
        pad_id=NO_PAD_ID,
        eos_id=eos_id,
        stop_ids=tuple(stop_ids),
        eos_separates_documents=False,
        sequence_length=min(length, _LONGEST_DEFAULT_SEQUENCE),
        context_length=length,
        cross_attention_layers=(),
        original_family=theirs.model_type,
    )


def _value(theirs: Any, option: str | Translation) -> Any:
    if isinstance(option, Translation):
        return option.to_ours(theirs)
    return getattr(theirs, option, None)


def _end_tokens(theirs: Any, generation_eos: int | list[int] | None) -> list[int]:
    tokens = getattr(theirs, "eos_token_id", None) if generation_eos is None else generation_eos
    if not isinstance(tokens, list):
        tokens = [tokens]
    return [token for token in tokens if token not in (None, NO_PAD_ID)]


def _require_options(theirs: Any, required: dict[str, Any]) -> None:
    for option, supported in required.items():
        value = getattr(theirs, option, supported)
        if value is None and supported is False:  # a switch that is not set
            continue
        _require_one_of(option, value, supported)


def _require_one_of(option: str, value: object, *supported: object) -> None:
    if value in supported:
        return
    shown, remedy = repr(value), f"with {' or '.join(map(repr, supported))}"
    if supported == (None,):
        shown, remedy = "set", "without it"
    raise RetroError(
        f"{option} is {shown}, which would be computed differently here; use a model {remedy}"
    )


def _rotary_fields(theirs: Any, family: Family, head_size: int) -> dict[str, Any]:
    """Translate `rope_parameters` into the `rotary_*` fields of `RetroConfig`."""
    if theirs.rope_parameters.get("rope_type") != "default":
        # transformers does this on building the model, and top-level options then take effect.
        theirs.standardize_rope_params()
    rope, fields = theirs.rope_parameters, {}
    if family.has_local_rotary:
        rope, local = rope["full_attention"], rope["sliding_attention"]
        _require_one_of("the sliding layers' rope_type", local.get("rope_type"), "default")
        fields["local_rotary_base"] = local["rope_theta"]
    share = rope.get("partial_rotary_factor", 1.0)
    _require_one_of("rope_type", rope.get("rope_type"), *_ROTARY_KINDS)
    if not family.rotary_share:
        _require_one_of("partial_rotary_factor", share, 1.0)
    fields |= {"rotary_size": int(head_size * share), "rotary_base": rope["rope_theta"]}
    return fields | _scaling_fields(rope, theirs.max_position_embeddings)


def _scaling_fields(rope: dict[str, Any], length: int) -> dict[str, Any]:
    """Translate the scaling that lets a model read `length` tokens."""
    kind = rope["rope_type"]
    if kind == "default":
        return {}
    if kind == "linear":
        return {"rotary_factor": rope["factor"]}
    original = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or length / original
    if kind == "longrope":
        return {
            "rotary_scaling": kind,
            "rotary_amplitude": rope.get("attention_factor")
            or long_rope_amplitude(original, factor),
            "rotary_short_length": original,
            "rotary_short_factors": rope["short_factor"],
            "rotary_long_factors": rope["long_factor"],
        }
    fields = {"rotary_scaling": kind, "rotary_factor": factor}
    # Llama 3 and YaRN give their bounds in rotations over the original length; we keep periods.
    if kind == "llama3":
        slow, fast = rope["low_freq_factor"], rope["high_freq_factor"]
    else:
        _require_one_of("truncate", rope.get("truncate", True), True)
        slow, fast = rope.get("beta_slow") or 1, rope.get("beta_fast") or 32
        fields["rotary_amplitude"] = _yarn_amplitude(rope, factor)
    return fields | {"rotary_slow_period": original / slow, "rotary_fast_period": original / fast}


def long_rope_amplitude(original_length: int, factor: float) -> float:
    """Return the factor by which LongRoPE scales the rotated queries and keys by default."""
    return math.sqrt(1 + math.log(max(1, factor)) / math.log(original_length))


def _yarn_amplitude(rope: dict[str, Any], factor: float) -> float:
    """Return the factor by which YaRN scales the rotated queries and keys."""

    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, factor))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return amplitude(rope["mscale"]) / amplitude(rope["mscale_all_dim"])
    return amplitude(1)

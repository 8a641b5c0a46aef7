"""From a transformers config to ours. Whatever we would compute differently is refused."""

import math
from typing import Any

from retro.config import RetroConfig
from retro.errors import require
from retro.pretrained.families import FAMILIES, Family
from retro.tokenizer.base import NO_EOS_ID, NO_PAD_ID

_DEMANDS = {"quantization_config": None, "is_causal": True, "per_layer_attributes": None}
_ROTARY_KINDS = ("default", "linear", "llama3", "yarn")
# A window is kept as a limit on the length, so a shorter one would leave little of the model.
_SHORTEST_WINDOW = 1024
_LONGEST_DEFAULT_SEQUENCE = 2048


def family_of(model_type: object) -> Family:
    require(
        isinstance(model_type, str) and model_type in FAMILIES,
        f"model_type is {model_type!r}; use a model of the families {', '.join(FAMILIES)}",
    )
    return FAMILIES[str(model_type)]


def native_config(theirs: Any, generation_eos: int | list[int] | None) -> RetroConfig:
    """A model without retrieval or dropout, in which no token of the vocabulary is padding.

    `generation_eos` is from the generation config, which transformers prefers for stopping.
    """
    family = family_of(theirs.model_type)
    for option, value in {**_DEMANDS, **family.demands}.items():
        _require_one_of(option, getattr(theirs, option, value), value)
    activation = getattr(theirs, family.activation)
    _require_one_of(family.activation, activation, *family.activations)
    fields: dict[str, Any] = {
        ours: getattr(theirs, option, None) for ours, option in family.fields.items()
    }
    fields |= {**family.constants, "activation": family.activations[activation]}
    if "rotary_size" not in fields:
        head_size = getattr(theirs, "head_dim", None) or theirs.hidden_size // fields["num_heads"]
        fields |= _rotary_fields(theirs, family, head_size)
    length = theirs.max_position_embeddings
    if window := fields.get("attention_window"):
        is_used = "sliding_attention" in getattr(theirs, "layer_types", ["sliding_attention"])
        require(
            not is_used or window >= min(length, _SHORTEST_WINDOW),
            f"sliding_window is {window}, and attention here sees the whole text; use a model with "
            f"no window, or one of at least {_SHORTEST_WINDOW}",
        )
        fields["attention_window"], length = (
            (window, min(window, length)) if is_used else (None, length)
        )
    ends = theirs.eos_token_id if generation_eos is None else generation_eos
    ends = [x for x in (ends if isinstance(ends, list) else [ends]) if x not in (None, NO_PAD_ID)]
    return RetroConfig(
        **fields,
        pad_id=NO_PAD_ID,
        eos_id=ends[0] if ends else NO_EOS_ID,
        stop_ids=tuple(ends[1:]),
        eos_separates_documents=False,
        sequence_length=min(length, _LONGEST_DEFAULT_SEQUENCE),
        context_length=length,
        cross_attention_layers=(),
    )


def _require_one_of(option: str, value: object, *supported: object) -> None:
    shown = "set" if supported == (None,) else repr(value)
    remedy = "without it" if supported == (None,) else f"with {' or '.join(map(repr, supported))}"
    require(
        value in supported,
        f"{option} is {shown}, which would be computed differently here; use a model {remedy}",
    )


def _rotary_fields(theirs: Any, family: Family, head_size: int) -> dict[str, Any]:
    if theirs.rope_parameters.get("rope_type") != "default":
        # transformers does this on building the model, and top-level options then take effect.
        theirs.standardize_rope_params()
    rope = theirs.rope_parameters
    kind, share = rope.get("rope_type"), rope.get("partial_rotary_factor", 1.0)
    _require_one_of("rope_type", kind, *_ROTARY_KINDS)
    if not family.has_partial_rotary:
        _require_one_of("partial_rotary_factor", share, 1.0)
    fields = {"rotary_size": int(head_size * share), "rotary_base": rope["rope_theta"]}
    if kind == "default":
        return fields
    fields |= {"rotary_scaling": kind, "rotary_factor": rope["factor"]}
    if kind == "linear":
        return fields
    # Both kinds name their bounds by the turns that a pair makes in the length first trained on.
    original = rope["original_max_position_embeddings"]
    if kind == "llama3":
        slow, fast = rope["low_freq_factor"], rope["high_freq_factor"]
    else:
        _require_one_of("truncate", rope.get("truncate", True), True)
        slow, fast = rope.get("beta_slow") or 1, rope.get("beta_fast") or 32
        factor = rope["factor"] or theirs.max_position_embeddings / original
        fields |= {"rotary_factor": factor, "rotary_amplitude": _yarn_amplitude(rope, factor)}
    return fields | {"rotary_slow_period": original / slow, "rotary_fast_period": original / fast}


def _yarn_amplitude(rope: dict[str, Any], factor: float) -> float:
    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, factor))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return amplitude(rope["mscale"]) / amplitude(rope["mscale_all_dim"])
    return amplitude(1)

"""The names of NeMo's layers, and of the same layers here."""

from typing import Literal

from retro.config import RetroConfig
from retro.pretrained.nemo_options import first_crossing


def cross_attention_names(theirs: str, ours: str) -> dict[str, str]:
    parts = {"query": "query", "key_value": "key_value", "dense": "output"}
    return {f"{theirs}.{name}": ours + own for name, own in parts.items()}


def block_names(
    config: RetroConfig,
    cross: Literal["encoder", "chunked"] | None,
    joins_gate: bool,
    half: Literal["first", "second"] | None = None,
) -> dict[str, str]:
    """The modules of a NeMo layer, or of one half of it, and the names of the same in a `Block`."""
    is_post, is_normformer = (config.norm_placement == kind for kind in ("post", "normformer"))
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
    else:
        first["post_attention_layernorm"] = "cross_norm" if cross else "feed_forward_norm"
    if cross:
        theirs = "inter_attention.cross_attention" if cross == "chunked" else "inter_attention"
        second |= cross_attention_names(theirs, "cross_attention.")
        if is_normformer:
            second["post_inter_attention_normformer_norm"] = "cross_output_norm"
        second["post_inter_attention_layernorm"] = "cross_norm" if is_post else "feed_forward_norm"
    if config.is_gated and not joins_gate:
        second["mlp.dense_h_to_4h"] = "feed_forward.gate"
        second["mlp.dense_h_to_4h_2"] = "feed_forward.up"
    else:
        second["mlp.dense_h_to_4h"] = "feed_forward.up"
    second["mlp.dense_4h_to_h"] = "feed_forward.output"
    if is_normformer:
        second["mlp.normalization"] = "feed_forward.norm"
    return {"first": first, "second": second, None: first | second}[half]


def below(theirs: str, ours: str, names: dict[str, str]) -> dict[str, str]:
    return {f"{theirs}.{name}": f"{ours}.{own}" for name, own in names.items()}


def encoder_names(config: RetroConfig, joins_gate: bool) -> dict[str, str]:
    """The modules of NeMo's encoder, and the names of the same in an `Encoder`."""
    names: dict[str, str] = {}
    for layer in range(config.encoder_num_layers):
        crosses = layer in (config.encoder_cross_attention_layers or ())
        block = block_names(config, "encoder" if crosses else None, joins_gate)
        names |= below(f"model.layers.{layer}", f"layers.{layer}", block)
    if config.encoder_final_norm and config.norm_placement != "post":
        names["model.final_layernorm"] = "norm"
    return names


def model_names(config: RetroConfig, joins_gate: bool) -> dict[str, str]:
    """The modules of NeMo's full model, and the names of the same in a `RetroModel`."""
    names = {
        "encoder_embedding.word_embeddings": "embedding",
        "encoder_embedding.position_embeddings": "positions",
        **below("encoder", "encoder", encoder_names(config, joins_gate)),
        "post_decoder.model.final_layernorm": "norm",
        "tokens_head": "head",
    }
    cut = first_crossing(config)
    for layer in range(config.num_layers):
        cross: Literal["chunked"] | None = (
            "chunked" if layer in config.cross_attention_layers else None
        )
        if layer <= cut:
            block = block_names(config, cross, joins_gate, "first" if layer == cut else None)
            names |= below(f"pre_decoder.model.layers.{layer}", f"layers.{layer}", block)
        if layer >= cut:
            block = block_names(config, cross, joins_gate, "second" if layer == cut else None)
            names |= below(f"post_decoder.model.layers.{layer - cut}", f"layers.{layer}", block)
    return names

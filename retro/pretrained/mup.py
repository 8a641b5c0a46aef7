"""Folding muP's factors into a model's weights, so that it computes the same without them."""

import dataclasses
from typing import Any

from retro.config import RetroConfig
from retro.config.mup import BASE_SIZES
from retro.errors import require
from retro.parallel.sharding import NamedTensors


def without_mup(config: RetroConfig) -> RetroConfig:
    """Return the config under which `weights_without_mup` compute the same decoder."""
    # Such a gain is stored less 1, so a small one would lose its digits in 16 bits.
    require(
        config.norm != "zero_centered_rmsnorm" or config.growth.hidden == config.growth.head == 1,
        "the factors of model.mup_base_width cannot be folded into zero-centered norms; share the "
        "model's own folder instead",
    )
    unset: dict[str, Any] = dict.fromkeys(("mup_base_width", *BASE_SIZES))
    return dataclasses.replace(config, **unset)


def weights_without_mup(config: RetroConfig, tensors: NamedTensors) -> NamedTensors:
    """Return a decoder's `tensors` as they must be under the config `without_mup`."""
    if config.mup_base_width is None:
        return tensors
    query_factor = config.layer(0).attention_scale / without_mup(config).layer(0).attention_scale
    return folded(config, tensors, query_factor, config.readout_scale)


def folded(
    config: RetroConfig, tensors: NamedTensors, query_factor: float, logit_factor: float
) -> NamedTensors:
    """Yield `tensors`, with one factor in all queries and the other in the decoder's last norm."""
    size, queries = config.head_width, config.layer(0).queries_per_key
    last_norm = "norm."
    if config.norm_placement == "post":
        last_norm = f"layers.{config.num_layers - 1}.feed_forward_norm."
    for name, tensor in tensors:
        if name.startswith(last_norm):
            tensor = tensor * logit_factor
        elif ".query." in name or ".query_norm." in name:
            tensor = tensor * query_factor
        elif ".query_key_value." in name and config.query_key_norm == "none":
            tensor = tensor.clone()
            tensor.unflatten(0, (-1, queries + 2, size))[:, :queries] *= query_factor
        yield name, tensor

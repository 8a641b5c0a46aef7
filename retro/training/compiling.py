"""Deciding whether a run is worth compiling.

The whole run counts, and not what is left of it, so that a resumed run decides the same.
"""

import torch

from retro.model.retro import RetroModel
from retro.ops.backends import backend_on
from retro.ops.hardware import listed_peak_flops

# Compiling takes a minute or two, and should save about a third of the time.
_LEAST_SECONDS = 300
# Rough figures for a run that is not compiled.
_UNLISTED_PEAK_FLOPS = 100e12
_MFU = 0.25
_SECONDS_TO_LAUNCH_A_LAYER = 2e-3


def estimated_seconds(
    model: RetroModel, flops_per_token: float, micro_batch_size: int, micro_batches: float
) -> float:
    """Estimate how long so many `micro_batches` take without compiling."""
    config, peak = model.config, listed_peak_flops(model.device) or _UNLISTED_PEAK_FLOPS
    flops = micro_batch_size * config.sequence_length * flops_per_token / model.groups.layout.size
    launching = config.num_layers * _SECONDS_TO_LAUNCH_A_LAYER
    return micro_batches * max(flops / (_MFU * peak), launching)


def repays_compiling(model: RetroModel, dtype: torch.dtype, seconds: float) -> bool:
    """Return whether `compile=auto` compiles a run of `seconds` whose matmuls are in `dtype`."""
    config, backend = model.config, backend_on(model.device.type)
    # Flash attention takes neither dropout nor a soft cap here, so a graph has an n x n mask.
    if config.attention_dropout or config.attention_softcap or seconds < _LEAST_SECONDS:
        return False
    return backend.compiles_well(model.device, dtype, config.head_width)

"""The tables of rotary position embedding (RoPE). Channel j is paired with j + width / 2."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from retro.config import RetroConfig


class Rotation(NamedTuple):
    """The fp32 tables [..., n, 1, width] of RoPE. The first half of `signed_sin` is negated."""

    cos: Tensor
    signed_sin: Tensor


def _frequencies(width: int, base: float, device: torch.device) -> Tensor:
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


def rotary_angles(positions: Tensor, width: int, base: float) -> Tensor:
    """Return the angles [..., n, width / 2] for `positions` [..., n].

    They are always in fp32, as bf16 cannot tell 256 from 257.
    """
    return positions.float()[..., None] * _frequencies(width, base, positions.device)


def rotation_for(
    config: RetroConfig, positions: Tensor, width: int | None = None, is_long: Tensor | None = None
) -> Rotation:
    """Return the tables for `positions` [..., n], under the model's rotary scaling.

    `width` is the number of channels to rotate, and defaults to the decoder's. Under LongRoPE,
    `is_long` [..., n or 1] is true at the positions of texts that take the long factors.
    """
    if width is None:
        width = config.rotary_width
    frequencies = _frequencies(width, config.rotary_base, positions.device)
    if config.rotary_factor != 1:
        slowed = frequencies / config.rotary_factor
        frequencies = torch.lerp(frequencies, slowed, _scaling_ramp(config, frequencies))
    if config.rotary_scaling == "longrope" and width == config.rotary_width:
        short, long = _long_rope_factors(config, positions.device)
        factors = short if is_long is None else torch.where(is_long[..., None, None], long, short)
        frequencies = frequencies / factors
    rotation = _rotation_at(positions, frequencies)
    if config.rotary_amplitude == 1:
        return rotation
    return Rotation(*(config.rotary_amplitude * x for x in rotation))


def unscaled_rotation(positions: Tensor, width: int, base: float) -> Rotation:
    """Return the tables for `positions` [..., n], with no rotary scaling."""
    return _rotation_at(positions, _frequencies(width, base, positions.device))


def _rotation_at(positions: Tensor, frequencies: Tensor) -> Rotation:
    return rotation_by(positions.float()[..., None, None] * frequencies.tile(2))


def _long_rope_factors(config: RetroConfig, device: torch.device) -> Tensor:
    """Return the short and the long factors, [2, width / 2]."""
    factors = config.rotary_short_factors, config.rotary_long_factors
    if torch.compiler.is_compiling():
        return torch.tensor(factors, dtype=torch.float32, device=device)
    return _uploaded(factors, device)


@cache  # as a CUDA graph cannot hold a copy from the host
def _uploaded(values: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def _scaling_ramp(config: RetroConfig, frequencies: Tensor) -> Tensor:
    """Return how far each frequency is interpolated towards its scaled value, from 0 to 1.

    It is 1 for periods of `rotary_slow_period` and longer, and 0 for `rotary_fast_period` and
    shorter. In between, Llama 3's ramp is linear in the frequency, and YaRN's in the pair's index.
    """
    slow, fast = config.rotary_slow_period, config.rotary_fast_period
    if slow is None or fast is None:
        return torch.ones_like(frequencies)
    if config.rotary_scaling == "llama3":
        return ((1 / fast - frequencies / math.tau) / (1 / fast - 1 / slow)).clamp(0, 1)
    width, base = 2 * len(frequencies), config.rotary_base
    first, last = (width / 2 * math.log(x / math.tau) / math.log(base) for x in (fast, slow))
    first, last = max(math.floor(first), 0), min(math.ceil(last), width - 1)
    pairs = torch.arange(width // 2, dtype=torch.float32, device=frequencies.device)
    return ((pairs - first) / ((last - first) or 1)).clamp(0, 1)


def rotation_by(angles: Tensor) -> Rotation:
    """Build the tables from `angles` [..., width], which has an angle for each channel."""
    first, second = angles.float().sin().chunk(2, dim=-1)
    return Rotation(angles.float().cos(), torch.cat([-first, second], dim=-1))

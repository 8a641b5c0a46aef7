"""The tables of rotary positions. Channel j turns with channel j + width / 2."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from retro.config import RetroConfig


class Rotation(NamedTuple):
    """Both are [..., n, 1, width], in fp32. The first half of `signed_sin` is negated."""

    cos: Tensor
    signed_sin: Tensor


def _frequencies(width: int, base: float, device: torch.device) -> Tensor:
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


def rotary_angles(positions: Tensor, width: int, base: float) -> Tensor:
    """[..., n] -> [..., n, width / 2]. Always fp32: bf16 cannot tell 256 from 257."""
    return positions.float()[..., None] * _frequencies(width, base, positions.device)


def rotation_for(config: RetroConfig, positions: Tensor, width: int | None = None) -> Rotation:
    """Return the tables for `positions` [..., n], under the model's rotary scaling.

    `width` channels turn: by default, as many as in the decoder.
    """
    width = config.rotary_width if width is None else width
    frequencies = _frequencies(width, config.rotary_base, positions.device)
    if config.rotary_factor != 1:
        slowed = frequencies / config.rotary_factor
        frequencies = torch.lerp(frequencies, slowed, _slowed_share(config, frequencies))
    rotation = rotation_by(positions.float()[..., None, None] * frequencies.repeat(2))
    if config.rotary_amplitude == 1:
        return rotation
    return Rotation(*(config.rotary_amplitude * x for x in rotation))


def _slowed_share(config: RetroConfig, frequencies: Tensor) -> Tensor:
    """For each pair: 1 if its period is the slow one or longer, and 0 from the fast one down.

    Between the two, Llama 3 is linear in the frequency, and YaRN in the pair's number.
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
    return ((pairs - first) / (last - first or 1)).clamp(0, 1)


def rotation_by(angles: Tensor) -> Rotation:
    """From `angles` [..., width], one for each channel."""
    first, second = angles.float().sin().chunk(2, dim=-1)
    return Rotation(angles.float().cos(), torch.cat([-first, second], dim=-1))

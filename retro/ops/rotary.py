"""Rotary positions. Channel j turns with channel j + width / 2."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """Both are [..., n, 1, width], in fp32. The first half of `signed_sin` is negated."""

    cos: Tensor
    signed_sin: Tensor


def rotary_angles(positions: Tensor, width: int, base: float) -> Tensor:
    """[..., n] -> [..., n, width / 2]. Always fp32: bf16 cannot tell 256 from 257."""
    exponents = torch.arange(0, width, 2, dtype=torch.float32, device=positions.device) / width
    return positions.float()[..., None] * (1.0 / base**exponents)


def rotation_at(positions: Tensor, width: int, base: float) -> Rotation:
    angles = rotary_angles(positions, width, base)[..., None, :]
    return rotation_by(torch.cat([angles, angles], dim=-1))


def rotation_by(angles: Tensor) -> Rotation:
    """From `angles` [..., width], one for each channel."""
    first, second = angles.float().sin().chunk(2, dim=-1)
    return Rotation(angles.float().cos(), torch.cat([-first, second], dim=-1))


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn the leading channels of `x` [..., n, heads, size], and pass the rest through."""
    width = rotation.cos.shape[-1]
    if not width:
        return x
    if width < x.shape[-1]:
        return torch.cat([rotate(x[..., :width], rotation), x[..., width:]], dim=-1)
    first, second = x.chunk(2, dim=-1)
    partners = torch.cat([second, first], dim=-1)
    return torch.addcmul(x * rotation.cos.to(x.dtype), partners, rotation.signed_sin.to(x.dtype))

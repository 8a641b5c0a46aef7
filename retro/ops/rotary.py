"""Rotary positions. Channel j turns with channel j + width / 2."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retro.config import RetroConfig
from retro.ops.kernels import Kernels, kernels_for, needs_gradient


class Rotation(NamedTuple):
    """Both are [..., n, 1, width], in fp32. The first half of `signed_sin` is negated."""

    cos: Tensor
    signed_sin: Tensor


def _frequencies(width: int, base: float, device: torch.device) -> Tensor:
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


def rotary_angles(positions: Tensor, width: int, base: float) -> Tensor:
    """[..., n] -> [..., n, width / 2]. Always fp32: bf16 cannot tell 256 from 257."""
    return positions.float()[..., None] * _frequencies(width, base, positions.device)


def rotation_for(config: RetroConfig, positions: Tensor) -> Rotation:
    """For `positions` [..., n], under the model's rotary scaling."""
    frequencies = _frequencies(config.rotary_width, config.rotary_base, positions.device)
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
    width, base = config.rotary_width, config.rotary_base
    first, last = (width / 2 * math.log(x / math.tau) / math.log(base) for x in (fast, slow))
    first, last = max(math.floor(first), 0), min(math.ceil(last), width - 1)
    pairs = torch.arange(width // 2, dtype=torch.float32, device=frequencies.device)
    return ((pairs - first) / (last - first or 1)).clamp(0, 1)


def rotation_by(angles: Tensor) -> Rotation:
    """From `angles` [..., width], one for each channel."""
    first, second = angles.float().sin().chunk(2, dim=-1)
    return Rotation(angles.float().cos(), torch.cat([-first, second], dim=-1))


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn the leading channels of `x` [..., n, heads, size], and pass the rest through."""
    width = rotation.cos.shape[-1]
    if not width:
        return x
    kernels = kernels_for(x)
    if kernels and _suits_kernel(x, rotation):
        return _rotate_fused(x, rotation, kernels)
    if width < x.shape[-1]:
        turned, rest = x.split_with_sizes([width, x.shape[-1] - width], -1)
        return torch.cat([rotate(turned, rotation), rest], -1)
    cos, sin = rotation if x.dtype == rotation.cos.dtype else (y.to(x.dtype) for y in rotation)
    # Not addcmul, which rounds otherwise than transformers does. Pythia magnifies that to 0.1.
    return (x * cos).add_(x.roll(width // 2, -1).mul_(sin))


def _suits_kernel(x: Tensor, rotation: Rotation) -> bool:
    """All heads turn alike, and the rotation is neither learned nor larger than `x`."""
    shape, table = x.shape, rotation.cos.shape
    return (
        3 <= len(table) <= len(shape)
        and table[-2] == 1
        and table[-1] <= shape[-1]
        and table[-1] % 2 == 0
        and all(table[dim] in (1, shape[dim]) for dim in range(-len(table), -2))
        and (len(shape) <= 4 or len(table) == 3)
        and not needs_gradient(*rotation)
    )


def _rotate_fused(x: Tensor, rotation: Rotation, kernels: Kernels) -> Tensor:
    if x.ndim != 4:
        rows = x.reshape(x.shape[:-3].numel(), *x.shape[-3:])
        return _rotate_fused(rows, rotation, kernels).view(x.shape)
    cos, sin = (y.squeeze(2) if y.ndim == 4 else y.transpose(0, 1) for y in rotation)
    if needs_gradient(x):
        return _Rotate.apply(x, cos, sin, False, kernels)
    return kernels.rotate(x, cos, sin, False)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, backward: bool, kernels: Kernels
    ) -> Tensor:
        ctx.options = not backward, kernels
        ctx.save_for_backward(cos, sin)
        return kernels.rotate(x, cos, sin, backward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None

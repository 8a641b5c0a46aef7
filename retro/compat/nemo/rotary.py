"""Rotary positions as tables of angles."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from retro.compat.nemo.options import require_defaults
from retro.ops.backends import backend_for
from retro.ops.rotary import rotary_angles, rotation_by
from retro.pretrained.nemo_options import ROTARY_BASE, check_frequencies, frequencies


class RotaryEmbedding(nn.Module):
    """Its frequencies and angles stay in fp32, whatever the module is cast to."""

    inv_freq: Tensor

    def __init__(self, dim: int, *, rotary_base: float = ROTARY_BASE, **options: Any) -> None:
        super().__init__()
        require_defaults(
            options, seq_len_interpolation_factor=None, pretrained_max_position_embeddings=None
        )
        self.dim, self.base = dim, rotary_base
        self.register_buffer("inv_freq", frequencies(dim, rotary_base))

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """The angles [max_seq_len, 1, 1, dim] of the positions from `offset` on."""
        positions = torch.arange(max_seq_len, device=self.inv_freq.device) + offset
        return rotary_angles(positions, self.dim, self.base).repeat(1, 2)[:, None, None]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.inv_freq = frequencies(self.dim, self.base).to(fn(self.inv_freq).device)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if (name := prefix + "inv_freq") in state:
            exact = frequencies(self.dim, self.base)
            check_frequencies(name, state[name], exact)
            state[name] = exact.to(state[name].device)
        super()._load_from_state_dict(state, prefix, *others)


def apply_rotary_pos_emb(t: Tensor, freqs: Tensor) -> Tensor:
    """Turn the leading channels of `t` [n, b, heads, size] by the angles [n, 1, 1, width]."""
    return backend_for(t).rotate(t, rotation_by(freqs))

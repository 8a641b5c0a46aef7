"""NeMo's enumerations, masks, initialisers and rotary tables."""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from retro.compat.nemo.options import require_defaults
from retro.errors import require
from retro.ops.backends import backend_for
from retro.ops.rotary import rotary_angles, rotation_by
from retro.pretrained.nemo import ROTARY_BASE, check_frequencies, frequencies

InitMethod = Callable[[Tensor], object]  # fills a weight in place


class LayerType(enum.Enum):
    """The kinds of layer in a stack."""

    encoder = 1  # the plain layer of both stacks
    decoder = 2  # not part of RETRO
    retrieval_encoder = 3
    retrieval_decoder = 4
    decoder_pre_mlp = 5  # a decoder layer as far as its cross-attention
    retrieval_decoder_after_self_attn = 6  # the rest of that layer


class AttnMaskType(enum.Enum):
    """The kinds of mask that `build_attention_mask_3d` makes."""

    padding = 1
    causal = 2


def build_attention_mask_3d(
    source_mask: Tensor, target_mask: Tensor, attn_mask_type: AttnMaskType
) -> Tensor:
    """Build a mask [b, q, k] that is true where attention is forbidden.

    `source_mask` [b, q] and `target_mask` [b, k] are false at padding.
    """
    kind = getattr(attn_mask_type, "name", attn_mask_type)  # so that Apex's enum works too
    require(
        kind in AttnMaskType.__members__,
        f"attn_mask_type is {attn_mask_type!r}; use AttnMaskType.padding or AttnMaskType.causal",
    )
    visible = source_mask.bool()[:, :, None] & target_mask.bool()[:, None, :]
    if kind == "causal":
        visible = visible.tril()
    return ~visible


def init_method_normal(sigma: float) -> Callable[[Tensor], Tensor]:
    """Return a function that fills a weight from N(0, `sigma`)."""
    return partial(nn.init.normal_, mean=0.0, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> Callable[[Tensor], Tensor]:
    """Return `init_method_normal`, with `sigma` scaled down for a stack of `num_layers`."""
    return init_method_normal(sigma / (2 * num_layers) ** 0.5)


class RotaryEmbedding(nn.Module):
    """A table of rotary angles. It stays in fp32, whatever the module is cast to."""

    inv_freq: Tensor

    def __init__(self, dim: int, *, rotary_base: float = ROTARY_BASE, **options: Any) -> None:
        super().__init__()
        require_defaults(
            options, seq_len_interpolation_factor=None, pretrained_max_position_embeddings=None
        )
        self.dim, self.base = dim, rotary_base
        self.register_buffer("inv_freq", frequencies(dim, rotary_base))

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """Return the angles [max_seq_len, 1, 1, dim] of the positions from `offset` on."""
        positions = torch.arange(max_seq_len, device=self.inv_freq.device) + offset
        return rotary_angles(positions, self.dim, self.base).repeat(1, 2)[:, None, None]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.inv_freq = frequencies(self.dim, self.base).to(fn(self.inv_freq).device)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        name = prefix + "inv_freq"
        if name in state:
            exact = frequencies(self.dim, self.base)
            check_frequencies(name, state[name], exact)
            state[name] = exact.to(state[name].device)
        super()._load_from_state_dict(state, prefix, *others)


def apply_rotary_pos_emb(t: Tensor, freqs: Tensor) -> Tensor:
    """Turn the leading channels of `t` [n, b, heads, size] by the angles [n, 1, 1, width]."""
    return backend_for(t).rotate(t, rotation_by(freqs))

"""GPT-NeoX's fused softmax and rotary embedding, under its own names."""

import enum
from collections.abc import Callable

import torch
from torch import Tensor, nn

from retro.errors import require
from retro.ops.backends import backend_for, backend_on
from retro.ops.rotary import rotation_by

__all__ = [
    "FusedScaleMaskSoftmax",
    "SoftmaxFusionTypes",
    "fused_apply_rotary_pos_emb",
    "gpt2_attention_mask_func",
    "load",
]


class SoftmaxFusionTypes(enum.Enum):
    """How to mask: causally (`upper_triang`), by a given mask (`general`), or unfused (`none`)."""

    upper_triang = 1
    general = 2
    none = 3


def gpt2_attention_mask_func(attention_scores: Tensor, ltor_mask: Tensor) -> Tensor:
    """Return the scores, with their dtype's lowest value wherever the mask is true."""
    return attention_scores.masked_fill(ltor_mask.bool(), torch.finfo(attention_scores.dtype).min)


class FusedScaleMaskSoftmax(nn.Module):
    """Scales and masks attention scores, and takes their softmax.

    The fused types always sum in fp32, and give zeros in a row that sees no key.
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        fusion_type: SoftmaxFusionTypes,
        mask_func: Callable[[Tensor, Tensor], Tensor] | None,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        require(
            not (input_in_fp16 and input_in_bf16),
            "set `input_in_fp16` or `input_in_bf16`, not both",
        )
        require(
            isinstance(fusion_type, SoftmaxFusionTypes),
            f"`fusion_type` is {fusion_type!r}; give one of SoftmaxFusionTypes",
        )
        require(scale is None or softmax_in_fp32, "`scale` needs `softmax_in_fp32`; set that too")
        require(not isinstance(scale, Tensor), "`scale` is a tensor; give a number")
        self.fusion_type, self.mask_func, self.scale = fusion_type, mask_func, scale
        self._widens = softmax_in_fp32 and (input_in_fp16 or input_in_bf16)

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the weights for `input` [b, heads, q, k]. `mask` is true at forbidden keys."""
        require(input.ndim == 4, f"the scores have shape {list(input.shape)}; give 4 dimensions")
        scale = 1.0 if self.scale is None else self.scale
        if self.fusion_type is SoftmaxFusionTypes.upper_triang:
            return backend_for(input).softmax(input, scale, causal=True)
        if self.fusion_type is SoftmaxFusionTypes.general:
            visible = None if mask is None else mask.logical_not()
            return backend_for(input).softmax(input, scale, visible)
        scores = input.float() if self._widens else input
        if self.scale is not None:
            scores = scores * scale
        if mask is not None:
            require(self.mask_func, "SoftmaxFusionTypes.none needs a `mask_func` for its mask")
            assert self.mask_func is not None
            scores = self.mask_func(scores, mask)
        return scores.softmax(-1).to(input.dtype)


def fused_apply_rotary_pos_emb(t: Tensor, freqs: Tensor) -> Tensor:
    """Apply RoPE to `t` [n, b, heads, size], with the angles `freqs` [n or more, 1, 1, width]."""
    shape = list(freqs.shape)
    require(
        t.ndim == freqs.ndim == 4
        and shape[0] >= len(t)
        and shape[3] <= t.shape[3]
        and shape[3] % 2 == 0,
        f"`freqs` has shape {shape} and `t` {list(t.shape)}; for `t` [n, b, heads, size], give "
        "[n, 1, 1, width], with an even width of at most size",
    )
    return backend_for(t).rotate(t, rotation_by(freqs[: len(t)]))


def load() -> None:
    """Build the CPU's kernels now, not at their first use."""
    backend_on("cpu")

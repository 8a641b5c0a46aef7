"""NeMo's enumerations, mask builder and initialisers."""

import enum
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from retro.errors import require

InitMethod = Callable[[Tensor], object]  # fills a weight in place


class LayerType(enum.Enum):
    encoder = 1  # the plain layer of both stacks
    decoder = 2  # not part of RETRO
    retrieval_encoder = 3
    retrieval_decoder = 4
    decoder_pre_mlp = 5  # a decoder layer as far as its cross-attention
    retrieval_decoder_after_self_attn = 6  # the rest of that layer


class AttnMaskType(enum.Enum):
    padding = 1
    causal = 2


def build_attention_mask_3d(
    source_mask: Tensor, target_mask: Tensor, attn_mask_type: AttnMaskType
) -> Tensor:
    """From [b, q] and [b, k], true at real tokens, make [b, q, k], true where forbidden."""
    kind = getattr(attn_mask_type, "name", attn_mask_type)  # Apex's and megatron-core's do too
    require(
        kind in AttnMaskType.__members__,
        f"attn_mask_type is {attn_mask_type!r}; use AttnMaskType.padding or AttnMaskType.causal",
    )
    visible = source_mask.bool()[:, :, None] & target_mask.bool()[:, None, :]
    return ~(visible.tril() if kind == "causal" else visible)


def init_method_normal(sigma: float) -> Callable[[Tensor], Tensor]:
    return partial(nn.init.normal_, mean=0.0, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> Callable[[Tensor], Tensor]:
    return init_method_normal(sigma / (2 * num_layers) ** 0.5)

"""PaddleNLP's ring attention, under its own names."""

import torch.distributed as dist
from torch import Tensor

from retro.attention.ring_attention import ring_attention
from retro.errors import require
from retro.ops.attention import AttentionParams
from retro.parallel.groups import Group
from retro.parallel.zigzag import pieces_of

__all__ = ["RingFlashAttention", "get_chunk_id"]


def get_chunk_id(rank: int, cp_size: int) -> tuple[int, int]:
    """Return the two of the sequence's `2 * cp_size` equal pieces that a rank holds, in order."""
    return pieces_of(rank, cp_size)


class RingFlashAttention:
    """Ring attention with the interface of an autograd function: call `apply`."""

    @staticmethod
    def apply(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        group: dist.ProcessGroup | None = None,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Attend from this rank's `q` [b, local length, heads, size] to every rank's `k` and `v`.

        Those may have fewer heads. `group` defaults to all ranks. `attn_mask` is added to the
        scores; it is [b, 1, local length, whole length], with columns in the sequence's order.
        """
        ring = Group.of(group) if group else Group.world()
        _check(q, k, v)
        if attn_mask is not None:
            _check_mask(attn_mask, q, q.shape[1] * ring.size)
        params = AttentionParams(scale=q.shape[-1] ** -0.5)
        return ring_attention(q, k, v, ring, params, is_causal=bool(is_causal), attn_bias=attn_mask)


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    require(
        q.ndim == 4 and q.numel() and q.shape[1] % 2 == 0,
        f"q has shape {list(q.shape)}; give [batch, local length, heads, size], with an even "
        "length that holds the rank's two pieces",
    )
    require(
        k.ndim == 4
        and k.numel()
        and k.shape == v.shape == (*q.shape[:2], k.shape[2], q.shape[3])
        and q.shape[2] % k.shape[2] == 0,
        f"k and v have shapes {list(k.shape)} and {list(v.shape)}; give q's {list(q.shape)}, or a "
        "divisor of its heads",
    )
    require(
        q.is_floating_point() and q.dtype == k.dtype == v.dtype,
        f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; give one floating-point type",
    )


def _check_mask(mask: Tensor, q: Tensor, whole_length: int) -> None:
    batch, length, heads, _ = q.shape
    require(
        mask.shape[2:] == (length, whole_length)
        and mask.shape[0] in (1, batch)
        and mask.shape[1] in (1, heads),
        f"attn_mask has shape {list(mask.shape)}; give {[batch, 1, length, whole_length]}",
    )
    require(
        mask.is_floating_point(),
        f"attn_mask is {mask.dtype}, and is added to the scores; give 0 to allow and -inf to hide",
    )
    require(not mask.requires_grad, "attn_mask gets no gradient; detach it")

"""The product with a weight matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

_CPU_HAS_FP16 = any(
    torch.cpu.get_capabilities().get(x) for x in ("avx512_fp16", "amx_fp16", "fp16_arith")
)
_ROWS_WORTH_WIDENING = 32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`. A CPU that lacks fp16 is many times faster in fp32, which sums the same."""
    is_emulated = x.is_cpu and x.dtype == weight.dtype == torch.float16 and not _CPU_HAS_FP16
    if is_emulated and x.shape[:-1].numel() >= _ROWS_WORTH_WIDENING:
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).half()
    return F.linear(x, weight, bias)

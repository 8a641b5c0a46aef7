"""The product with a weight matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from retro.ops.cpu import kernels
from retro.ops.kernels import needs_gradient, suits_cpu_kernels

_CPU_HAS_FP16 = any(
    torch.cpu.get_capabilities().get(x) for x in ("avx512_fp16", "amx_fp16", "fp16_arith")
)
_ROWS_WORTH_WIDENING = 32
_FEW_ROWS = 32
_ROWS_WORTH_ONEDNN = 4
_PRODUCTS_WORTH_ONEDNN = 3_000_000  # which takes 50 microseconds longer to start


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`. A CPU that lacks fp16 is many times faster in fp32, which sums the same."""
    if not x.is_cpu or x.dtype != weight.dtype:
        return F.linear(x, weight, bias)
    rows = x.shape[:-1].numel()
    if rows <= _FEW_ROWS and _suits_kernel(x, weight, bias):
        return kernels.linear(x, weight, bias)
    if x.dtype == torch.float16 and not _CPU_HAS_FP16 and rows >= _ROWS_WORTH_WIDENING:
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).half()
    if _suits_onednn(rows, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def _suits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    outputs, inputs = weight.shape
    return (
        suits_cpu_kernels(x)
        and not (needs_gradient(x, weight, bias) or torch.is_autocast_enabled("cpu"))
        and x.shape[-1] == inputs
        and weight.is_contiguous()
        and (bias is None or bias.shape == (outputs,))
    )


def _suits_onednn(rows: int, weight: Tensor) -> bool:
    """In fp32 it is up to twice as fast as MKL. It has no gradient."""
    return (
        not torch.compiler.is_compiling()
        and torch.is_inference_mode_enabled()
        and weight.dtype == torch.float32
        and rows >= _ROWS_WORTH_ONEDNN
        and rows * weight.numel() >= _PRODUCTS_WORTH_ONEDNN
        and torch.backends.mkldnn.is_available()
        and not torch.is_autocast_enabled("cpu")
    )

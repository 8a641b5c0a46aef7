"""Matrix products, by whichever library is fastest for their size and precision."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from retro.ops.backends.cpu import kernels
from retro.ops.backends.cpu.recompute import recipe_of
from retro.ops.kernels import (
    is_plain,
    kernels_for,
    needs_gradient,
    product_dtype,
    suits_cpu_kernels,
)

_CPU = torch.cpu.get_capabilities()
_CPU_HAS_FP16 = any(_CPU.get(x) for x in ("avx512_fp16", "amx_fp16", "fp16_arith"))
# With AMX, which our kernel does not use, oneDNN is several times as fast. With no bf16
# instructions at all, PyTorch is dozens of times slower than our kernel, which widens to fp32.
OWN_BF16_IS_FASTEST = bool(_CPU.get("avx2") and not _CPU.get("amx_bf16"))
FEW_ROWS = 64
_PRODUCTS_WORTH_ONEDNN = 3_000_000  # which takes 50 microseconds longer to start


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`."""
    if not x.is_cpu:
        return F.linear(x, weight, bias)
    rows, dtype = x.shape[:-1].numel(), product_dtype(x)
    learns = needs_gradient(x, weight, bias)
    if suits_cpu_kernels(x) and _are_matched(x, weight, bias, dtype):
        if rows <= FEW_ROWS and not learns and x.dtype == weight.dtype == dtype:
            return kernels.linear(x, weight, bias)
        if _is_own_fastest(dtype):
            return _Linear.apply(x, weight, bias) if learns else _by_kernel(x, weight, bias)
    if x.dtype == weight.dtype == torch.float16 and not _CPU_HAS_FP16 and rows > FEW_ROWS // 2:
        # Such a CPU is many times faster in fp32, which sums the same.
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).half()
    if x.dtype == weight.dtype == dtype == torch.float32 and _suits_onednn(rows, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def product(a: Tensor, b: Tensor, precision: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """`a` [m, k] times `b` [k, n] in `precision`, as fp32 at least. It has no gradient."""
    wide = torch.promote_types(precision, torch.float32)
    if _is_own_fastest(precision) and kernels_for(a) is kernels_for(b) is kernels:
        return kernels.product(a, b, bias, precision, wide)
    shift = None if bias is None else bias.to(precision)
    return linear(a.to(precision), b.to(precision).T, shift).to(wide)


def _is_own_fastest(dtype: torch.dtype) -> bool:
    return OWN_BF16_IS_FASTEST and dtype == torch.bfloat16


def _are_matched(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Anything else is for PyTorch to broadcast, or to refuse."""
    return (
        is_plain(weight)
        and is_plain(bias)
        and x.shape[-1:] == weight.shape[1:]
        and x.numel() > 0 < weight.numel()
        and product_dtype(weight) == dtype
        and weight.is_contiguous()
        and (bias is None or (bias.shape == weight.shape[:1] and bias.dtype == weight.dtype))
    )


def _suits_onednn(rows: int, weight: Tensor) -> bool:
    """In fp32 it is up to twice as fast as MKL with AVX-512, and slower without. No gradient."""
    return (
        bool(_CPU.get("avx512_f"))
        and not torch.compiler.is_compiling()
        and torch.is_inference_mode_enabled()
        and is_plain(weight)
        and rows >= 4
        and rows * weight.numel() >= _PRODUCTS_WORTH_ONEDNN
        and weight.is_contiguous()
        and torch.backends.mkldnn.is_available()
    )


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _by_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = kernels.product(_rows(x), weight.T, bias, torch.bfloat16, torch.bfloat16)
    return result.view(*x.shape[:-1], -1).detach()  # a view could not be changed in place


class _Linear(torch.autograd.Function):
    """In bf16, with no cast copy of the weight, and none of an input that is quick to remake."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.remake, ingredients = recipe_of(x) if ctx.needs_input_grad[1] else (None, ())
        ctx.save_for_backward(weight, *ingredients)
        ctx.dtype = x.dtype
        return _by_kernel(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *ingredients), rows = ctx.saved_tensors, _rows(grad)
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        x_grad = weight_grad = bias_grad = None
        if wants_weight:
            bias_grad = weight.new_empty(len(weight)) if wants_bias else None
            weight_grad = kernels.product(
                rows.T, _rows(ctx.remake(*ingredients)), None, grad.dtype, weight.dtype, bias_grad
            )
        elif wants_bias:
            bias_grad = rows.sum(0, dtype=torch.float32)
        if wants_x:
            x_grad = kernels.product(rows, weight, None, grad.dtype, ctx.dtype)
            x_grad = x_grad.view(*grad.shape[:-1], -1)
        return x_grad, weight_grad, bias_grad

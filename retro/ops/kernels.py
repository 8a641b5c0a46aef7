"""Which fused kernels serve a tensor, and what every set of them provides.

A set of kernels is a module. Its functions know nothing of autograd, sum in fp32, and take fp32,
bf16 and fp16 with any strides.
"""

import importlib
import os
from functools import cache
from typing import Protocol, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from retro.errors import import_extra, require
from retro.ops.backends.cpu import build, calls
from retro.ops.backends.cpu import kernels as cpu_kernels

VARIABLE = "RETRO_KERNELS"
_CHOICES = ("auto", "reference", "triton")
_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})


class Kernels(Protocol):
    NAME: str

    def softmax(
        self, scores: Tensor, scale: float, forbidden: Tensor | None, causal: bool
    ) -> Tensor:
        """Over the last dimension of `scores` [b, heads, q, k]. `forbidden` has their shape.

        If `causal`, query i does not see key j > i + k - q. A row that sees no key has zeros.
        """

    def softmax_backward(self, grad: Tensor, weights: Tensor, scale: float) -> Tensor:
        """The gradient of the scores, from `softmax`'s result and its gradient."""

    def rotate(self, x: Tensor, cos: Tensor, signed_sin: Tensor, backward: bool) -> Tensor:
        """Turn `x` [b, n, heads, size] by fp32 tables [b or 1, n or 1, width], width <= size.

        Channel j < width becomes x[j] cos[j] + x[i] signed_sin[j], where i is (j + width / 2) %
        width. The `backward` pass has signed_sin[i] in that place.
        """

    def paged_attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        block_tables: Tensor,
        documents: Tensor,
        rows: Tensor,
        positions: Tensor,
    ) -> Tensor:
        """From `query` [t, heads, size], over caches [blocks, block size, kv heads, size].

        Token i is at `positions[i]` of sequence `rows[i]`, and sees the keys up to there that have
        its id in `documents` [b, n]. With the id -1 it has zeros. No other slot is used. The four
        index tensors are contiguous int64, and the caches' last dimension is contiguous.
        """

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        """[n, v] -> [n], in fp32."""

    def log_sum_exp_backward(self, logits: Tensor, totals: Tensor, grad: Tensor) -> None:
        """Overwrite contiguous `logits` [n, v] with exp(logits - `totals` [n]) * `grad` [n]."""


def kernels_for(x: Tensor) -> Kernels | None:
    """None calls for the reference path, which is also what `torch.compile` fuses for itself."""
    if x.dtype not in _DTYPES or torch.compiler.is_compiling():
        return None
    if not is_plain(x) or _is_transformed():
        return None
    return kernels_on("cpu" if x.is_cpu else x.device.type)


def is_plain(x: Tensor | None) -> bool:
    """A subclass, such as a fake or a quantised tensor, may have no memory to point a kernel at."""
    return x is None or type(x) in (Tensor, nn.Parameter)


def _is_transformed() -> bool:
    """Tracers, `torch.func` and forward-mode derivatives would not see what a kernel does."""
    return (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > calls.are_reported()  # as to a recording's mode
    )


def suits_cpu_kernels(x: Tensor) -> bool:
    """For the operations that only the C++ kernels have. PyTorch's own serve a GPU.

    They also serve an ordinary pass in fp32, which thus rounds just as transformers does.
    """
    return kernels_for(x) is cpu_kernels and (
        x.dtype != torch.float32
        or torch.is_inference_mode_enabled()
        or torch.is_autocast_enabled("cpu")
    )


def product_dtype(x: Tensor) -> torch.dtype:
    """That in which a matrix product would take `x`."""
    device = x.device.type
    is_cast = x.dtype in _DTYPES and device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


@cache
def kernels_on(device_type: str) -> Kernels | None:
    choice = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    require(choice in _CHOICES, f"{VARIABLE} is {choice!r}; use one of {', '.join(_CHOICES)}")
    is_interpreted = device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if choice == "triton" and (device_type == "cuda" or is_interpreted):
        import_extra("triton", "triton")
        return cast(Kernels, importlib.import_module("retro.ops.backends.cuda.kernels"))
    if choice != "reference" and device_type == "cpu" and build.library():
        return cpu_kernels
    return None


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Without one, calling a kernel directly saves more time than a small call takes."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)

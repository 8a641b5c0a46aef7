"""`CpuBackend`: which calls go to our C++ kernels, and which to PyTorch's libraries."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from retro.ops.attention import AttentionMetadata, AttentionParams, BlockMask, MatchBias
from retro.ops.backends.base import heads_first
from retro.ops.backends.cpu import autograd, kernels
from retro.ops.backends.cpu.autograd import recomputable
from retro.ops.backends.cpu.build import library
from retro.ops.backends.cpu.kernels import empty_like
from retro.ops.backends.cpu.matches import sparse_match_attention
from retro.ops.backends.fused import FusedBackend, Kernels, fits_attention_kernel, mark_empty_rows
from retro.ops.tensors import (
    KERNEL_DTYPES,
    is_eager,
    is_plain,
    matmul_dtype,
    needs_gradient,
    wide_dtype,
)

_CPU = torch.cpu.get_capabilities()
_HAS_FP16 = any(_CPU.get(x) for x in ("avx512_fp16", "amx_fp16", "fp16_arith"))
# With AMX, which our kernel does not use, oneDNN is several times as fast. With no bf16
# instructions at all, PyTorch is dozens of times slower than our kernel, which widens to fp32.
OWN_BF16_IS_FASTEST = bool(_CPU.get("avx2") and not _CPU.get("amx_bf16"))
FEW_ROWS = 64  # up to this many, a matmul is bound by memory, and `kernels.linear` is fastest
_ONEDNN_MIN_MULTIPLIES = 3_000_000  # oneDNN takes 50 microseconds longer to start


class CpuBackend(FusedBackend):
    """The C++ kernels. They need a compiler the first time that they are used on a machine."""

    max_loss_logits = 2**22

    @property
    def kernels(self) -> Kernels:
        return kernels

    def supports_device(self, device_type: str) -> bool:
        return device_type == "cpu" and library() is not None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows, dtype = x.shape[:-1].numel(), matmul_dtype(x)
        is_uncast = x.dtype == weight.dtype == dtype
        if self._accepts_linear(x, weight, bias):
            if rows <= FEW_ROWS and is_uncast and not needs_gradient(x, weight, bias):
                return kernels.linear(x, weight, bias)
            if dtype == torch.bfloat16 and OWN_BF16_IS_FASTEST:
                return _bf16_linear(x, weight, bias, dtype)
            if dtype == torch.float32 and is_uncast and _suits_onednn(rows, weight):
                return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        if dtype == torch.float16 and is_uncast and not _HAS_FP16 and rows > FEW_ROWS // 2:
            # Without fp16 instructions, fp32 is many times faster, and the sums are the same.
            wide_bias = None if bias is None else bias.float()
            return F.linear(x.float(), weight.float(), wide_bias).half()
        return super().linear(x, weight, bias)

    def low_rank_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        is_fp32 = x.dtype == weight.dtype == matmul_dtype(x) == torch.float32
        if is_fp32 and needs_gradient(weight) and self._accepts_linear(x, weight, None):
            return autograd.RecomputingLinear.apply(x, weight)
        return super().low_rank_linear(x, weight)

    def loss_logits(self, hidden: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
        is_bf16 = matmul_dtype(hidden) == torch.bfloat16
        if is_bf16 and OWN_BF16_IS_FASTEST and self._accepts_linear(hidden, table, bias):
            return _bf16_linear(hidden, table, bias, torch.float32)  # not rounded to bf16
        return super().loss_logits(hidden, table, bias)

    def _accepts_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        """Return whether our kernels take these shapes. PyTorch broadcasts or refuses others."""
        return (
            self.accepts("linear", x)
            and is_plain(weight)
            and is_plain(bias)
            and x.shape[-1:] == weight.shape[1:]
            and x.numel() > 0
            and weight.numel() > 0
            and matmul_dtype(weight) == matmul_dtype(x)
            and weight.is_contiguous()
            and (bias is None or (bias.shape == weight.shape[:1] and bias.dtype == weight.dtype))
        )

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        centred: bool,
        epsilon: float,
        feeds_matmuls: bool = False,
    ) -> Tensor:
        if not (self.accepts("norm", x) and is_plain(weight) and x.shape[-1:] == weight.shape):
            return super().norm(x, weight, bias, centred, epsilon)
        dtype = x.dtype
        if feeds_matmuls and dtype == torch.float32:
            dtype = matmul_dtype(x)
        if not needs_gradient(x, weight, bias):
            return kernels.norm(x, weight, bias, centred, epsilon, dtype)
        normalized = empty_like(x, dtype)
        result = autograd.Norm.apply(x, weight, bias, centred, epsilon, normalized)
        return recomputable(result, kernels.norm_affine, normalized, weight, bias)

    def activate(self, kind: str, x: Tensor, up: Tensor | None = None) -> Tensor:
        if not self.accepts("activation", x) or (up is not None and up.shape != x.shape):
            return super().activate(kind, x, up)
        x = x.contiguous()
        if up is not None:
            up = up.contiguous()
        if not needs_gradient(x, up):
            return kernels.activate(kind, x, up)
        result = autograd.Activate.apply(kind, x, up)
        return recomputable(result, partial(kernels.activate, kind), x, up)

    def causal_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        metadata: AttentionMetadata,
        params: AttentionParams,
    ) -> Tensor:
        documents = metadata.documents
        if not _accepts_attention(query, key, value, documents, params):
            return super().causal_attention(query, key, value, metadata, params)
        return _attention(query, key, value, documents.long(), None, params)

    def masked_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        match_bias: MatchBias | None,
        params: AttentionParams,
    ) -> Tensor:
        if not _accepts_attention(query, key, value, mask, params):
            return super().masked_attention(query, key, value, mask, match_bias, params)
        bias = None
        if match_bias is not None:
            shape = len(query), query.shape[2], query.shape[1], key.shape[1]
            bias = match_bias.expanded().expand(shape)
        return _attention(query, key, value, mask.bool(), bias, params)

    def table_match_attention(
        self,
        by_length: Tensor,
        by_neighbor: Tensor,
        match: Tensor,
        tokens: Tensor,
        table: Tensor,
        params: AttentionParams,
    ) -> Tensor:
        scoring = by_length, by_neighbor, match
        # The base class refuses a cap, and a graph needs fixed shapes.
        if params.softcap or not is_eager(table):
            return super().table_match_attention(*scoring, tokens, table, params)
        return sparse_match_attention(*scoring, tokens, table, params.dropout)

    def block_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        """Call PyTorch's kernel in fp32, as in half precision it rounds its sums and is slower."""
        if params.dropout or params.softcap:
            return super().block_attention(query, key, value, mask, params)
        dtype = wide_dtype(query)
        bias = mask.bias(dtype)
        attended, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *heads_first(query, key, value, dtype=dtype),
            is_causal=mask.is_causal,
            attn_mask=bias,
            scale=params.scale,
        )
        return mark_empty_rows(attended, lse, bias, mask)

    def block_attention_backward(
        self, grad: Tensor, saved: list[Tensor], mask: BlockMask, params: AttentionParams
    ) -> list[Tensor]:
        if params.dropout or params.softcap:
            return super().block_attention_backward(grad, saved, mask, params)
        dtype = wide_dtype(grad)
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *heads_first(grad, *saved, dtype=dtype),
            dropout_p=0.0,
            is_causal=mask.is_causal,
            attn_mask=mask.bias(dtype),
            scale=params.scale,
        )
        return [x.transpose(1, 2) for x in grads]


def _bf16_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if needs_gradient(x, weight, bias):
        return autograd.Bf16Linear.apply(x, weight, bias, dtype)
    return autograd.bf16_linear(x, weight, bias, dtype)


def _suits_onednn(rows: int, weight: Tensor) -> bool:
    """Return whether to call oneDNN in fp32. It beats MKL with AVX-512, but has no gradient."""
    return (
        bool(_CPU.get("avx512_f"))
        and torch.is_inference_mode_enabled()
        and rows >= 4
        and rows * weight.numel() >= _ONEDNN_MIN_MULTIPLIES
        and torch.backends.mkldnn.is_available()
    )


def _accepts_attention(
    query: Tensor, key: Tensor, value: Tensor, segment_ids: Tensor, params: AttentionParams
) -> bool:
    return (
        query.dtype in KERNEL_DTYPES
        and not params.dropout
        and (torch.compiler.is_compiling() or is_eager(query))
        and fits_attention_kernel(query, key, value, segment_ids)
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segment_ids: Tensor,
    bias: Tensor | None,
    params: AttentionParams,
) -> Tensor:
    if torch.compiler.is_compiling() or needs_gradient(query, key, value, bias):
        options = params.scale, params.window, params.softcap
        return autograd.Attention.apply(query, key, value, segment_ids, bias, *options)
    return kernels.attention(query, key, value, segment_ids, params, bias)

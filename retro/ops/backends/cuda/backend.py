"""`CudaBackend`: which calls go to flash attention, to our Triton kernels, and to PyTorch."""

import importlib
from collections.abc import Callable
from functools import cached_property
from types import ModuleType
from typing import cast

import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor

from retro.ops.attention import AttentionMetadata, AttentionParams, BlockMask, MatchBias
from retro.ops.backends.base import LOWEST_LOGIT
from retro.ops.backends.cuda import efficient, flash, windows
from retro.ops.backends.fused import FusedBackend, Kernels, fits_attention_kernel, heads_match
from retro.ops.paged import PagedMetadata
from retro.ops.tensors import KERNEL_DTYPES, is_eager, matmul_dtype, needs_gradient

_ALIGNMENT = 16  # cuBLAS is far slower if a matmul's columns are not a multiple of this
_IN_FLASH = ("causal attention", "ring block", "paged prefill")
_IN_TRITON = (
    "softmax",
    "cross-entropy",
    "rotary",
    "masked attention",
    "match attention",
    "paged attention",
    "sampling",
)


class CudaBackend(FusedBackend):
    """The kernels of an NVIDIA GPU.

    It uses a kernel only if `may_use(operation, device, dtype)` is true, which normally means that
    the kernel has passed the self-test on this card.
    """

    max_loss_logits = 2**29  # a gigabyte in bf16

    def __init__(self, may_use: Callable[[str, torch.device, torch.dtype], bool]) -> None:
        self._may_use = may_use

    @cached_property
    def kernels(self) -> Kernels:
        """The Triton kernels, imported on first use: PyTorch's CPU build has no Triton."""
        return cast(Kernels, importlib.import_module("retro.ops.backends.cuda.kernels"))

    def supports_device(self, device_type: str) -> bool:
        return device_type == "cuda"

    def kernel_name(self, operation: str, dtype: torch.dtype) -> str:
        if operation in _IN_TRITON:
            return "Triton"
        if operation in _IN_FLASH and dtype in flash.DTYPES:
            return "Flash"
        if operation.startswith("ring block"):
            return "Memory-efficient"
        return super().kernel_name(operation, dtype)

    def accepts(self, operation: str, x: Tensor) -> bool:
        return super().accepts(operation, x) and self._may_use(operation, x.device, x.dtype)

    def _accepts_operator(self, operation: str, x: Tensor) -> bool:
        """Return whether a kernel that is a custom operator may run, as it can when compiled."""
        return (
            x.dtype in KERNEL_DTYPES
            and (torch.compiler.is_compiling() or is_eager(x))
            and self._may_use(operation, x.device, x.dtype)
        )

    def compiles_well(self, device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
        """Require working Triton, and flash attention, without which a graph has an n x n mask."""
        return (
            flash.supports_heads(dtype, head_size)
            and self._may_use("causal attention", device, dtype)
            and self._may_use("rotary", device, dtype)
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
        result = super().norm(x, weight, bias, centred, epsilon)
        if not feeds_matmuls:
            return result
        # Autocast would make a copy for each matmul, and keep them all for the backward pass.
        return result.to(matmul_dtype(result))

    def loss_logits(self, hidden: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
        padding = -len(table) % _ALIGNMENT
        if padding:
            if bias is None:
                bias = table.new_zeros(len(table))
            bias = F.pad(bias, (0, padding), value=LOWEST_LOGIT)
            table = F.pad(table.to(matmul_dtype(table)), (0, 0, 0, padding))
        return super().loss_logits(hidden, table, bias)

    def causal_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        metadata: AttentionMetadata,
        params: AttentionParams,
    ) -> Tensor:
        if (
            flash.supports(query, params)
            and fits_attention_kernel(query, key, value, metadata.documents)
            and self._accepts_operator("causal attention", query)
        ):
            options = params.scale, params.window
            return flash.causal_attention(query, key, value, list(metadata), *options)[0]
        return super().causal_attention(query, key, value, metadata, params)

    def masked_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        match_bias: MatchBias | None,
        params: AttentionParams,
    ) -> Tensor:
        if not (
            windows.supports(value, params)
            and fits_attention_kernel(query, key, value, mask)
            and self._accepts_operator("masked attention", query)
        ):
            return super().masked_attention(query, key, value, mask, match_bias, params)
        by_length = match = None
        if match_bias is not None:
            by_length = match_bias.table.float().expand(*query.shape[:3], -1)
            match = match_bias.match.expand(*query.shape[:2], key.shape[1])
        return windows.attention(query, key, value, by_length, None, mask, match, params.scale)[0]

    def match_attention(
        self,
        by_length: Tensor,
        by_neighbor: Tensor,
        match: Tensor,
        value: Tensor,
        params: AttentionParams,
    ) -> Tensor:
        if not (
            windows.supports(value, params) and self._accepts_operator("match attention", value)
        ):
            return super().match_attention(by_length, by_neighbor, match, value, params)
        by_length = F.pad(by_length.float(), (1, 0), value=-torch.inf)
        length = match.shape[2] // by_neighbor.shape[1]
        by_key = repeat(by_neighbor.float(), "w r h -> w h (r l)", l=length)
        return windows.attention(None, None, value, by_length, by_key, None, match, 1.0)[0]

    def paged_attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: PagedMetadata,
        params: AttentionParams,
    ) -> Tensor:
        if metadata.is_decoding:
            return super().paged_attention(query, keys, values, metadata, params)
        # The Triton kernel would read all the keys again for each of a prompt's tokens.
        if (
            flash.supports(query, params)
            and heads_match(query, keys, values)
            and not needs_gradient(query)
            and self.accepts("paged prefill", query)
        ):
            return flash.paged_attention(query, keys, values, metadata, params)
        return super(FusedBackend, self).paged_attention(query, keys, values, metadata, params)

    def block_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        if kernel := self._block_kernel(query, mask, params):
            return kernel.block_attention(query, key, value, mask, params)
        return super().block_attention(query, key, value, mask, params)

    def block_attention_backward(
        self, grad: Tensor, saved: list[Tensor], mask: BlockMask, params: AttentionParams
    ) -> list[Tensor]:
        if kernel := self._block_kernel(saved[0], mask, params):
            return kernel.block_attention_backward(grad, saved, mask, params)
        return super().block_attention_backward(grad, saved, mask, params)

    def _block_kernel(
        self, query: Tensor, mask: BlockMask, params: AttentionParams
    ) -> ModuleType | None:
        """Return the module that can compute this block of ring attention, if any can."""
        suits_flash = mask.attn_bias is None and flash.supports(query, params)
        if suits_flash and self.accepts("ring block", query):
            return flash
        if efficient.supports(query, params) and self.accepts("ring block with a bias", query):
            return efficient
        return None

"""Causal attention within documents, on fused kernels and with no [n, n] mask.

Our C++ kernel knows of documents. PyTorch's do not, so for them each document's tokens are gathered
into a row of their own, and rows of similar length share a call. That depends on the data, so it is
a custom operator: `torch.compile` sees one node of fixed shape.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.ops.attention import attention, suits_kernel
from retro.ops.backends.cpu import kernels
from retro.ops.blocks import (
    Visibility,
    attend_block,
    block_gradients,
    empty_gradients,
    empty_results,
)
from retro.ops.masks import PADDING, document_mask

_CAUSAL = Visibility(is_causal=True)


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Tensor,
    dropout: float = 0.0,
    trains: bool = False,
) -> Tensor:
    """Attend from `query` [b, n, heads, size] to `key` and `value` [b, n, kv heads, size].

    `documents` [b, n] is on the CPU. Returns [b, n, heads, size], with zeros at padding. Unless
    the caller `trains`, fp32 is rounded just as transformers rounds it, which is slower.
    """
    if dropout:  # the CPU's fused kernel has none, so this case takes the [n, n] mask
        allowed = ~document_mask(documents.to(query.device))
        return attention(query, key, value, allowed, dropout=dropout)
    is_exact = query.dtype == torch.float32 and not trains
    attended: Tensor = _forward(query, key, value, documents, is_exact)[0]
    return attended


class _Rows(NamedTuple):
    """Documents of similar length, each laid out as a row that is padded on the right."""

    sources: Tensor  # [rows, length]: the index in the flattened batch of each slot's token
    real: Tensor  # [rows, length]
    slots: Tensor  # the indexes of the real slots among the flattened rows

    def gather(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.sources.flatten()).unflatten(0, self.real.shape)

    def scatter(self, rows: Tensor, into: Tensor) -> None:
        found = rows.flatten(0, 1).index_select(0, self.slots)
        into.flatten(0, 1).index_copy_(0, self.sources.flatten()[self.slots], found)


def _is_plain(documents: Tensor) -> bool:
    return bool(((documents == documents[:, :1]) & (documents != PADDING)).all())


def _document_rows(documents: Tensor, device: torch.device) -> Iterator[_Rows]:
    """Group documents by the power of two above their length, so padding at most doubles work."""
    ids = documents.numpy()
    rows, columns = np.nonzero(ids != PADDING)
    order = np.lexsort((ids[rows, columns], rows))
    rows, columns = rows[order], columns[order]
    is_new = (np.diff(rows, prepend=-1) != 0) | (np.diff(ids[rows, columns], prepend=0) != 0)
    starts = np.flatnonzero(is_new)
    lengths = np.diff(starts, append=len(rows))
    tokens = rows * ids.shape[1] + columns
    classes = np.ceil(np.log2(lengths))
    for size_class in np.unique(classes):
        start, length = starts[classes == size_class, None], lengths[classes == size_class, None]
        steps = np.arange(length.max())
        real = steps < length
        arrays = tokens[start + np.minimum(steps, length - 1)], real, np.flatnonzero(real)
        yield _Rows(*(torch.from_numpy(array).to(device) for array in arrays))


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _uses_cpu_kernel(query: Tensor) -> bool:
    """Elsewhere the ring's kernels serve. PyTorch's choice, cuDNN, plans anew for each shape."""
    return query.is_cpu


def _kernel(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if not _uses_cpu_kernel(query):
        attended, log_sum_exp = attend_block(query, key, value, _CAUSAL)
        return attended.to(query.dtype), log_sum_exp
    attended, log_sum_exp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *_heads_first(query, key, value), is_causal=True
    )
    return attended.transpose(1, 2), log_sum_exp.transpose(1, 2)


def _kernel_backward(grad: Tensor, *saved: Tensor) -> list[Tensor]:
    if not _uses_cpu_kernel(grad):
        query, key, value, attended, log_sum_exp = saved
        grads = block_gradients(grad, query, key, value, attended, log_sum_exp, _CAUSAL)
        return [x.to(grad.dtype) for x in grads]
    grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *_heads_first(grad, *saved), dropout_p=0.0, is_causal=True
    )
    return _heads_first(*grads)


@torch.library.custom_op("retro::causal_attention", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, documents: Tensor, is_exact: bool
) -> list[Tensor]:
    if not is_exact and suits_kernel(query, key, value, documents):
        totals = query.new_empty(query.shape[:3], dtype=torch.float32)
        return [kernels.attention(query, key, value, documents.long(), None, totals), totals]
    if _is_plain(documents):
        return [x.contiguous() for x in _kernel(query, key, value)]
    outputs = [x.zero_() for x in empty_results(query, key, value, documents)]
    for rows in _document_rows(documents, query.device):
        results = _kernel(*map(rows.gather, (query, key, value)))
        for result, output in zip(results, outputs, strict=True):
            rows.scatter(result, output)
    return outputs


@torch.library.custom_op("retro::causal_attention_backward", mutates_args=())
def _backward(grad: Tensor, saved: list[Tensor], documents: Tensor, is_exact: bool) -> list[Tensor]:
    query, key, value, *results = saved
    if not is_exact and suits_kernel(query, key, value, documents):
        return kernels.attention_backward(grad, query, key, value, documents.long(), None, *results)
    if _is_plain(documents):
        return [x.contiguous() for x in _kernel_backward(grad, *saved)]
    grads = [x.zero_() for x in empty_gradients(grad, saved, documents)]
    for rows in _document_rows(documents, grad.device):
        # A padded slot repeats its row's last token, which must not be counted twice.
        row_grad = rows.gather(grad) * rows.real[:, :, None, None]
        results = _kernel_backward(row_grad, *map(rows.gather, saved))
        for result, total in zip(results, grads, strict=True):
            rows.scatter(result, total)
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *heads, documents, ctx.is_exact = inputs
    ctx.save_for_backward(*heads, *output, documents)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    *saved, documents = ctx.saved_tensors
    return *_backward(grads[0], saved, documents, ctx.is_exact), None, None


_forward.register_fake(empty_results)
_backward.register_fake(empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)

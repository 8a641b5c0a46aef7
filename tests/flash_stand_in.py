"""PyTorch's two flash attention operators for the CPU, so that the code around them can be tested.

They follow the CUDA kernels' conventions for packed segments, and assert what those demand.
"""

import itertools
from functools import cache

import torch

from retro.ops.backends.cuda.backend import CudaBackend

# The CUDA back end without its Triton kernels, which a CPU can only interpret.
FLASH_ONLY = CudaBackend(lambda operation, *_: operation in ("causal attention", "ring block"))


def _segments(query, key, value, starts_q, starts_k, max_q, max_k, is_causal, scale, options):
    """Yield each segment's queries and keys as slices, and its scores [heads, q, k]."""
    assert query.dtype == key.dtype == value.dtype
    assert query.dtype in (torch.bfloat16, torch.float16)
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert starts_q.dtype == starts_k.dtype == torch.int32
    assert (starts_q[-1], starts_k[-1]) == (len(query), len(key))
    assert 0 < starts_q.diff().min() <= starts_q.diff().max() <= max_q
    assert 0 < starts_k.diff().min() <= starts_k.diff().max() <= max_k
    spans = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (starts_q, starts_k))
    for rows, columns in zip(*spans, strict=True):
        scores = torch.einsum("qhe,khe->hqk", query[rows].float(), _repeat_kv(key[columns], query))
        queries, keys = scores.shape[1:]
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
        masked = (ahead > 0) & is_causal
        if "window_size_left" in options:
            masked |= (-ahead > options["window_size_left"]) | (
                ahead > options["window_size_right"]
            )
        yield rows, columns, (scale * scores).masked_fill(masked, -torch.inf)


def _repeat_kv(x, query):
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], 1)


def _forward(query, key, value, *arguments, scale, **options):
    *layout, dropout, is_causal, _ = arguments
    assert not dropout
    attended, lse = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for rows, columns, scores in _segments(query, key, value, *layout, is_causal, scale, options):
        lse[:, rows] = scores.logsumexp(-1)
        attended[rows] = torch.einsum(
            "hqk,khe->qhe", scores.softmax(-1), _repeat_kv(value[columns], query)
        )
    return attended, lse, *torch.empty(3, 0)


def _backward(grad, query, key, value, attended, lse, *arguments, scale, **options):
    *layout, _, is_causal, _, _ = arguments
    assert (lse.shape, lse.dtype) == ((query.shape[1], len(query)), torch.float32)
    assert grad.dtype == attended.dtype == query.dtype
    assert lse.is_contiguous()
    grads = [torch.empty_like(x) for x in (query, key, value)]
    for rows, columns, scores in _segments(query, key, value, *layout, is_causal, scale, options):
        weights, grad_out = (scores - lse[:, rows, None]).exp(), grad[rows].float()
        delta = (grad_out * attended[rows]).sum(-1).T[..., None]
        products = torch.einsum("qhe,khe->hqk", grad_out, _repeat_kv(value[columns], query))
        score_grad = scale * weights * (products - delta)
        grads[0][rows] = torch.einsum("hqk,khe->qhe", score_grad, _repeat_kv(key[columns], query))
        for into, pair in (
            (grads[1], (score_grad, query[rows].float())),
            (grads[2], (weights, grad_out)),
        ):
            into[columns] = (
                torch.einsum("hqk,qhe->khe", *pair).unflatten(1, (key.shape[1], -1)).sum(2)
            )
    return tuple(grads)


@cache
def install():
    """Register both operators. They stay registered because the cache keeps the library alive."""
    library = torch.library.Library("aten", "IMPL")
    without_autocast = torch.autocast("cpu", enabled=False)
    library.impl("_flash_attention_forward", without_autocast(_forward), "CPU")
    library.impl("_flash_attention_backward", without_autocast(_backward), "CPU")
    return library

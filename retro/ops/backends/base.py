"""`Backend`: the operations that layers call, implemented in plain PyTorch for any device.

A faster back end overrides the methods that it has kernels for. If a kernel does not support a
dtype, a shape or an option, the override falls back by calling `super()`.

Attention takes queries [b, q, heads, size], and keys and values [b, k, kv heads, size]. It returns
the queries' shape, with zeros for a query that sees no key. A mask is true where attention is
allowed. Any `softcap` applies to the scaled dot products, before a bias or a mask. Only
`causal_attention` and `paged_attention` read `window`: the others find it in their masks.
"""

import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from retro.ops.attention import AttentionMetadata, AttentionParams, BlockMask, MatchBias
from retro.ops.masks import PADDING, document_mask
from retro.ops.paged import PagedMetadata, read_cache
from retro.ops.rotary import Rotation
from retro.ops.sampling import NOT_FINITE, race_times, sampling_weights
from retro.ops.tensors import is_eager, matmul_dtype, needs_gradient, wide_dtype

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
}
LOWEST_LOGIT = -3e4  # for padding columns: it fits in fp16, and its probability is zero
# cuDNN is left out: it makes a new plan for each shape, so for every document and decoding step.
_CUDA_SDPA = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_QUERY_SLICE = 256  # how many queries are attended at once, under a sliding window or a soft cap


class Backend:
    """The reference back end, and the base class of all others."""

    max_loss_logits = 2**24  # how many logits the loss may hold at once

    def supports_device(self, device_type: str) -> bool:
        """Return whether this back end runs on a kind of device. Others keep their default."""
        return True

    def loss_rows(self, vocab_size: int) -> int:
        """Return how many tokens the loss takes at once. Fewer than 512 make a slow matmul."""
        return max(512, self.max_loss_logits // vocab_size)

    def kernel_name(self, operation: str, dtype: torch.dtype) -> str:
        """Return the name that `retro doctor` shows for the kernel of a checked `operation`."""
        return "PyTorch"

    def compiles_well(self, device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
        """Return whether `torch.compile` is known to work on `device`, and to speed it up."""
        return False

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute `F.linear`: `x` [..., in] and `weight` [out, in] give [..., out]."""
        return F.linear(x, weight, bias)

    def low_rank_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """Compute `linear` for LoRA's A [rank, in]. Nothing else needs `x` in the backward pass."""
        return self.linear(x, weight)

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        centred: bool,
        epsilon: float,
        feeds_matmuls: bool = False,
    ) -> Tensor:
        """Apply LayerNorm if `centred`, or else RMSNorm, over the last dimension.

        `feeds_matmuls` says that only matmuls read the result, so it may be returned in autocast's
        dtype.
        """
        if not centred and x.itemsize < weight.itemsize:  # PyTorch has no kernel for the mixture
            return F.rms_norm(x.to(weight.dtype), list(weight.shape), weight, epsilon).to(x.dtype)
        if not centred:
            return F.rms_norm(x, list(weight.shape), weight, epsilon)
        if x.is_cpu and weight.itemsize == 2 and needs_gradient(weight):
            # PyTorch would sum the weight's gradient over the rows in half precision.
            wide_bias = None if bias is None else bias.float()
            wide = F.layer_norm(x.float(), weight.shape, weight.float(), wide_bias, epsilon)
            return wide.to(x.dtype)
        return F.layer_norm(x, weight.shape, weight, bias, epsilon)

    def activate(self, kind: str, x: Tensor, up: Tensor | None = None) -> Tensor:
        """Apply one of `ACTIVATIONS` to `x`, and multiply by any `up` of the same shape."""
        activated = ACTIVATIONS[kind](x)
        if up is None:
            return activated
        return activated * up

    def rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Apply RoPE to the leading channels of `x` [..., n, heads, size], and keep the rest."""
        width = rotation.cos.shape[-1]
        if not width:
            return x
        if width != x.shape[-1]:
            return torch.cat([_rotate_all(x[..., :width], rotation), x[..., width:]], -1)
        return _rotate_all(x, rotation)

    def softmax(
        self, scores: Tensor, scale: float = 1.0, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """Scale and mask `scores` [b, heads, q, k], and take their softmax, summing in fp32.

        `mask` broadcasts to that shape. If `causal`, the queries are the last of the keys, and none
        sees a later one. A row that sees no key has zeros. Only `retro.compat.neox` calls this. It
        is part of the back end so that its kernels are checked like the others.
        """
        wide = scores.to(wide_dtype(scores)) * scale
        if mask is not None:
            wide = wide.where(mask, -torch.inf)
        if causal:
            queries, keys = scores.shape[-2:]
            earlier = scores.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
            wide = wide.where(earlier, -torch.inf)
        is_empty = (wide == -torch.inf).all(-1, keepdim=True)
        return (wide.masked_fill(is_empty, 0).softmax(-1) * ~is_empty).to(scores.dtype)

    def loss_logits(self, hidden: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
        """Return the logits of `hidden` [n, d] against `table` [v, d], for `select_logits`.

        Unlike `linear`, this may return a wider dtype, or pad the columns with `LOWEST_LOGIT`.
        """
        return self.linear(hidden, table, bias)

    def select_logits(self, logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `logits` [n, v] of `ids` [n, k], and each row's log-sum-exp [n, 1].

        Both are in fp32 at least. Their difference is a log-probability.
        """
        wide = logits.to(wide_dtype(logits))
        return wide.gather(-1, ids), wide.logsumexp(-1, keepdim=True)

    def sample(self, logits: Tensor, options: Tensor, keys: Tensor) -> Tensor:
        """Draw a token [n] from each row of `logits` [n, v], or return `NOT_FINITE` for it.

        `options` [n, 3], in fp32, holds each row's temperature, top_k and top_p, and `keys` [n]
        decide its noise. A temperature of 0 takes the first of the likeliest tokens.
        """
        logits = logits.float()
        largest, tokens = logits.max(-1)
        is_drawn = (options[:, 0] > 0) & largest.isfinite()
        if is_drawn.any():
            weights = sampling_weights(logits[is_drawn], options[is_drawn])
            tokens[is_drawn] = (weights / race_times(keys[is_drawn], logits.shape[1])).argmax(-1)
        return tokens.where(largest.isfinite(), NOT_FINITE)

    def causal_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        metadata: AttentionMetadata,
        params: AttentionParams,
    ) -> Tensor:
        """Attend from each token to those up to it in its document. Padding gets zeros."""
        documents = metadata.documents
        if query.is_meta or not is_eager(query):
            mask = document_mask(documents, params.window)
            return self.masked_attention(query, key, value, mask, None, params)
        # A segment needs only the causal mask. Consecutive ones of equal length form a batch.
        runs = itertools.groupby(metadata.segment_lengths().tolist())
        shapes = [(len(list(run)), length) for length, run in runs]
        sizes = [count * length for count, length in shapes]
        batches = (metadata.pack(x).split(sizes) for x in (query, key, value))
        attended = []
        for shape, *heads in zip(shapes, *batches, strict=True):
            query, key, value = (x.unflatten(0, shape) for x in heads)
            attended.append(_attend_causally(query, key, value, params).flatten(0, 1))
        return metadata.unpack(torch.cat(attended)) * (documents != PADDING)[..., None, None]

    def masked_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        match_bias: MatchBias | None,
        params: AttentionParams,
    ) -> Tensor:
        """Attend to the keys where `mask` [b, k] or [b, q, k] is true, with no causal order."""
        if mask.ndim == 2:
            mask = mask[:, None]
        # A query without keys attends to its padding instead, which keeps every gradient finite.
        has_keys = mask.any(-1, keepdim=True)
        bias = query.new_zeros(()) if match_bias is None else match_bias.expanded().to(query.dtype)
        bias = bias.where((mask | ~has_keys)[:, None], -torch.inf)
        return _sdpa(query, key, value, bias, params) * has_keys[..., None]

    def match_attention(
        self,
        by_length: Tensor,
        by_neighbor: Tensor,
        match: Tensor,
        value: Tensor,
        params: AttentionParams,
    ) -> Tensor:
        """Average `value` [w, k, kv heads, size] into [w, s, heads, size], by match lengths.

        Each of w windows has s queries, and k tokens from r neighbours. `match` [w, s, k] holds the
        match lengths, with 0 at tokens that are not read. A token's score is the entry of
        `by_length` [w, s, heads, MAX_MATCH] for its length, plus the entry of `by_neighbor` [w, r,
        heads] for its neighbour. The softmax has one more entry, with the score 0 and no value, so
        a query can read nothing.
        """
        assert not params.softcap, "match attention has no dot products to cap"
        lengths = repeat(match.long(), "w s k -> w s h k", h=by_length.shape[2])
        scores = F.pad(by_length, (1, 0), value=-torch.inf).gather(-1, lengths)
        scores = scores.unflatten(-1, (by_neighbor.shape[1], -1))
        scores = scores + rearrange(by_neighbor, "w r h -> w 1 h r 1")
        weights = F.pad(scores.flatten(-2), (0, 1)).softmax(-1)[..., :-1].to(value.dtype)
        grouped = rearrange(weights, "w s (kv g) k -> w kv (s g) k", kv=value.shape[2])
        attended = F.dropout(grouped, params.dropout) @ value.transpose(1, 2)
        return rearrange(attended, "w kv (s g) e -> w s (kv g) e", s=match.shape[1])

    def table_match_attention(
        self,
        by_length: Tensor,
        by_neighbor: Tensor,
        match: Tensor,
        tokens: Tensor,
        table: Tensor,
        params: AttentionParams,
    ) -> Tensor:
        """Run `match_attention` on the rows `tokens` [w, k] of `table` [v, kv heads, size]."""
        value = look_up(table, tokens).to(table.dtype)
        return self.match_attention(by_length, by_neighbor, match, value, params)

    def paged_attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: PagedMetadata,
        params: AttentionParams,
    ) -> Tensor:
        """Attend causally from `query` [t, heads, size] to a paged KV cache.

        `keys` and `values` are [blocks, block size, kv heads, size]. This form gathers a copy.
        """
        groups, order = metadata.grouped
        attended = []
        for tokens, slots, mask in groups:
            key, value = (read_cache(x, slots).to(query.dtype) for x in (keys, values))
            is_sliced = params.softcap or params.limits(key.shape[1])
            size = _QUERY_SLICE if is_sliced else tokens.shape[1]
            parts = []
            for queries, seen in zip(
                query[tokens].split(size, 1), mask.split(size, 1), strict=True
            ):
                if params.window is not None:
                    later = seen.flip(-1).cumsum(-1).flip(-1)  # the keys seen from this one on
                    seen = seen & (later <= params.window)
                parts.append(self.masked_attention(queries, key, value, seen, None, params))
            attended.append(torch.cat(parts, 1))
        return torch.cat([x.flatten(0, 1) for x in attended]).index_select(0, order)

    def block_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        """Attend to one block of ring attention's keys, without autograd.

        Returns the output, and the log-sum-exp [b, q, heads] with which blocks are merged. That is
        in fp32 at least, and is -inf for a query that sees no key.
        """
        query, key, value = heads_first(query, key, value, dtype=wide_dtype(query))
        key, value = repeat_kv(query, key, value)
        scores = _mask_block(_scores(query, key, params), mask)
        lse = scores.logsumexp(-1)
        weights = (scores - lse[..., None]).exp().nan_to_num(0.0)
        attended = (weights * _dropout_mask(weights, mask, params)) @ value
        return attended.transpose(1, 2), lse.transpose(1, 2)

    def block_attention_backward(
        self, grad: Tensor, saved: list[Tensor], mask: BlockMask, params: AttentionParams
    ) -> list[Tensor]:
        """Return one block's contribution to dQ, dK and dV.

        `saved` holds the block's query, key and value, then the output and the log-sum-exp over all
        blocks. The log-sum-exp must be finite.
        """
        wide = heads_first(grad, *saved, dtype=wide_dtype(grad))
        grad, query, grouped_key, value, attended, lse = wide
        key, value = repeat_kv(query, grouped_key, value)
        scores = _scores(query, key, params)
        slopes: Tensor | float = params.scale  # of the scores, against the dot products
        if params.softcap:
            slopes = params.scale * (1 - (scores / params.softcap).square())
        weights = (_mask_block(scores, mask) - lse[..., None]).exp()
        del scores
        keep = _dropout_mask(weights, mask, params)
        delta = (grad * attended).sum(-1, keepdim=True)
        score_grad = weights * (grad @ value.mT * keep - delta) * slopes
        grads = sum_kv_grads(grouped_key, score_grad.mT @ query, (weights * keep).mT @ grad)
        return [x.transpose(1, 2) for x in (score_grad @ key, *grads)]


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    """Return the rows `ids` of `table` [v, ...].

    They are in fp32 at least, because a row's gradient sums over many tokens.
    """
    wide = table.flatten(1).to(wide_dtype(table))
    return F.embedding(ids, wide).unflatten(-1, table.shape[1:])


def heads_first(*tensors: Tensor, dtype: torch.dtype | None = None) -> list[Tensor]:
    """Transpose [b, n, heads, ...] to [b, heads, n, ...], with contiguous channels."""
    return [x.to(dtype or x.dtype).contiguous().transpose(1, 2) for x in tensors]


def repeat_kv(query: Tensor, *grouped: Tensor) -> list[Tensor]:
    """Repeat keys or values [b, kv heads, ...] for the heads of `query` [b, heads, ...]."""
    repeats = query.shape[1] // grouped[0].shape[1]
    if repeats <= 1:
        return list(grouped)
    return [x.repeat_interleave(repeats, 1) for x in grouped]


def sum_kv_grads(key: Tensor, *grads: Tensor) -> list[Tensor]:
    """Undo `repeat_kv` for gradients: sum over the query heads that share each head of `key`."""
    return [grad.unflatten(1, (key.shape[1], -1)).sum(2) for grad in grads]


def _rotate_all(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = (table.to(x.dtype) for table in rotation)
    # addcmul would round differently from transformers, and Pythia magnifies that error to 0.1.
    return x * cos + x.roll(cos.shape[-1] // 2, -1) * sin


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """Attend causally within each row, which is one document.

    Under a window or a cap this takes a slice of the queries at a time, and the backward pass
    computes each slice again, so that no mask or scores are kept.
    """
    if not (params.softcap or params.limits(query.shape[1])):
        return _sdpa(query, key, value, None, params)
    # Split once, as the gradient of each separate slicing would be as large as the whole.
    queries, keys, values = (x.split(_QUERY_SLICE, 1) for x in (query, key, value))
    attend: Callable[..., Tensor] = _attend_slice
    if needs_gradient(query, key, value):
        attend = partial(checkpoint, _attend_slice, use_reentrant=False)
    reach = math.ceil(((params.window or query.shape[1]) - 1) / _QUERY_SLICE)  # in earlier slices
    attended = []
    for number, own_queries in enumerate(queries):
        seen = slice(max(0, number - reach), number + 1)
        attended.append(attend(own_queries, keys[seen], values[seen], params))
    return torch.cat(attended, 1)


def _attend_slice(
    query: Tensor, keys: tuple[Tensor, ...], values: tuple[Tensor, ...], params: AttentionParams
) -> Tensor:
    """Attend causally to consecutive slices of `keys` and `values`. The last is the queries'."""
    key, value = torch.cat(keys, 1), torch.cat(values, 1)
    earlier = key.shape[1] - query.shape[1]
    mask = query.new_ones(query.shape[1], key.shape[1], dtype=torch.bool).tril(earlier)
    if params.window is not None:
        mask = mask.triu(earlier - params.window + 1)
    return _sdpa(query, key, value, query.new_zeros(()).where(mask[None, None], -torch.inf), params)


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, params: AttentionParams
) -> Tensor:
    """Call PyTorch's attention with a `bias` [b, heads or 1, q or 1, k], or else causally."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    key, value = repeat_kv(query, key, value)  # not every CUDA kernel supports grouped heads
    if params.softcap:
        assert bias is not None, "`_attend_causally` gives a mask"
        return _capped_attention(query, key, value, bias, params).transpose(1, 2)
    with sdpa_kernel(_CUDA_SDPA) if query.is_cuda else nullcontext():
        attended = F.scaled_dot_product_attention(
            query, key, value, bias, params.dropout, is_causal=bias is None, scale=params.scale
        )
    return attended.transpose(1, 2)


def _capped_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, params: AttentionParams
) -> Tensor:
    """Attend among tensors [b, heads, n, size] step by step, as PyTorch's kernels have no cap."""
    dtype, wide = matmul_dtype(query), wide_dtype(query)
    # In bf16, a score near a cap of 50 would be rounded to a multiple of 0.25.
    with nullcontext() if query.is_meta else torch.autocast(query.device.type, enabled=False):
        weights = (_scores(query.to(wide), key.to(wide), params) + bias).softmax(-1)
        return (F.dropout(weights, params.dropout) @ value.to(wide)).to(dtype)


def _scores(query: Tensor, key: Tensor, params: AttentionParams) -> Tensor:
    """Return the scaled and capped dot products of tensors [b, heads, n, size]."""
    if params.softcap:
        return (query @ key.mT * (params.scale / params.softcap)).tanh() * params.softcap
    return query @ key.mT * params.scale


def _mask_block(scores: Tensor, mask: BlockMask) -> Tensor:
    """Apply `mask` to a block's `scores`, in place, and return them."""
    bias = mask.bias(scores.dtype)
    if bias is not None:
        scores += bias
    if mask.is_causal:
        scores += scores.new_full(scores.shape[2:], -torch.inf).triu(1)
    return scores


def _dropout_mask(weights: Tensor, mask: BlockMask, params: AttentionParams) -> Tensor | float:
    """Return the factors by which dropout multiplies a block's `weights`."""
    if not params.dropout:
        return 1.0
    generator = torch.Generator(weights.device).manual_seed(mask.seed)
    keep = weights.new_empty(weights.shape).bernoulli_(1 - params.dropout, generator=generator)
    return keep / (1 - params.dropout)

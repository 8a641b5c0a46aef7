"""The checks behind `retro doctor` and the GPU's self-test.

Each check calls one operation of a back end as a model would, and compares its values and gradients
with a reference in fp64. A new method of `Backend` needs cases here, and an entry in `_OPERATIONS`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.ops import reference
from retro.ops.attention import (
    AttentionMetadata,
    AttentionParams,
    BlockDocuments,
    BlockMask,
    MatchBias,
)
from retro.ops.backends.base import ACTIVATIONS, Backend
from retro.ops.backends.cpu import calls
from retro.ops.backends.cpu.backend import CpuBackend
from retro.ops.backends.cuda.backend import CudaBackend
from retro.ops.chunks import MAX_MATCH
from retro.ops.masks import PADDING, document_mask, same_document
from retro.ops.paged import PagedMetadata
from retro.ops.rotary import rotary_angles, rotation_by

# Relative to the largest value. Wrong indexes or masks give errors near 1, and TF32 gives 5e-4.
_TOLERANCES = {torch.float32: 5e-5, torch.bfloat16: 2**-5, torch.float16: 2**-8}
_HEADS, _KV_HEADS = 4, 2
_ROWS, _WIDTH = 301, 131  # enough to be shared among threads
_PARAMS = AttentionParams(scale=0.1)
_CAPPED = _PARAMS._replace(softcap=0.25)  # low enough to change every result
_BASE = Backend()

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Check:
    """The result of checking one operation."""

    operation: str
    use: str  # training or decoding
    kernel: str
    difference: float | None  # the largest error, relative to the largest value of its tensor
    passed: bool
    error: str | None = None  # why the kernel could not run at all


class _Case(NamedTuple):
    """A back end's function, the reference that it must match, and the inputs for both."""

    actual: Function
    expected: Function
    inputs: Sequence[Tensor]


class _Cases:
    """Builds random test cases. Each method with an entry in `_OPERATIONS` yields some."""

    def __init__(self, backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
        self._backend, self._device, self._dtype = backend, device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, self._dtype)

    def _integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self._generator).to(self._device)

    def _heads(self, queries: int, keys: int, size: int) -> list[Tensor]:
        keys_and_values = self.draw(2, keys, _KV_HEADS, 2, size).unbind(3)
        return [self.draw(2, queries, _HEADS, size), *keys_and_values]

    def _against_base(self, method: str, *inputs: Tensor, **options: object) -> _Case:
        actual, expected = (partial(getattr(x, method), **options) for x in (self._backend, _BASE))
        return _Case(actual, expected, inputs)

    def softmax(self) -> Iterator[_Case]:
        mask = self._integers(3, 2, 1, 1, 37) > 0
        mask[0] = False
        scores = self.draw(2, _HEADS, 37, 37)
        yield self._against_base("softmax", scores, scale=0.5, mask=mask, causal=True)

    def cross_entropy(self) -> Iterator[_Case]:
        ids = self._integers(2100, 37, 3)
        ids[:, 1] = ids[:, 0]

        def actual(hidden: Tensor, table: Tensor, bias: Tensor) -> Tensor:
            logits = self._backend.loss_logits(hidden, table, bias)
            return torch.sub(*self._backend.select_logits(logits, ids))

        def expected(hidden: Tensor, table: Tensor, bias: Tensor) -> Tensor:
            return _BASE.linear(hidden, table, bias).log_softmax(-1).gather(-1, ids)

        yield _Case(actual, expected, [self.draw(37, 24), self.draw(2100, 24) / 5, self.draw(2100)])

    def causal_attention(self) -> Iterator[_Case]:
        documents = torch.arange(200).repeat(2, 1) // torch.tensor([[150], [70]])
        documents[0, :3] = documents[1, 60:70] = PADDING
        yield self._causal(documents, 64, _PARAMS)
        documents[0, 20:23] = PADDING  # within a document
        yield self._causal(documents, 24, _PARAMS._replace(window=50))
        yield self._causal(documents[:, :40], 24, _CAPPED._replace(window=9))

    def _causal(self, documents: Tensor, size: int, params: AttentionParams) -> _Case:
        metadata = AttentionMetadata.of(documents.clone(), self._device)
        mask = document_mask(metadata.documents, params.window)
        return _Case(
            partial(self._backend.causal_attention, metadata=metadata, params=params),
            partial(_reference_with(params), mask=mask),
            self._heads(documents.shape[1], documents.shape[1], size),
        )

    def masked_attention(self) -> Iterator[_Case]:
        """Cover the presets' shapes, the largest tiles, and tiles that are only partly filled."""
        yield self._masked(128, 128, 64, is_biased=False)
        yield self._masked(64, 128, 64, is_biased=True)
        yield self._masked(64, 128, 128, is_biased=True)
        yield self._masked(37, 70, 24, is_biased=True)
        yield self._masked(9, 20, 24, is_biased=True, params=_CAPPED)

    def _masked(
        self, queries: int, keys: int, size: int, is_biased: bool, params: AttentionParams = _PARAMS
    ) -> _Case:
        mask, match = self._integers(5, 2, keys) > 0, self._match(queries, keys)
        mask[0] = False

        def actual(
            query: Tensor, key: Tensor, value: Tensor, table: Tensor | None = None
        ) -> Tensor:
            bias = None if table is None else MatchBias(table, match)
            return self._backend.masked_attention(query, key, value, mask, bias, params)

        def expected(
            query: Tensor, key: Tensor, value: Tensor, table: Tensor | None = None
        ) -> Tensor:
            bias = None if table is None else table[:, match.long()].transpose(0, 1)
            return _reference_with(params)(query, key, value, mask[:, None], bias)

        tables = [self.draw(_HEADS, MAX_MATCH + 1)] if is_biased else []
        return _Case(actual, expected, [*self._heads(queries, keys, size), *tables])

    def _match(self, queries: int, keys: int) -> Tensor:
        return self._integers(MAX_MATCH + 1, 2, queries, keys).to(torch.uint8)

    def match_attention(self) -> Iterator[_Case]:
        match = self._match(16, 96) * (self._integers(8, 2, 16, 96) == 0)

        def actual(by_length: Tensor, by_neighbor: Tensor, value: Tensor) -> Tensor:
            scores = by_length.float(), by_neighbor.float()
            return self._backend.match_attention(*scores, match, value, _PARAMS)

        def expected(by_length: Tensor, by_neighbor: Tensor, value: Tensor) -> Tensor:
            return reference.match_attention(by_length, by_neighbor, match, value)

        scores = self.draw(2, 16, _HEADS, MAX_MATCH), self.draw(2, 3, _HEADS)
        yield _Case(actual, expected, [*scores, self.draw(2, 96, _KV_HEADS, 32)])

        tokens = self._integers(50, 2, 96)

        def from_table(by_length: Tensor, by_neighbor: Tensor, table: Tensor) -> Tensor:
            scores = by_length.float(), by_neighbor.float()
            return self._backend.table_match_attention(*scores, match, tokens, table, _PARAMS)

        yield _Case(
            from_table,
            lambda by_length, by_neighbor, table: expected(by_length, by_neighbor, table[tokens]),
            [*scores, self.draw(50, _KV_HEADS, 32)],
        )

    def ring_block(self) -> Iterator[_Case]:
        queries, keys = np.arange(40)[None] // [[15], [40]], np.arange(72)[None] // [[50], [9]]
        keys[1, :3] = PADDING
        ids = (torch.from_numpy(x).to(self._device) for x in (queries, keys))
        mask = BlockMask(documents=BlockDocuments(queries, keys, self._device))
        yield self._block(mask, same_document(*ids))
        everything = torch.ones(1, 40, 40, dtype=torch.bool, device=self._device)
        yield self._block(BlockMask(is_causal=True), everything.tril())
        yield self._block(BlockMask(is_causal=True), everything.tril(), _CAPPED)

    def ring_block_with_a_bias(self) -> Iterator[_Case]:
        """Cover the blocks that a sliding window cuts too, as it becomes such a bias."""
        visible = self._integers(3, 2, 40, 40) > 0
        bias = self.draw(2, 1, 40, 40).where(visible[:, None], -torch.inf)
        yield self._block(BlockMask(is_causal=True, attn_bias=bias), visible.tril())
        yield self._block(BlockMask(attn_bias=bias), visible, _CAPPED)

    def _block(self, mask: BlockMask, visible: Tensor, params: AttentionParams = _PARAMS) -> _Case:
        bias = None if mask.attn_bias is None else mask.attn_bias.nan_to_num(neginf=0)
        return _Case(
            lambda *heads: _OneBlock.apply(*heads, self._backend, mask, params),
            partial(_reference_with(params), mask=visible, attn_bias=bias),
            self._heads(visible.shape[1], visible.shape[2], 64),
        )

    def rotary(self) -> Iterator[_Case]:
        positions = torch.arange(37, device=self._device)
        for size, width in ((24, 16), (64, 64)):
            rotation = rotation_by(rotary_angles(positions[:, None], width, 1e4).repeat(1, 1, 2))
            yield _Case(
                partial(self._backend.rotate, rotation=rotation),
                partial(reference.rotate, positions=positions, width=width, base=1e4),
                [self.draw(2, 37, _HEADS, size)],
            )

    def norm(self) -> Iterator[_Case]:
        inputs = self.draw(_ROWS, _WIDTH), *self.draw(2, _WIDTH)
        yield self._against_base("norm", *inputs, centred=True, epsilon=1e-5)
        yield self._against_base("norm", *inputs[:2], bias=None, centred=False, epsilon=1e-5)

    def activation(self) -> Iterator[_Case]:
        x, up = self.draw(2, _ROWS, _WIDTH)
        for kind in ACTIVATIONS:
            actual, expected = (partial(y.activate, kind) for y in (self._backend, _BASE))
            yield _Case(actual, expected, [x])
            yield _Case(actual, expected, [x, up])

    def linear(self, rows: int = _ROWS) -> Iterator[_Case]:
        weight, bias = self.draw(_ROWS, _WIDTH) / 12, self.draw(_ROWS)
        yield self._against_base("linear", self.draw(rows, _WIDTH), weight, bias)
        yield self._against_base("linear", self.draw(rows, _WIDTH), weight)
        yield self._against_base("low_rank_linear", self.draw(rows, _WIDTH), weight[:8])

    def paged_attention(self) -> Iterator[_Case]:
        yield self._paged(new_tokens=1, size=24)
        yield self._paged(new_tokens=1, size=128)
        yield self._paged(new_tokens=1, size=64, length=1100)  # whose keys are split up
        yield self._paged(new_tokens=1, size=24, params=_CAPPED._replace(window=5))

    def paged_prefill(self) -> Iterator[_Case]:
        yield self._paged(new_tokens=7, size=24)
        yield self._paged(new_tokens=7, size=24, params=_PARAMS._replace(window=5))
        yield self._paged(new_tokens=7, size=24, params=_CAPPED)

    def _paged(
        self, new_tokens: int, size: int, length: int = 37, params: AttentionParams = _PARAMS
    ) -> _Case:
        blocks, lengths = 2 * (length // 16 + 1), np.array([length, 9])
        tables = torch.randperm(blocks, generator=self._generator).view(2, -1).numpy()
        documents = np.zeros((2, length), dtype=np.int64)
        documents[0, 5] = documents[0, -3] = documents[1, 3] = PADDING
        documents[1, 6:] = 1
        metadata = PagedMetadata(tables, lengths - new_tokens, lengths, documents, 16, self._device)

        def expected(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            options = params.scale, params.window, params.softcap
            return reference.paged_attention(query, keys, values, *metadata.indexes, *options)

        return _Case(
            partial(self._backend.paged_attention, metadata=metadata, params=params),
            expected,
            [self.draw(2 * new_tokens, _HEADS, size), *self.draw(2, blocks, 16, _KV_HEADS, size)],
        )

    def sampling(self) -> Iterator[_Case]:
        rows = [[0, 0, 1], [1, 0, 1], [0.7, 40, 1], [1, 0, 0.5], [2, 900, 0.8]] * 8
        options = torch.tensor(rows, device=self._device)
        keys = self._integers(2**62, len(rows)) * 4

        def drawn(backend: Backend, logits: Tensor) -> Tensor:
            tokens = backend.sample(logits, options, keys)
            return (tokens[:, None] == torch.arange(logits.shape[1], device=self._device)).double()

        yield _Case(partial(drawn, self._backend), partial(drawn, _BASE), [self.draw(40, 9001)])


def _reference_with(params: AttentionParams) -> Function:
    """Return the reference attention, with the scale and the soft cap of `params`."""
    return partial(reference.attention, scale=params.scale, softcap=params.softcap)


class _OneBlock(torch.autograd.Function):
    """Ring attention with a single block, so that autograd can check both of its passes."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        backend: Backend,
        mask: BlockMask,
        params: AttentionParams,
    ) -> Tensor:
        attended, lse = backend.block_attention(query, key, value, mask, params)
        attended, ctx.backend, ctx.options = attended.to(query.dtype), backend, (mask, params)
        ctx.save_for_backward(query, key, value, attended, lse.nan_to_num(neginf=0))
        return attended

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        return *ctx.backend.block_attention_backward(grad, saved, *ctx.options), None, None, None


class _Operation(NamedTuple):
    cases: Callable[[_Cases], Iterator[_Case]]
    methods: tuple[str, ...]  # those of `Backend` that the cases call
    uses: tuple[str, ...]


_TRAINING, _DECODING, _BOTH = ("training",), ("decoding",), ("training", "decoding")
_RING_METHODS = ("block_attention", "block_attention_backward")
_MATCH_METHODS = ("match_attention", "table_match_attention")
_OPERATIONS = {
    "softmax": _Operation(_Cases.softmax, ("softmax",), _TRAINING),
    "cross-entropy": _Operation(_Cases.cross_entropy, ("loss_logits", "select_logits"), _TRAINING),
    "causal attention": _Operation(_Cases.causal_attention, ("causal_attention",), _TRAINING),
    "ring block": _Operation(_Cases.ring_block, _RING_METHODS, _TRAINING),
    "ring block with a bias": _Operation(_Cases.ring_block_with_a_bias, _RING_METHODS, _TRAINING),
    "match attention": _Operation(_Cases.match_attention, _MATCH_METHODS, _TRAINING),
    "masked attention": _Operation(_Cases.masked_attention, ("masked_attention",), _BOTH),
    "rotary": _Operation(_Cases.rotary, ("rotate",), _BOTH),
    "norm": _Operation(_Cases.norm, ("norm",), _BOTH),
    "activation": _Operation(_Cases.activation, ("activate",), _BOTH),
    "linear": _Operation(_Cases.linear, ("linear", "low_rank_linear"), _BOTH),
    "paged attention": _Operation(_Cases.paged_attention, ("paged_attention",), _DECODING),
    "paged prefill": _Operation(_Cases.paged_prefill, ("paged_attention",), _DECODING),
    "sampling": _Operation(_Cases.sampling, ("sample",), _DECODING),
    "linear, few rows": _Operation(partial(_Cases.linear, rows=5), ("linear",), _DECODING),
}
CHECKED = [
    (name, use) for use in _BOTH for name, operation in _OPERATIONS.items() if use in operation.uses
]


def check_operation(
    backend: Backend, operation: str, use: str, device: torch.device, dtype: torch.dtype
) -> Check:
    """Check one entry of `CHECKED`: the operation's values and, in training, its gradients."""
    cases = _Cases(backend, device, dtype)
    cpp_calls = []
    with (
        torch.inference_mode(use == "decoding"),
        calls.reported_to(lambda repeat, _: cpp_calls.append(repeat)),
    ):
        difference = max(
            _difference(case, cases.draw) for case in _OPERATIONS[operation].cases(cases)
        )
    if custom := _custom_class(backend, operation):
        kernel = custom.__name__
    elif cpp_calls:
        kernel = "C++"
    else:
        kernel = backend.kernel_name(operation, dtype)
    return Check(operation, use, kernel, difference, difference <= _TOLERANCES[dtype])


def _custom_class(backend: Backend, operation: str) -> type | None:
    """Return the class that overrides `operation`, unless it is one of the built-in back ends."""
    for cls in type(backend).__mro__:
        if cls in (Backend, CpuBackend, CudaBackend):
            break
        if any(method in vars(cls) for method in _OPERATIONS[operation].methods):
            return cls
    return None


def _difference(case: _Case, draw: Callable[..., Tensor]) -> float:
    """Return the largest relative error in the result or a gradient. NaN counts as 1."""
    is_training = not torch.is_inference_mode_enabled()
    direction = None
    outputs = []
    for function, dtype in ((case.actual, case.inputs[0].dtype), (case.expected, torch.float64)):
        leaves = [x.to(dtype).detach().requires_grad_(is_training) for x in case.inputs]
        result = function(*leaves)
        if direction is None:  # the gradient of the result, which both sides share
            direction = draw(*result.shape)
        grads = torch.autograd.grad(result, leaves, direction.to(result)) if is_training else ()
        outputs.append([result.detach(), *grads])
    errors = [
        (ours - exact).abs().max() / exact.abs().max() for ours, exact in zip(*outputs, strict=True)
    ]
    return torch.stack(errors).nan_to_num(1.0, 1.0).max().item()

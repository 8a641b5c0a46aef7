"""Running each operation as the model would, and holding it against its reference in fp64."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from retro.ops import causal, reference
from retro.ops.activation import activate
from retro.ops.attention import attention
from retro.ops.backends.cpu import calls
from retro.ops.backends.cpu import kernels as cpu_kernels
from retro.ops.cross_entropy import chosen_and_total
from retro.ops.kernels import kernels_for
from retro.ops.linear import linear
from retro.ops.masks import document_mask
from retro.ops.norm import norm
from retro.ops.paged_attention import PagedAttention
from retro.ops.rotary import rotary_angles, rotate, rotation_by
from retro.ops.softmax import softmax

_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-5, torch.float16: 2**-8}
_LENGTH, _HEADS, _SIZE = 37, 4, 24
_ROWS, _WIDTH = 301, 131  # enough to be shared among threads
_WITH_TRITON = ("softmax", "rotary", "cross-entropy", "paged attention")

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Check:
    operation: str
    use: str  # training or decoding
    kernel: str
    difference: float  # the largest in a value or gradient, as a share of the largest of those
    passed: bool


def check_operations(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def check(name: str, fast: Function, plain: Function, *inputs: Tensor) -> Check:
        called: list[object] = []
        with calls.reported_to(lambda repeat, _: called.append(repeat)):
            difference = _difference(fast, plain, inputs, draw)
        kernels = kernels_for(inputs[0])
        is_used = called if kernels is cpu_kernels else name in _WITH_TRITON
        kernel = kernels.NAME if kernels and is_used else "PyTorch"
        use = "decoding" if torch.is_inference_mode_enabled() else "training"
        return Check(name, use, kernel, difference, difference <= _TOLERANCES[dtype])

    heads = [draw(2, _LENGTH, count, _SIZE) for count in (_HEADS, _HEADS // 2, _HEADS // 2)]
    rows, weight, bias = draw(_ROWS, _WIDTH), draw(_ROWS, _WIDTH) / 12, draw(_ROWS)
    positions = torch.arange(_LENGTH, device=device)
    real = torch.stack([positions < 0, positions < 20])
    documents = (positions // 20).expand(2, -1)

    def of_both_uses() -> Iterator[Check]:
        rotation = rotation_by(rotary_angles(positions[:, None], 16, 1e4).repeat(1, 1, 2))
        yield check(
            "rotary",
            lambda x: rotate(x, rotation),
            lambda x: reference.rotate(x, positions, 16, 1e4),
            heads[0],
        )
        yield check(
            "masked attention",
            partial(attention, allowed=real),
            partial(reference.attention, forbidden=~real[:, None]),
            *heads,
        )
        norms = _both(norm, reference.norm, centred=True, epsilon=1e-5)
        yield check("norm", *norms, rows, draw(_WIDTH), draw(_WIDTH))
        yield check(
            "activation", partial(activate, "gelu"), partial(reference.activate, "gelu"), rows
        )
        yield check("linear", linear, F.linear, rows, weight, bias)

    masked = {"scale": 0.5, "forbidden": ~real[:, None, None], "causal": True}
    scores = draw(2, _HEADS, _LENGTH, _LENGTH)
    yield check("softmax", *_both(softmax, reference.softmax, **masked), scores)
    ids = torch.arange(_ROWS, device=device)[:, None]
    yield check(
        "cross-entropy",
        lambda *tensors: torch.sub(*chosen_and_total(tensors[0], tensors[1], tensors[2], ids)),
        lambda *tensors: F.linear(*tensors).log_softmax(-1).gather(-1, ids),
        *(rows, weight, bias),
    )
    yield check(
        "causal attention",
        partial(causal.causal_attention, documents=documents.cpu(), trains=True),
        partial(reference.attention, forbidden=document_mask(documents)),
        *heads,
    )
    yield from of_both_uses()
    with torch.inference_mode():
        latest, caches = [x[:, -1] for x in heads], draw(2, 6, 16, _HEADS // 2, _SIZE)
        decoding = [
            check("paged attention", *_paged_attentions(device), *latest, caches),
            *of_both_uses(),
            check("linear, few rows", linear, F.linear, rows[:5], weight, bias),
        ]
    yield from decoding


def _both(fast: Function, plain: Function, **options: object) -> tuple[Function, Function]:
    return partial(fast, **options), partial(plain, **options)


def _paged_attentions(device: torch.device) -> tuple[Function, Function]:
    tables, lengths = np.array([[4, 1, 3], [0, 5, 2]]), np.array([_LENGTH, 9])
    documents = np.zeros((2, _LENGTH), dtype=np.int64)
    paged = PagedAttention(tables, lengths - 1, lengths, documents, 16, device)

    def plain(query: Tensor, key: Tensor, value: Tensor, caches: Tensor) -> Tensor:
        caches.flatten(1, 2)[:, paged.slots] = torch.stack([key, value])
        indexes = (torch.tensor(x, device=device) for x in (tables, documents, [0, 1], lengths - 1))
        return reference.paged_attention(query, caches[0], caches[1], *indexes)

    return paged, plain


def _difference(
    fast: Function, plain: Function, inputs: Sequence[Tensor], draw: Callable[..., Tensor]
) -> float:
    learns, direction, found = not torch.is_inference_mode_enabled(), None, []
    for function, dtype in ((fast, inputs[0].dtype), (plain, torch.float64)):
        leaves = [x.to(dtype, copy=True).requires_grad_(learns) for x in inputs]
        result = function(*leaves)
        direction = draw(*result.shape) if direction is None else direction
        grads = torch.autograd.grad(result, leaves, direction.to(result)) if learns else ()
        found.append([result.detach(), *grads])
    shares = [
        (ours - exact).abs().max() / exact.abs().max() for ours, exact in zip(*found, strict=True)
    ]
    return torch.stack(shares).nan_to_num(1.0, 1.0).max().item()

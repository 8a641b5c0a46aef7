"""The operations that only the C++ kernels have, against plain forms in fp64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from retro.ops import reference
from retro.ops.attention import AttentionMetadata, AttentionParams, MatchBias
from retro.ops.backends import BACKENDS
from retro.ops.backends.base import ACTIVATIONS
from retro.ops.backends.cpu import kernels
from retro.ops.masks import document_mask
from tests.ops.comparing import DTYPES, assert_matches, strided

CPU, PLAIN = BACKENDS["cpu"], BACKENDS["reference"]

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)
seeds = st.integers(0, 2**31)
lengths = st.sampled_from([1, 3, 4, 17, 33, 64, 127, 200])
head_shapes = st.sampled_from([(1, 1, 1), (4, 2, 5), (2, 2, 64), (3, 1, 80)])


@pytest.fixture(autouse=True)
def kernels_on_three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    called, call = [], kernels.call
    monkeypatch.setattr(kernels, "call", lambda *args: (called.append(1), call(*args)))
    yield
    assert called


def heads_of(seed, queries, keys, shape, dtype):
    torch.manual_seed(seed)
    heads, kv_heads, size = shape
    query = torch.randn(2, queries, heads, size, dtype=dtype)
    key, value = torch.randn(2, keys, kv_heads, 2, size, dtype=dtype).unbind(3)
    return [strided(x) if seed % 2 else x for x in (query, key, value)]


@given(seeds, lengths, lengths, head_shapes, st.booleans())
def test_masked_attention(dtype, seed, queries, keys, shape, has_bias):
    tensors = heads_of(seed, queries, keys, shape, dtype)
    if has_bias:
        tensors.append(torch.randn(shape[0], 9))
    match = torch.randint(9, (2, queries, keys), dtype=torch.uint8)
    allowed = torch.rand(2, keys) < torch.tensor([[seed % 3 / 2], [0.7]])
    allowed[1, : keys // 3] = False

    def fused(query, key, value, table=None):
        bias, params = MatchBias(table, match), AttentionParams(shape[2] ** -0.5)
        return CPU.masked_attention(query, key, value, allowed, bias if has_bias else None, params)

    def plain(query, key, value, table=None):
        bias = table[:, match.long()].transpose(0, 1) if has_bias else None
        return reference.attention(query, key, value, allowed[:, None], bias)

    # With one key, the scores' gradient is the difference of two equal sums over a head.
    assert_matches(fused, plain, *tensors, least_scale=max(2, shape[2] ** 0.5 / 2))


@given(seeds, lengths, head_shapes)
def test_causal_attention(dtype, seed, length, shape):
    tensors = heads_of(seed, length, length, shape, dtype)
    documents = (torch.rand(2, length) < 0.02).cumsum(1)
    documents[0] = documents[0] % 2 << 32  # they come back, and differ only in their upper bits
    documents[torch.rand(2, length) < 0.1] = -1
    metadata = AttentionMetadata.of(documents, documents.device)
    assert_matches(
        lambda *heads: CPU.causal_attention(*heads, metadata, AttentionParams(shape[2] ** -0.5)),
        lambda *heads: reference.attention(*heads, document_mask(documents)),
        *tensors,
        least_scale=2,
    )


def test_attention_over_many_keys(dtype):
    allowed = torch.rand(2, 4097) < 0.9
    assert_matches(
        lambda *heads: CPU.masked_attention(*heads, allowed, None, AttentionParams(0.25)),
        lambda *heads: reference.attention(*heads, allowed[:, None]),
        *heads_of(0, 70, 4097, (2, 1, 16), dtype),
    )


@given(seeds, st.integers(1, 64), st.integers(1, 300), st.integers(1, 300), st.booleans())
def test_linear(dtype, seed, rows, inputs, outputs, has_bias):
    torch.manual_seed(seed)
    shapes = [(1, rows, inputs), (outputs, inputs), (outputs,)][: 2 + has_bias]
    x, *weights = (torch.randn(shape, dtype=dtype) for shape in shapes)
    assert_matches(CPU.linear, F.linear, strided(x), *weights, gradients=False, least_scale=2)


def test_a_softmax_too_large_for_the_cache(dtype):
    rows, direction = torch.randn(2, 1, 1, 5, 1024, dtype=dtype)
    found = []
    for heads in (1, 3400):
        scores = rows.expand(1, heads, 5, -1).requires_grad_()
        weights = CPU.softmax(scores, 0.5, causal=True)
        found.append([weights, *torch.autograd.grad(weights, scores, direction.expand_as(scores))])
    assert all((small == large).all() for small, large in zip(*found, strict=True))


sizes = st.sampled_from([1, 3, 32, 65, 256, 300, 700])


@given(seeds, sizes, sizes, sizes, st.sampled_from(list(DTYPES)))
def test_matmul(dtype, seed, rows, depth, columns, stored):
    torch.manual_seed(seed)

    def draw(layout, *shape):
        x = torch.randint(-8, 9, shape).to(stored)  # every sum is exact
        return [x, x.T.contiguous().T, strided(x)][layout % 3]

    a, b = draw(seed, rows, depth), draw(seed // 3, depth, columns)
    bias, sums = draw(0, 1, columns)[0], torch.empty(rows) if seed % 2 else None
    exact = (a.double() @ b.double() + bias).to(dtype)
    assert torch.equal(kernels.matmul(a, b, bias, dtype, dtype, sums), exact)
    assert sums is None or torch.equal(sums, a.float().sum(1))


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("shape", [(5,), (2, 3, 17), (301, 130)])
def test_norm(dtype, shape, centred):
    x = strided(torch.randn(shape, dtype=dtype) + 1)
    weights = torch.randn(1 + centred, shape[-1], dtype=dtype)

    def by(function):
        return lambda x, weight, bias=None: function(x, weight, bias, centred, 1e-2)

    assert_matches(by(CPU.norm), by(PLAIN.norm), x, *weights)


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("is_gated", [True, False])
def test_activation(dtype, kind, is_gated):
    x, up = 2 * torch.randn(2, 301, 131, dtype=dtype)
    assert_matches(
        lambda *tensors: CPU.activate(kind, *tensors),
        lambda *tensors: PLAIN.activate(kind, *tensors),
        *[strided(x), up][: 1 + is_gated],
    )
    far = torch.tensor([-200, -90, 0, 90, 200, torch.nan], dtype=dtype)
    torch.testing.assert_close(CPU.activate(kind, far), PLAIN.activate(kind, far), equal_nan=True)

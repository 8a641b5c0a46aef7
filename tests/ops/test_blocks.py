"""Attention merged from blocks of keys, against the plain form."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retro.ops import reference
from retro.ops.attention import AttentionParams, BlockMask
from retro.ops.backends import BACKENDS
from tests.helpers import needs_cuda


def by_blocks(backend, query, key, value, grad, bias, cut, dropout=0.0, seed=0):
    """Attend in two blocks: the keys before `cut`, and the rest, which lie on the diagonal."""
    backend, params = BACKENDS[backend], AttentionParams(8**-0.5, dropout=dropout)
    spans = [(slice(cut, None), True)]
    if cut:
        spans.insert(0, (slice(cut), False))
    blocks = [
        (key[:, span], value[:, span], BlockMask(is_causal, None, bias[..., span], seed))
        for span, is_causal in spans
    ]
    parts = [backend.block_attention(query, *block, params) for block in blocks]
    lse = torch.stack([block_lse for _, block_lse in parts]).logsumexp(0).nan_to_num(neginf=0)
    attended = sum(part * (block_lse - lse).exp()[..., None] for part, block_lse in parts).to(
        query.dtype
    )
    grads = [
        backend.block_attention_backward(grad, [query, k, v, attended, lse], mask, params)
        for k, v, mask in blocks
    ]
    queries, keys, values = zip(*grads, strict=True)
    return attended, sum(queries), torch.cat(keys, 1), torch.cat(values, 1)


def draw(length, cut, kv_heads, dtype=torch.float32):
    query, grad = torch.randn(2, 2, length, 4, 8, dtype=dtype)
    key, value = torch.randn(2, 2, cut + length, kv_heads, 8, dtype=dtype)
    bias = torch.randn(2, 1, length, cut + length, dtype=dtype)
    bias[torch.rand_like(bias) < 0.4] = bias[0, 0, 0] = -torch.inf
    return query, key, value, grad, bias


def check(backend, length, cut, kv_heads, device="cpu"):
    query, key, value, grad, bias = tensors = draw(length, cut, kv_heads)
    mask = bias[:, 0].isfinite().tril(cut)
    expected, backward = torch.func.vjp(
        lambda *qkv: reference.attention(*qkv, mask, bias.nan_to_num(neginf=0)),
        *(query, key, value),
    )
    actual = by_blocks(backend, *(x.to(device) for x in tensors), cut)
    torch.testing.assert_close(actual, (expected, *backward(grad)), check_device=False)


@given(st.integers(1, 40), st.integers(0, 40), st.sampled_from([1, 2, 4]), st.booleans())
def test_merged_blocks_equal_the_reference(length, cut, kv_heads, is_fused):
    torch.manual_seed(0)
    check("cpu" if is_fused else "reference", length, cut, kv_heads)


@needs_cuda
@pytest.mark.parametrize("sizes", [(1, 0, 4), (17, 33, 2), (64, 64, 1)])
def test_merged_blocks_equal_the_reference_on_cuda(sizes):
    check("unchecked cuda", *sizes, device="cuda")


def test_the_cuda_kernel_is_called_as_its_signature_demands():
    tensors = [x.to("meta") for x in draw(17, 33, 2)]
    expected = [tensors[number].shape for number in (0, 0, 1, 2)]
    assert [x.shape for x in by_blocks("unchecked cuda", *tensors, 33)] == expected


def test_dropout_is_unbiased_and_has_the_gradient_of_what_it_kept():
    query, key, value, grad, bias = draw(5, 3, 2, torch.float64)

    def run(*qkv, seed=1):
        return by_blocks("cpu", *qkv, grad, bias, 3, dropout=0.25, seed=seed)

    mean = torch.stack([run(query, key, value, seed=seed)[0] for seed in range(300)]).mean(0)
    plain = by_blocks("cpu", query, key, value, grad, bias, 3)[0]
    attended, *grads = run(query, key, value)
    assert (mean - plain).abs().mean() < 0.03 < (attended - plain).abs().mean()
    for moved in range(3):
        step = 1e-7 * torch.randn_like(grads[moved])
        after = run(*(x + step if i == moved else x for i, x in enumerate((query, key, value))))[0]
        change = ((after - attended) * grad).sum().item()
        assert change == pytest.approx((grads[moved] * step).sum().item(), rel=1e-4)

"""Attention merged from blocks of keys, against the plain form."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retro.ops import blocks, reference
from retro.ops.blocks import Visibility, attend_block, block_gradients, merge_block
from tests.helpers import needs_cuda


def by_blocks(query, key, value, grad, offset, cut, **options):
    """The keys before `cut` are one block, and the rest lie on the diagonal."""
    spans = [(slice(cut, None), True)] + [(slice(cut), False)] * bool(cut)
    parts = [
        (key[:, span], value[:, span], Visibility(offset[..., span], is_causal, **options))
        for span, is_causal in spans
    ]
    attended, total = attend_block(query, *parts[0])
    for part in parts[1:]:
        merge_block(attended, total, *attend_block(query, *part))
    results = attended.to(query.dtype), total
    grads = [block_gradients(grad, query, k, v, *results, seen) for k, v, seen in parts[::-1]]
    queries, keys, values = zip(*grads, strict=True)
    return results[0], sum(queries), torch.cat(keys, 1), torch.cat(values, 1)


def draw(length, cut, kv_heads, dtype=torch.float32):
    query, grad = torch.randn(2, 2, length, 4, 8, dtype=dtype)
    key, value = torch.randn(2, 2, cut + length, kv_heads, 8, dtype=dtype)
    offset = torch.randn(2, 1, length, cut + length, dtype=dtype)
    offset[torch.rand_like(offset) < 0.4] = offset[0, 0, 0] = -torch.inf
    return query, key, value, grad, offset


def check(length, cut, kv_heads, device="cpu"):
    query, key, value, grad, offset = tensors = draw(length, cut, kv_heads)
    forbidden = offset[:, 0].isinf() | torch.ones(length, cut + length).triu(cut + 1).bool()
    expected, backward = torch.func.vjp(
        lambda *qkv: reference.attention(*qkv, forbidden, offset.nan_to_num(neginf=0)),
        *(query, key, value),
    )
    actual = by_blocks(*(x.to(device) for x in tensors), cut)
    torch.testing.assert_close(actual, (expected, *backward(grad)), check_device=False)


@given(st.integers(1, 40), st.integers(0, 40), st.sampled_from([1, 2, 4]), st.booleans())
def test_merged_blocks_equal_the_reference(length, cut, kv_heads, is_fused):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        if not is_fused:
            patch.setattr(blocks, "CpuKernel", blocks.PlainKernel)
        check(length, cut, kv_heads)


@needs_cuda
@pytest.mark.parametrize("sizes", [(1, 0, 4), (17, 33, 2), (64, 64, 1)])
def test_merged_blocks_equal_the_reference_on_cuda(sizes):
    check(*sizes, device="cuda")


def test_the_cuda_kernel_is_called_as_its_signature_demands(monkeypatch):
    monkeypatch.setattr(blocks, "_kernel_for", lambda *arguments: blocks.CudaKernel())
    tensors = [x.to("meta") for x in draw(17, 33, 2)]
    expected = [tensors[number].shape for number in (0, 0, 1, 2)]
    assert [x.shape for x in by_blocks(*tensors, 33)] == expected


def test_dropout_is_unbiased_and_has_the_gradient_of_what_it_kept():
    query, key, value, grad, offset = draw(5, 3, 2, torch.float64)

    def run(*qkv, seed=1):
        return by_blocks(*qkv, grad, offset, 3, dropout=0.25, seed=seed)

    mean = torch.stack([run(query, key, value, seed=seed)[0] for seed in range(300)]).mean(0)
    plain = by_blocks(query, key, value, grad, offset, 3)[0]
    attended, *grads = run(query, key, value)
    assert (mean - plain).abs().mean() < 0.03 < (attended - plain).abs().mean()
    for moved in range(3):
        step = 1e-7 * torch.randn_like(grads[moved])
        after = run(*(x + step if i == moved else x for i, x in enumerate((query, key, value))))[0]
        change = ((after - attended) * grad).sum().item()
        assert change == pytest.approx((grads[moved] * step).sum().item(), rel=1e-4)

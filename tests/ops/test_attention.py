import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retro.ops import causal, masks, reference
from retro.ops.attention import attention
from retro.ops.causal import causal_attention


def inputs(batch, queries, keys, kv_heads):
    shapes = [(batch, queries, 4, 8), *2 * [(batch, keys, kv_heads, 8)]]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_same_value_and_gradients(actual, expected, leaves, tolerance=2e-5):
    direction = torch.randn_like(expected)
    results = [
        (x.float(), *torch.autograd.grad(x.float(), leaves, direction)) for x in (actual, expected)
    ]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("keys", [3, 17, 127, 4097])
@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("has_bias", [False, True])
def test_attention_matches_the_reference(keys, kv_heads, has_bias):
    leaves = inputs(3, 5, keys, kv_heads)
    bias = [torch.randn(3, 4, 5, keys, requires_grad=True)] if has_bias else []
    real = torch.rand(3, keys) > 0.3
    real[1] = False
    actual = attention(*leaves, real, *bias)
    forbidden = masks.padding_mask(torch.ones(3, 5, dtype=torch.bool), real)
    assert not actual[1].any()
    assert_same_value_and_gradients(
        actual, reference.attention(*leaves, forbidden, *bias), leaves + bias
    )


def test_attention_takes_a_mask_for_each_query():
    leaves, allowed = inputs(2, 5, 7, 2), torch.rand(2, 5, 7) > 0.5
    allowed[0, 3] = False
    expected = reference.attention(*leaves, ~allowed)
    assert_same_value_and_gradients(attention(*leaves, allowed), expected, leaves)


@pytest.mark.parametrize("kind", ["fused", "matmul", "causal"])
def test_dropout_zeroes_some_weights_and_scales_the_rest(kind):
    query, key, _ = inputs(40, 8, 8, 4)
    value = torch.eye(8)[None, :, None].expand(40, 8, 4, 8)  # so that the result is the weights
    documents = torch.tensor([0, 0, 0, -1, 1, 1, 1, 1]).expand(40, -1)
    attend, arguments = {
        "fused": (attention, [documents >= 0]),
        "matmul": (attention, [documents >= 0, torch.randn(40, 4, 8, 8)]),
        "causal": (causal_attention, [documents]),
    }[kind]
    plain, dropped = (attend(query, key, value, *arguments, dropout=rate) for rate in (0, 0.25))
    torch.testing.assert_close(dropped, plain / 0.75 * (dropped != 0))
    assert (dropped == 0)[plain != 0].float().mean() == pytest.approx(0.25, abs=0.03)


def test_attention_in_bf16_is_close():
    leaves, real = inputs(2, 5, 17, 2), torch.rand(2, 17) > 0.3
    forbidden = masks.padding_mask(torch.ones(2, 5, dtype=torch.bool), real)
    actual = attention(*(x.bfloat16() for x in leaves), real)
    assert_same_value_and_gradients(actual, reference.attention(*leaves, forbidden), leaves, 5e-2)


def check_causal(documents, kv_heads):
    leaves = inputs(*documents.shape, documents.shape[1], kv_heads)
    expected = reference.attention(*leaves, masks.document_mask(documents))
    assert_same_value_and_gradients(causal_attention(*leaves, documents), expected, leaves)


document_rows = st.integers(1, 20).flatmap(
    lambda n: st.lists(st.lists(st.integers(-1, 3), min_size=n, max_size=n), min_size=1, max_size=3)
)


@given(document_rows, st.sampled_from([1, 2, 4]))
def test_causal_attention_matches_the_reference_for_any_documents(rows, kv_heads):
    check_causal(torch.tensor(rows), kv_heads)


@pytest.mark.parametrize("length", [1, 3, 17, 127, 1025])
def test_causal_attention_on_one_document(length):
    check_causal(torch.zeros(2, length, dtype=torch.long), kv_heads=2)


@pytest.mark.parametrize("rows", [[[0] * 6], [[0, 0, 0, -1, 1, 1], [2, 2, 2, 2, 3, -1]]])
def test_the_backward_pass_for_gpus_gives_the_same(rows, monkeypatch):
    monkeypatch.setattr(causal, "_uses_cpu_kernel", lambda query: False)
    check_causal(torch.tensor(rows), kv_heads=2)


def test_causal_attention_allocates_nothing_quadratic():
    length = 4096
    documents = (torch.arange(length) // 1500)[None]
    leaves = inputs(1, length, length, 4)
    with torch.profiler.profile(profile_memory=True) as profile:
        causal_attention(*leaves, documents).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < length**2 / 8

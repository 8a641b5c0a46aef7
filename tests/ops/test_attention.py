"""Attention in the plain back end, and on flash attention's stand-in, against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retro.ops import masks, reference
from retro.ops.attention import AttentionMetadata, AttentionParams, MatchBias
from retro.ops.backends import BACKENDS
from tests import flash_stand_in
from tests.ops.comparing import assert_matches

PLAIN, PARAMS = BACKENDS["reference"], AttentionParams(scale=0.3)


def inputs(batch, queries, keys, kv_heads, dtype=torch.float32):
    shapes = [(batch, queries, 4, 8), *2 * [(batch, keys, kv_heads, 8)]]
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def metadata_of(documents):
    return AttentionMetadata.of(documents, documents.device)


@pytest.mark.parametrize("keys", [3, 17, 127, 4097])
@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("has_bias", [False, True])
def test_masked_attention_matches_the_reference(keys, kv_heads, has_bias):
    mask, match = torch.rand(3, keys) > 0.3, torch.randint(9, (3, 5, keys), dtype=torch.uint8)
    mask[1] = False

    def ours(query, key, value, table=None):
        bias = MatchBias(table, match) if has_bias else None
        attended = PLAIN.masked_attention(query, key, value, mask, bias, PARAMS)
        assert not attended[1].any()
        return attended

    def plain(query, key, value, table=None):
        bias = table[:, match.long()].transpose(0, 1) if has_bias else None
        return reference.attention(query, key, value, mask[:, None], bias, PARAMS.scale)

    tables = [torch.randn(4, 9)] if has_bias else []
    assert_matches(ours, plain, *inputs(3, 5, keys, kv_heads), *tables, least_scale=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_masked_attention_takes_a_mask_for_each_query(dtype):
    mask = torch.rand(2, 5, 7) > 0.5
    mask[0, 3] = False
    assert_matches(
        lambda *heads: PLAIN.masked_attention(*heads, mask, None, PARAMS),
        lambda *heads: reference.attention(*heads, mask, scale=PARAMS.scale),
        *inputs(2, 5, 7, 2, dtype),
    )


@pytest.mark.parametrize("backend", ["reference", "cpu", "unchecked cuda"])
@pytest.mark.parametrize("kind", ["masked", "biased", "causal"])
def test_dropout_zeroes_some_weights_and_scales_the_rest(kind, backend):
    query, key, _ = inputs(40, 8, 8, 4)
    value = torch.eye(8)[None, :, None].expand(40, 8, 4, 8)  # so that the result is the weights
    documents = torch.tensor([0, 0, 0, -1, 1, 1, 1, 1]).expand(40, -1)
    bias = MatchBias(torch.randn(4, 9), torch.randint(9, (40, 8, 8), dtype=torch.uint8))
    method, *arguments = {
        "masked": ("masked_attention", documents >= 0, None),
        "biased": ("masked_attention", documents >= 0, bias),
        "causal": ("causal_attention", metadata_of(documents)),
    }[kind]
    plain = getattr(PLAIN, method)(query, key, value, *arguments, PARAMS)
    params = PARAMS._replace(dropout=0.25)
    dropped = getattr(BACKENDS[backend], method)(query, key, value, *arguments, params)
    torch.testing.assert_close(dropped, plain / 0.75 * (dropped != 0))
    assert (dropped == 0)[plain != 0].float().mean() == pytest.approx(0.25, abs=0.03)


def check_causal(backend, documents, kv_heads, window=None, dtype=torch.float32):
    torch.manual_seed(0)
    params, mask = PARAMS._replace(window=window), masks.document_mask(documents, window)
    assert_matches(
        lambda *heads: backend.causal_attention(*heads, metadata_of(documents), params),
        lambda *heads: reference.attention(*heads, mask, scale=params.scale),
        *inputs(*documents.shape, documents.shape[1], kv_heads, dtype),
        least_scale=2,
    )


document_rows = st.integers(1, 20).flatmap(
    lambda n: st.lists(st.lists(st.integers(-1, 3), min_size=n, max_size=n), min_size=1, max_size=3)
)
kv_head_counts, windows = st.sampled_from([1, 2, 4]), st.sampled_from([None, None, 1, 3])


@given(document_rows, kv_head_counts, windows)
def test_causal_attention_matches_the_reference_for_any_documents(rows, kv_heads, window):
    check_causal(PLAIN, torch.tensor(rows), kv_heads, window)


@given(document_rows, st.booleans(), kv_head_counts, windows)
def test_flash_attention_is_given_the_right_segments(rows, is_sorted, kv_heads, window):
    flash_stand_in.install()
    documents = torch.tensor(rows)
    if is_sorted:  # as in training, with padding before, between and after
        documents = documents.cummax(1).values.where(documents.roll(1, 1) >= 0, masks.PADDING)
    with torch.profiler.profile() as profile:
        check_causal(flash_stand_in.FLASH_ONLY, documents, kv_heads, window, torch.float16)
    assert "aten::_flash_attention_backward" in {event.name for event in profile.events()}


@pytest.mark.parametrize("length", [1, 3, 17, 127, 1025])
def test_causal_attention_on_one_document(length):
    check_causal(PLAIN, torch.zeros(2, length, dtype=torch.long), kv_heads=2)


def test_packed_documents_are_not_moved_and_their_shapes_are_fixed():
    one, other = (
        metadata_of(torch.tensor(rows))
        for rows in ([[0, 0, 1, 1], [0, 0, -1, -1]], [[-1, 0, 1, 2], [0, -1, 1, 1]])
    )
    assert one.is_in_order
    assert other.is_in_order
    assert one.cu_seqlens.tolist() == [0, 2, 4, 8, 8, 8, 8, 8, 8]
    assert other.cu_seqlens.tolist() == [0, 1, 2, 3, 4, 6, 8, 8, 8]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_causal_attention_allocates_nothing_quadratic(backend):
    length = 4096
    metadata = metadata_of((torch.arange(length) // 1500)[None])
    leaves = [x.requires_grad_() for x in inputs(1, length, length, 4)]
    with torch.profiler.profile(profile_memory=True) as profile:
        BACKENDS[backend].causal_attention(*leaves, metadata, PARAMS).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < length**2 / 8

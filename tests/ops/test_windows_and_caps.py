"""Sliding windows and soft caps, on the plain back end and the C++ kernels, against fp64."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retro.ops import masks, reference
from retro.ops.attention import AttentionMetadata, AttentionParams, MatchBias
from retro.ops.backends import BACKENDS, Backend, base
from retro.ops.backends.checks import check_operation
from retro.ops.backends.cpu import kernels
from retro.ops.backends.cpu.recording import Recording
from retro.ops.backends.cuda import efficient, flash, windows
from retro.ops.paged import DecodingMetadata, PagedMetadata
from tests.ops.comparing import DTYPES, assert_matches

CPU, SCALE = torch.device("cpu"), 0.3
on_both = pytest.mark.parametrize("backend", ["reference", "cpu"])
seeds, dtypes = st.integers(0, 2**31), st.sampled_from(list(DTYPES))
lengths = st.sampled_from([1, 3, 17, 70, 200])
any_params = st.builds(
    AttentionParams,
    scale=st.just(SCALE),
    dropout=st.just(0.0),
    window=st.sampled_from([1, 2, 5, 33, 34, 69, 130, 500, None]),
    softcap=st.sampled_from([None, 0.5, 3.0, 50.0]),
)


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr(base, "_QUERY_SLICE", 32)


def draw_documents(seed, length):
    """Return two rows of documents. In the first they come back, and padding interrupts them."""
    torch.manual_seed(seed)
    documents = (torch.rand(2, length) < 0.01).cumsum(1)
    documents[0] = (documents[0] % 2).where(torch.rand(length) < 0.8, masks.PADDING)
    return documents


def draw_heads(seed, length, dtype=torch.float32):
    key, value = torch.randn(2, 2, length, [1, 2, 4][seed % 3], 8, dtype=dtype)
    return torch.randn(2, length, 4, 8, dtype=dtype), key, value


@given(seeds, lengths, st.integers(1, 80))
def test_a_window_starts_at_the_first_key_of_its_mask(seed, length, window):
    documents = draw_documents(seed, length)
    expected, is_token = masks.document_mask(documents, window).int().argmax(-1), documents >= 0
    assert torch.equal(masks.window_starts(documents, window)[is_token], expected[is_token])


def check_causal(attend, seed, length, params, dtype=torch.float32):
    documents = draw_documents(seed, length)
    metadata = AttentionMetadata.of(documents, CPU)
    mask = masks.document_mask(documents, params.window)
    assert_matches(
        lambda *heads: attend(*heads, metadata, params),
        lambda *heads: reference.attention(*heads, mask, None, SCALE, params.softcap),
        *draw_heads(seed, length, dtype),
        least_scale=2,
    )


@on_both
@pytest.mark.usefixtures("short_slices")
@given(seeds, lengths, any_params, dtypes)
def test_causal_attention(backend, seed, length, params, dtype):
    check_causal(BACKENDS[backend].causal_attention, seed, length, params, dtype)


@on_both
def test_causal_attention_compiles_to_one_graph(backend):
    attend = torch.compile(BACKENDS[backend].causal_attention, fullgraph=True, backend="aot_eager")
    check_causal(attend, 0, 17, AttentionParams(SCALE, window=5, softcap=0.5))


def test_causal_attention_on_meta_tensors():
    metadata = AttentionMetadata.of(draw_documents(0, 17), torch.device("meta"))
    query, key, value = (x.to("meta") for x in draw_heads(0, 17))
    params = AttentionParams(SCALE, window=5, softcap=0.5)
    assert Backend().causal_attention(query, key, value, metadata, params).shape == query.shape


@on_both
@pytest.mark.parametrize("queries", [2, 70])
def test_a_cap_comes_before_the_bias_and_a_window_is_left_to_the_mask(backend, queries):
    query, key, value = draw_heads(1, 140)
    mask, match = torch.rand(2, 140) < 0.8, torch.randint(9, (2, queries, 140), dtype=torch.uint8)
    params = AttentionParams(SCALE, window=3, softcap=0.5)

    def ours(query, key, value, table):
        bias = MatchBias(table, match)
        return BACKENDS[backend].masked_attention(query, key, value, mask, bias, params)

    def plain(query, key, value, table):
        bias = table[:, match.long()].transpose(0, 1)
        return reference.attention(query, key, value, mask[:, None], bias, SCALE, params.softcap)

    assert_matches(ours, plain, query[:, :queries], key, value, torch.randn(4, 9), least_scale=2)


def paged_step(seed, length, new_tokens, dtype=torch.float32):
    """Return a step's metadata, and its queries and caches."""
    documents, blocks = draw_documents(seed, length).numpy(), 2 * (length // 4 + 1)
    ends = np.array([length, 1 + seed % length])
    starts, tables = np.maximum(0, ends - new_tokens), torch.randperm(blocks).view(2, -1).numpy()
    query = torch.randn((ends - starts).sum(), 4, 8, dtype=dtype)
    caches = torch.randn(2, blocks, 4, [1, 2, 4][seed % 3], 8, dtype=dtype)
    return PagedMetadata(tables, starts, ends, documents, 4, CPU), (query, *caches)


@on_both
@pytest.mark.usefixtures("short_slices")
@given(seeds, lengths, st.sampled_from([1, 3, 40]), any_params, dtypes)
def test_paged_attention(backend, seed, length, new_tokens, params, dtype):
    metadata, tensors = paged_step(seed, length, new_tokens, dtype)
    options = SCALE, params.window, params.softcap
    assert_matches(
        lambda *tensors: BACKENDS[backend].paged_attention(*tensors, metadata, params),
        lambda *tensors: reference.paged_attention(*tensors, *metadata.indexes, *options),
        *tensors,
        gradients=False,
    )


@torch.inference_mode()
def test_a_replayed_step_moves_its_window():
    step, tensors = paged_step(69, 70, 1)
    metadata = DecodingMetadata(step.indexes, step.slot_mapping, 4)
    params = AttentionParams(SCALE, window=9, softcap=0.5)
    recording = Recording(lambda: BACKENDS["cpu"].paged_attention(*tensors, metadata, params))
    for position in (0, 8, 9, 40, 69):
        step.indexes.positions.fill_(position)
        expected = reference.paged_attention(*tensors, *step.indexes, SCALE, 9, 0.5)
        torch.testing.assert_close(recording.replay(), expected)


def test_the_kernels_read_no_key_far_outside_the_window():
    query, key, value = draw_heads(0, 300)
    key[:, :10] = value[:, :10] = torch.nan  # which a weight of zero would not hide
    metadata = AttentionMetadata.of(torch.zeros(2, 300, dtype=torch.long), CPU)
    with mock.patch.object(kernels, "call", wraps=kernels.call) as call:
        attended = BACKENDS["cpu"].causal_attention(
            query.requires_grad_(), key, value, metadata, AttentionParams(SCALE, window=20)
        )
        attended.sum().backward()
    assert [x.args[0] for x in call.call_args_list] == ["attention", "attention_backward"]
    assert attended[:, 128:].isfinite().all()
    assert query.grad[:, 128:].isfinite().all()


@pytest.mark.parametrize("options", [{"window": 300}, {"softcap": 5.0}], ids=str)
def test_a_long_text_keeps_no_mask_or_scores(options):
    query, key, value = (x.requires_grad_() for x in draw_heads(0, 600))
    metadata = AttentionMetadata.of(torch.zeros(2, 600, dtype=torch.long), CPU)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), id):
        Backend().causal_attention(query, key, value, metadata, AttentionParams(SCALE, **options))
    assert 0 < sum(saved) < 3 * query.numel()


@pytest.mark.usefixtures("short_slices")
def test_a_slice_drops_the_same_weights_in_both_passes():
    query, key, value = draw_heads(2, 70)
    metadata = AttentionMetadata.of(draw_documents(0, 70), CPU)
    params = AttentionParams(SCALE, window=40, dropout=0.5, softcap=2.0)
    attended = Backend().causal_attention(query, key, value.requires_grad_(), metadata, params)
    (grad,) = torch.autograd.grad(attended.sum(), value)
    # The result is linear in the values.
    torch.testing.assert_close((grad * value).sum(), attended.sum(), atol=1e-3, rtol=0)


def test_what_has_no_cap_declines_one():
    query, params = torch.ones(1, 1, 1, 8).half(), AttentionParams(SCALE)
    for kernel in (flash, efficient, windows):
        assert kernel.supports(query, params)
        assert not kernel.supports(query, params._replace(softcap=50.0))
    ids = torch.zeros(1, 1, dtype=torch.long)
    inputs = query, torch.ones(1, 1, 1), ids[None], ids, query[0]
    with pytest.raises(AssertionError, match="cap"):
        BACKENDS["cpu"].table_match_attention(*inputs, params._replace(softcap=50.0))


@pytest.mark.parametrize(
    ("method", "ignored", "operation", "use"),
    [
        ("causal_attention", "window", "causal attention", "training"),
        ("causal_attention", "softcap", "causal attention", "training"),
        ("masked_attention", "softcap", "masked attention", "training"),
        ("block_attention", "softcap", "ring block", "training"),
        ("block_attention_backward", "softcap", "ring block with a bias", "training"),
        ("paged_attention", "window", "paged attention", "decoding"),
        ("paged_attention", "softcap", "paged attention", "decoding"),
        ("paged_attention", "window", "paged prefill", "decoding"),
        ("paged_attention", "softcap", "paged prefill", "decoding"),
    ],
)
def test_the_checks_catch_a_back_end_that_ignores_an_option(method, ignored, operation, use):
    def careless(self, *arguments, **options):
        *others, params = *arguments, *options.values()
        return getattr(Backend, method)(self, *others, params._replace(**{ignored: None}))

    backend = type("Careless", (Backend,), {method: careless})()
    # The difference exceeds even bf16's tolerance.
    assert check_operation(backend, operation, use, CPU, torch.float32).difference > 2**-4

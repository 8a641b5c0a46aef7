"""Ring attention on real processes, against dense attention."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from retro import RetroError
from retro.attention import ring_attention as ring
from retro.compat.paddlenlp import RingFlashAttention, get_chunk_id
from retro.ops import backends, reference
from retro.ops.attention import AttentionParams
from retro.ops.masks import PADDING, document_mask
from retro.parallel.groups import Group
from retro.process import keep_freed_memory
from tests import flash_stand_in
from tests.helpers import needs_two_gpus
from tests.ranks import on_ranks

KINDS = ("plain", "causal", "masked")
PARAMS = AttentionParams(scale=8**-0.5)
WINDOWS_AND_CAPS = [
    *[(window, None) for window in (1, 2, 7, 15, 8, 30)],
    *[(window, 1.5) for window in (55, 3, 12, 99, None)],
]


def own_rows(length):
    pieces = torch.arange(length).chunk(2 * dist.get_world_size())
    return torch.cat([pieces[i] for i in get_chunk_id(dist.get_rank(), dist.get_world_size())])


def results(attend, query, key, value, grad):
    inputs = [x.clone().requires_grad_() for x in (query, key, value)]
    attended = attend(*inputs)
    return [attended.detach(), *torch.autograd.grad(attended, inputs, grad)]


def dense_results(attend, rows, query, key, value, grad):
    """A rank's queries meet all keys, and the ranks then add up what they found for each key."""
    attended, query_grad, *grads = results(attend, query[:, rows], key, value, grad[:, rows])
    grads = torch.stack(grads)
    dist.all_reduce(grads)
    return [attended, query_grad, *grads[:, :, rows]]


def paddle_errors(kind, local_length, size):
    """For fp32 and bf16, the largest difference from dense, and that over 1 + |dense|."""
    torch.manual_seed(0)
    length = local_length * dist.get_world_size()
    rows = own_rows(length)
    # Values that bf16 holds exactly, so that one dense result serves both.
    tensors = torch.randn(4, 2, length, 2, size).bfloat16().float()
    torch.manual_seed(dist.get_rank())
    mask = torch.randn(2, 1, local_length, length).bfloat16().float() if kind == "masked" else None
    dense_mask = torch.arange(length) <= rows[:, None] if kind == "causal" else mask

    def dense(*qkv):
        heads_first = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(*heads_first, dense_mask).transpose(1, 2)

    def round_the_ring(q, k, v):
        added = None if mask is None else mask.to(q.dtype)
        return RingFlashAttention.apply(
            q, k, v, dist.group.WORLD, attn_mask=added, is_causal=kind == "causal"
        )

    expected, errors = torch.stack(dense_results(dense, rows, *tensors)), {}
    for dtype in (torch.float32, torch.bfloat16):
        actual = torch.stack(results(round_the_ring, *tensors[:, :, rows].to(dtype)))
        assert actual.dtype == dtype
        difference = (actual - expected).abs()
        errors[dtype] = difference.max().item(), (difference / (1 + expected.abs())).max().item()
    return errors


def check_documents_masks_and_grouped_heads(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    group, is_causal = Group.of(dist.group.WORLD), seed % 2 == 0
    length = 2 * group.size * (1 + seed)
    rows = own_rows(length)
    query, grad = torch.randn(2, 3, length, 4, 8).to(dtype)
    key, value = torch.randn(2, 3, length, 2, 8).to(dtype)
    documents = (torch.rand(3, length) < 0.1).cumsum(1) % 3  # a document may come back
    documents[torch.rand(3, length) < 0.1 * (seed % 3)] = PADDING
    mask = torch.randn(3, 4, length, length)[:, :, rows] * (seed >= 4)
    seen = (documents[:, rows, None] == documents[:, None]) & (documents != PADDING)[:, None]
    seen &= (torch.arange(length) <= rows[:, None]) | (not is_causal)
    options = {"documents": documents.cpu(), "attn_bias": mask.to(dtype) if seed >= 4 else None}
    actual = results(
        lambda *qkv: ring.ring_attention(*qkv, group, PARAMS, is_causal=is_causal, **options),
        *(x[:, rows] for x in (query, key, value, grad)),
    )
    expected = dense_results(
        lambda *qkv: reference.attention(*qkv, seen, mask),
        rows,
        *(x.float() for x in (query, key, value, grad)),
    )
    tolerances = {"atol": 1e-2, "rtol": 4e-3} if dtype == torch.float16 else {}
    torch.testing.assert_close([x.float() for x in actual], expected, **tolerances)
    return seed


def check_window_and_cap(seed, window, softcap, dtype=torch.float32):
    torch.manual_seed(seed)
    group, length = Group.of(dist.group.WORLD), 56
    rows, params = own_rows(length), PARAMS._replace(window=window, softcap=softcap)
    query, grad = torch.randn(2, 2, length, 4, 8).to(dtype)
    key, value = torch.randn(2, 2, length, 2, 8).to(dtype)
    documents = (torch.rand(2, length) < 0.04 * (seed % 3)).cumsum(1) % 2
    documents[torch.rand(2, length) < 0.15 * (seed % 3)] = PADDING
    bias = torch.randn(2, 4, length, length)[:, :, rows].to(dtype) if seed % 4 == 3 else None
    options = {"documents": documents.cpu() if seed % 3 else None, "attn_bias": bias}
    with mock.patch.object(ring, "_TILE_LENGTH", 5):
        actual = results(
            lambda *qkv: ring.ring_attention(*qkv, group, params, is_causal=True, **options),
            *(x[:, rows] for x in (query, key, value, grad)),
        )
    seen = document_mask(documents, window)[:, rows]
    expected = dense_results(
        lambda *qkv: reference.attention(*qkv, seen, bias, softcap=softcap),
        rows,
        *(x.double() for x in (query, key, value, grad)),
    )
    tolerance = 1e-2 if dtype == torch.float16 else 1e-5
    torch.testing.assert_close([x.double() for x in actual], expected, atol=tolerance, rtol=0)
    return window, softcap


def check_windows_on_flash_attention():
    """Flash attention's stand-in takes the blocks that lie wholly inside the window."""
    flash_stand_in.install()
    with mock.patch.dict(backends.BACKENDS, cpu=flash_stand_in.FLASH_ONLY):
        return [check_window_and_cap(seed, 16, None, torch.float16) for seed in (12, 13)]


def check_on_flash_attention():
    """Return how many blocks went to its stand-in, and how many to any other kernel."""
    flash_stand_in.install()
    with (
        mock.patch.dict(backends.BACKENDS, cpu=flash_stand_in.FLASH_ONLY),
        torch.profiler.profile() as profile,
        mock.patch.object(backends.Backend, "block_attention") as other,
    ):
        for seed in range(4):
            check_documents_masks_and_grouped_heads(seed, torch.float16)
    return sum(
        x.name == "aten::_flash_attention_backward" for x in profile.events()
    ), other.call_count


def count_blocks(params=PARAMS, **options):
    x = torch.randn(1, 8, 1, 8)
    backend = backends.backend_on("cpu")
    with mock.patch.object(backend, "block_attention", wraps=backend.block_attention) as kernel:
        ring.ring_attention(x, x, x, Group.of(dist.group.WORLD), params, **options)
    return kernel.call_count


def measure():
    keep_freed_memory()
    dist.init_process_group("gloo")
    short_documents = torch.arange(8 * dist.get_world_size())[None] // 4
    return {
        **{kind: paddle_errors(kind, 1024, 128) for kind in KINDS},
        "agreed": [check_documents_masks_and_grouped_heads(seed) for seed in range(8)],
        "flash": check_on_flash_attention(),
        "windows": [check_window_and_cap(n, *x) for n, x in enumerate(WINDOWS_AND_CAPS)],
        "windows on flash": check_windows_on_flash_attention(),
        "blocks in a window": [
            count_blocks(PARAMS._replace(window=window), is_causal=True) for window in (1, 5)
        ],
        "blocks": [
            count_blocks(is_causal=False),
            count_blocks(is_causal=True),
            count_blocks(is_causal=True, documents=short_documents),
        ],
    }


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request):
    return on_ranks(request.param, measure)


@pytest.mark.parametrize("kind", KINDS)
def test_the_output_and_all_gradients_match_dense_attention(kind, ranks):
    assert max(rank[kind][torch.float32][0] for rank in ranks) < 1e-5
    assert max(rank[kind][torch.bfloat16][1] for rank in ranks) < 1e-2


def test_documents_padding_masks_and_grouped_heads(ranks):
    assert [rank["agreed"] for rank in ranks] == [list(range(8))] * len(ranks)


def test_the_cuda_back_end_gives_every_block_to_flash_attention(ranks):
    assert all(on_flash >= 4 and not others for on_flash, others in (x["flash"] for x in ranks))


def test_sliding_windows_and_soft_caps(ranks):
    assert all(rank["windows"] == WINDOWS_AND_CAPS for rank in ranks)
    assert all(rank["windows on flash"] == [(16, None)] * 2 for rank in ranks)


def test_blocks_outside_the_window_are_skipped(ranks):
    """A piece of four tokens meets itself, and in a window of five also the piece before it."""
    assert [rank["blocks in a window"] for rank in ranks] == [[2, 3]] + [[2, 4]] * (len(ranks) - 1)


def check_over_nccl():
    torch.cuda.set_device(device := int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    with torch.device("cuda", device):
        dtypes = torch.float32, torch.float16
        for seed, options in enumerate(WINDOWS_AND_CAPS):
            check_window_and_cap(seed, *options, dtypes[seed % 2])
        return [check_documents_masks_and_grouped_heads(n, x) for x in dtypes for n in range(8)]


@needs_two_gpus
def test_the_ring_over_nccl():
    count = min(4, torch.cuda.device_count())
    assert on_ranks(count, check_over_nccl) == [2 * list(range(8))] * count


def test_hidden_blocks_are_skipped_and_ranks_have_equal_work(ranks):
    count = len(ranks)
    assert [rank["blocks"] for rank in ranks] == [[4 * count, 2 * count + 1, 2]] * count


def mean_bf16_error():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    tensors, rows = torch.randn(4, 1, 256, 2, 32).bfloat16(), own_rows(256)
    seen = torch.ones(1, len(rows), 256, dtype=torch.bool)
    expected = dense_results(lambda *qkv: reference.attention(*qkv, seen), rows, *tensors.float())
    actual = results(RingFlashAttention.apply, *tensors[:, :, rows])
    return (torch.stack(actual) - torch.stack(expected)).abs().mean().item()


def test_the_error_in_bf16_does_not_grow_with_the_ranks():
    two, eight = (sum(on_ranks(count, mean_bf16_error)) / count for count in (2, 8))
    assert eight < 1.1 * two


def test_one_process_needs_no_group():
    tensors = torch.randn(4, 2, 6, 2, 8)
    seen = torch.ones(1, 6, 6).tril().bool()
    torch.testing.assert_close(
        results(lambda q, k, v: RingFlashAttention.apply(q=q, k=k, v=v, is_causal=True), *tensors),
        results(lambda *qkv: reference.attention(*qkv, seen), *tensors),
    )
    assert [get_chunk_id(rank, 3) for rank in range(3)] == [(0, 5), (1, 4), (2, 3)]


def test_strided_inputs_and_rows_hidden_by_the_least_number():
    *qkv, grad = torch.randn(2, 6, 8, 2, 4).transpose(2, 3).unbind(-1)
    forbidden = torch.rand(2, 6, 6).mT < 0.3
    forbidden[0, 2] = True
    mask = forbidden[:, None] * torch.finfo(torch.float32).min
    expected = results(lambda *qkv: reference.attention(*qkv, ~forbidden), *qkv, grad)
    actual = results(lambda *qkv: RingFlashAttention.apply(*qkv, None, mask), *qkv, grad)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.ones(1, 3, 2, 8)}, "even length"),
        ({"k": torch.ones(1, 4, 3, 8), "v": torch.ones(1, 4, 3, 8)}, "divisor of its heads"),
        ({"v": torch.ones(1, 4, 2, 8).half()}, "one floating-point type"),
        ({"attn_mask": torch.ones(1, 1, 4, 8)}, r"give \[1, 1, 4, 4\]"),
        ({"attn_mask": torch.ones(1, 1, 4, 4).bool()}, "added to the scores"),
        ({"attn_mask": torch.ones(1, 1, 4, 4, requires_grad=True)}, "detach"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(RetroError, match=message):
        RingFlashAttention.apply(**dict.fromkeys("qkv", torch.ones(1, 4, 2, 8)) | changes)

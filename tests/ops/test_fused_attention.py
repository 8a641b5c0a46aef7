"""The attention of training, on each device's own back end, against the reference in fp64."""

import os

import pytest
import torch

from retro.ops import reference
from retro.ops.attention import AttentionMetadata, AttentionParams, MatchBias
from retro.ops.backends import backend_on
from retro.ops.masks import PADDING, document_mask
from tests import flash_stand_in
from tests.helpers import needs_cuda
from tests.ops.comparing import DTYPES, assert_matches, strided

# Triton's interpreter cannot multiply matrices in bf16.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TESTED_DTYPES = [x for x in DTYPES if not (IS_INTERPRETED and x == torch.bfloat16)]
PARAMS = AttentionParams(scale=0.2)

pytestmark = [
    pytest.mark.parametrize("dtype", TESTED_DTYPES, ids=str),
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)]),
]


def draw_heads(queries, keys, heads, kv_heads, size, dtype, device):
    query = torch.randn(2, queries, heads, size, dtype=dtype, device=device)
    return query, *torch.randn(2, keys, kv_heads, 2, size, dtype=dtype, device=device).unbind(3)


@pytest.mark.parametrize(
    ("shape", "has_bias"),
    [
        ((1, 1, 1, 1, 1), True),
        ((5, 19, 4, 2, 5), False),
        ((70, 130, 2, 1, 64), True),
        ((66, 40, 1, 1, 128), False),
    ],
)
def test_masked_attention(shape, has_bias, dtype, device):
    queries, keys, heads, _, size = shape
    query, key, value = draw_heads(*shape, dtype, device)
    mask = torch.rand(2, keys, device=device) < 0.7
    mask[0], mask[1, : keys * 2 // 3], mask[1, -1] = False, False, True
    match = torch.randint(9, (2, queries, keys), dtype=torch.uint8, device=device)

    def fused(query, key, value, table=None):
        bias = MatchBias(table, match) if has_bias else None
        return backend_on(device).masked_attention(query, key, value, mask, bias, PARAMS)

    def plain(query, key, value, table=None):
        bias = table[:, match.long()].transpose(0, 1) if has_bias else None
        return reference.attention(query, key, value, mask[:, None], bias, PARAMS.scale)

    tables = [torch.randn(heads, 9, device=device)] if has_bias else []
    query = strided(query) if size == 5 else query
    assert_matches(fused, plain, query, key, value, *tables, least_scale=2)


@pytest.mark.parametrize(
    ("slots", "neighbors", "length", "heads", "kv_heads", "size"),
    [(1, 1, 2, 1, 1, 3), (16, 5, 32, 4, 2, 32), (70, 2, 9, 2, 2, 64)],
)
def test_match_attention(slots, neighbors, length, heads, kv_heads, size, dtype, device):
    match = torch.randint(9, (2, slots, neighbors * length), dtype=torch.uint8, device=device)
    match *= torch.rand(match.shape, device=device) < 0.3
    match[0, 0] = 0
    assert_matches(
        lambda value, *scores: backend_on(device).match_attention(*scores, match, value, PARAMS),
        lambda value, *scores: reference.match_attention(*scores, match, value),
        torch.randn(2, neighbors * length, kv_heads, size, dtype=dtype, device=device),
        3 * torch.randn(2, slots, heads, 8, device=device),
        3 * torch.randn(2, neighbors, heads, device=device),
        least_scale=2,
    )


@pytest.mark.parametrize("window", [None, 1, 40])
@pytest.mark.parametrize("is_in_order", [True, False])
@pytest.mark.parametrize("shape", [(4, 2, 64), (3, 3, 24), (2, 1, 5)])
def test_causal_attention(shape, is_in_order, window, dtype, device):
    flash_stand_in.install()
    documents = (torch.rand(2, 300) < 0.02).cumsum(1)
    documents[0, :7] = documents[1, 250:] = PADDING
    if not is_in_order:
        documents = (documents % 2).where(torch.rand(2, 300) < 0.9, PADDING)
    metadata = AttentionMetadata.of(documents, torch.device(device))
    params, mask = PARAMS._replace(window=window), document_mask(metadata.documents, window)
    assert_matches(
        lambda *heads: backend_on(device).causal_attention(*heads, metadata, params),
        lambda *heads: reference.attention(*heads, mask, scale=params.scale),
        *draw_heads(300, 300, *shape, dtype, device),
        least_scale=2,
    )


@pytest.mark.parametrize("width", [70, 2048])  # in a wide table, a text's keys are split up
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size"), [(1, 1, 5, 1), (4, 2, 64, 7), (3, 1, 40, 16)]
)
def test_paged_attention(heads, kv_heads, size, block_size, width, dtype, device):
    check_paged(heads, kv_heads, size, block_size, width, dtype, device)


@pytest.mark.parametrize(("window", "softcap"), [(1, None), (20, 2.0), (1024, 50.0)])
def test_paged_attention_with_a_window_and_a_cap(window, softcap, dtype, device):
    """The longest window is split up, and its start is further back than one read of the ids."""
    check_paged(2, 1, 16, 7, 2048, dtype, device, window, softcap)


def check_paged(heads, kv_heads, size, block_size, width, dtype, device, window=None, softcap=None):
    kernels, options = backend_on(device).kernels, (size**-0.5, window, softcap)
    lengths, counts = [1, min(width, 300 + (window or 0)), 33, 9], [1, 1, 5, 2]
    each = -(-max(lengths) // block_size)
    tables = torch.randperm(4 * each).view(4, each)
    caches = torch.full((2, 4 * each, block_size, kv_heads, size + 3), torch.nan)[..., :size]
    for table, length in zip(tables, lengths, strict=True):
        filled = torch.arange(length)
        written = torch.randn(2, length, kv_heads, size)
        caches[:, table[filled // block_size], filled % block_size] = written
    documents = torch.zeros(4, width, dtype=torch.long)
    documents[1, :3], documents[2, 30:], documents[3, :8] = -1, 1, -1
    if window:
        documents[1, 9::11] = PADDING
    rows = torch.arange(4).repeat_interleave(torch.tensor(counts))
    positions = torch.cat([torch.arange(n - c, n) for n, c in zip(lengths, counts, strict=True)])
    indexes = [x.to(device) for x in (tables, documents, rows, positions)]
    query = strided(torch.randn(9, heads, size, dtype=dtype, device=device))
    assert_matches(
        lambda *tensors: kernels.paged_attention(*tensors, *indexes, *options),
        lambda *tensors: reference.paged_attention(*tensors, *indexes, *options),
        query,
        *caches.to(device, dtype),
        gradients=False,
    )

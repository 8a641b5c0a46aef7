"""Each operation that every set of kernels has, against its reference in fp64."""

import pytest
import torch
import torch.nn.functional as F

from retro.ops import reference
from retro.ops.backends import BACKENDS, backend_on
from retro.ops.rotary import rotary_angles, rotation_by
from tests.helpers import needs_cuda
from tests.ops.comparing import DTYPES, assert_matches, strided

PLAIN = BACKENDS["reference"]

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES, ids=str),
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)]),
]


@pytest.mark.parametrize("kind", ["mask", "causal", "both", "none"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (5, 3), (3, 17), (3, 127), (1, 4097)])
def test_softmax(kind, queries, keys, dtype, device):
    scores = 3 * torch.randn(2, 1 + (keys < 100), queries, keys, dtype=dtype, device=device)
    mask = None
    if kind in ("mask", "both"):
        mask = torch.rand(2, 1, queries, keys, device=device) > 0.3
        mask[0, 0, 0] = False
    options = 0.7, mask, kind in ("causal", "both")
    assert_matches(
        lambda x: backend_on(device).softmax(x, *options),
        lambda x: PLAIN.softmax(x, *options),
        strided(scores) if keys == 17 else scores,
    )
    if mask is not None:
        assert not (backend_on(device).softmax(scores, *options) * ~mask).any()


def test_softmax_of_extreme_scores(dtype, device):
    rows = [[6e4, -6e4, 6e4], [-torch.inf] * 3, [-6e4, -torch.inf, -6e4], [0, torch.nan, 1]]
    weights = backend_on(device).softmax(
        torch.tensor(rows, dtype=dtype, device=device)[None, None], 8.0
    )[0, 0]
    assert weights[:3].tolist() == [[0.5, 0, 0.5], [0, 0, 0], [0.5, 0, 0.5]]
    assert weights[3].isnan().any()


@pytest.mark.parametrize(("size", "width"), [(2, 2), (7, 4), (64, 64), (80, 34)])
@pytest.mark.parametrize("leading", [(), (2,), (2, 1)])
def test_rotary(size, width, leading, dtype, device):
    positions = torch.tensor([0, 257, 3], device=device)
    rotation = rotation_by(rotary_angles(positions[:, None], width, 1e4).repeat(1, 1, 2))
    x = torch.randn(*leading, 3, 3, size, dtype=dtype, device=device)
    assert_matches(
        lambda x: backend_on(device).rotate(x, rotation),
        lambda x: reference.rotate(x, positions, width, 1e4),
        strided(x) if leading == (2,) else x,
    )


@pytest.mark.parametrize("table", [(2, 3), (2, 1), (1, 3)])
def test_rotary_with_an_angle_for_each_channel(table, dtype, device):
    angles = torch.randn(*table, 1, 6, device=device)

    def plain(x):
        turned = torch.cat([-x[..., 3:], x[..., :3]], -1)
        return x * angles.cos() + turned * angles.sin()

    x = torch.randn(2, 3, 2, 6, dtype=dtype, device=device)
    assert_matches(lambda x: backend_on(device).rotate(x, rotation_by(angles)), plain, x)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size"), [(1, 1, 5, 1), (4, 2, 64, 7), (3, 1, 40, 16)]
)
def test_paged_attention(heads, kv_heads, size, block_size, dtype, device):
    kernels = backend_on(device).kernels
    lengths, counts = [1, 70, 33, 9], [1, 1, 5, 2]
    each = -(-max(lengths) // block_size)
    tables = torch.randperm(4 * each).view(4, each)
    caches = torch.full((2, 4 * each, block_size, kv_heads, size + 3), torch.nan)[..., :size]
    for table, length in zip(tables, lengths, strict=True):
        filled = torch.arange(length)
        written = torch.randn(2, length, kv_heads, size)
        caches[:, table[filled // block_size], filled % block_size] = written
    documents = torch.zeros(4, 70, dtype=torch.long)
    documents[1, :3], documents[2, 30:], documents[3, :8] = -1, 1, -1
    rows = torch.arange(4).repeat_interleave(torch.tensor(counts))
    positions = torch.cat([torch.arange(n - c, n) for n, c in zip(lengths, counts, strict=True)])
    indexes = [x.to(device) for x in (tables, documents, rows, positions)]
    query = strided(torch.randn(9, heads, size, dtype=dtype, device=device))
    assert_matches(
        lambda *tensors: kernels.paged_attention(*tensors, *indexes, size**-0.5),
        lambda *tensors: reference.paged_attention(*tensors, *indexes, size**-0.5),
        query,
        *caches.to(device, dtype),
        gradients=False,
    )


@pytest.mark.parametrize(
    ("vocabulary", "has_bias"), [(1, False), (37, True), (70, False), (2100, True)]
)
def test_cross_entropy(vocabulary, has_bias, dtype, device):
    shapes = [(6, 9), (vocabulary, 9), (vocabulary,)][: 2 + has_bias]
    hidden, *weights = (0.5 * torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    ids, backend = torch.randint(vocabulary, (6, 4), device=device), backend_on(device)
    ids[:, 1] = ids[:, 0]

    def fused(hidden, table, bias=None):
        return torch.cat(backend.select_logits(backend.loss_logits(hidden, table, bias), ids), -1)

    def plain(*tensors):
        logits = F.linear(*tensors)
        return torch.cat([logits.gather(-1, ids), logits.logsumexp(-1, keepdim=True)], -1)

    assert_matches(fused, plain, strided(hidden), *weights)

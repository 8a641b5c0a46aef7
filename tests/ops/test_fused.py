"""Each operation that every set of kernels has, against its reference in fp64."""

import pytest
import torch

from retro.ops import cross_entropy, reference
from retro.ops.kernels import kernels_on
from retro.ops.rotary import rotary_angles, rotate, rotation_by
from retro.ops.softmax import softmax
from tests.helpers import needs_cuda
from tests.ops.comparing import DTYPES, assert_matches, strided

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES, ids=str),
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)]),
]


@pytest.mark.parametrize("kind", ["mask", "causal", "both", "none"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (5, 3), (3, 17), (3, 127), (1, 4097)])
def test_softmax(kind, queries, keys, dtype, device):
    scores = 3 * torch.randn(2, 1 + (keys < 100), queries, keys, dtype=dtype, device=device)
    forbidden = None
    if kind in ("mask", "both"):
        forbidden = torch.rand(2, 1, queries, keys, device=device) < 0.3
        forbidden[0, 0, 0] = True
    options = 0.7, forbidden, kind in ("causal", "both")
    assert_matches(
        lambda x: softmax(x, *options),
        lambda x: reference.softmax(x, *options),
        strided(scores) if keys == 17 else scores,
    )
    if forbidden is not None:
        assert not (softmax(scores, *options) * forbidden).any()


def test_softmax_of_extreme_scores(dtype, device):
    rows = [[6e4, -6e4, 6e4], [-torch.inf] * 3, [-6e4, -torch.inf, -6e4], [0, torch.nan, 1]]
    weights = softmax(torch.tensor(rows, dtype=dtype, device=device)[None, None], 8.0)[0, 0]
    assert weights[:3].tolist() == [[0.5, 0, 0.5], [0, 0, 0], [0.5, 0, 0.5]]
    assert weights[3].isnan().any()


@pytest.mark.parametrize(("size", "width"), [(2, 2), (7, 4), (64, 64), (80, 34)])
@pytest.mark.parametrize("leading", [(), (2,), (2, 1)])
def test_rotary(size, width, leading, dtype, device):
    positions = torch.tensor([0, 257, 3], device=device)
    rotation = rotation_by(rotary_angles(positions[:, None], width, 1e4).repeat(1, 1, 2))
    x = torch.randn(*leading, 3, 3, size, dtype=dtype, device=device)
    assert_matches(
        lambda x: rotate(x, rotation),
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
    assert_matches(lambda x: rotate(x, rotation_by(angles)), plain, x)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size"), [(1, 1, 5, 1), (4, 2, 64, 7), (3, 1, 40, 16)]
)
def test_paged_attention(heads, kv_heads, size, block_size, dtype, device):
    kernels = kernels_on(device)
    if kernels is None:
        pytest.skip("no kernels are chosen for this device")
    lengths, counts = [1, 70, 33, 9], [1, 1, 5, 2]
    each = -(-max(lengths) // block_size)
    tables = torch.randperm(4 * each).view(4, each)
    caches = torch.full((2, 4 * each, block_size, kv_heads, size + 3), torch.nan)[..., :size]
    for table, length in zip(tables, lengths, strict=True):
        places = torch.arange(length)
        written = torch.randn(2, length, kv_heads, size)
        caches[:, table[places // block_size], places % block_size] = written
    documents = torch.zeros(4, 70, dtype=torch.long)
    documents[1, :3], documents[2, 30:], documents[3, :8] = -1, 1, -1
    rows = torch.arange(4).repeat_interleave(torch.tensor(counts))
    positions = torch.cat([torch.arange(n - c, n) for n, c in zip(lengths, counts, strict=True)])
    indexes = [x.to(device) for x in (tables, documents, rows, positions)]
    query = strided(torch.randn(9, heads, size, dtype=dtype, device=device))
    assert_matches(
        lambda *tensors: kernels.paged_attention(*tensors, *indexes),
        lambda *tensors: reference.paged_attention(*tensors, *indexes),
        query,
        *caches.to(device, dtype),
        gradients=False,
    )


@pytest.mark.parametrize(
    ("vocabulary", "has_bias"), [(1, False), (37, True), (70, False), (2100, True)]
)
def test_cross_entropy(vocabulary, has_bias, dtype, device, monkeypatch):
    for name in ("CPU_TILE", "GPU_TILE"):
        monkeypatch.setattr(cross_entropy, name, (4, 33 if vocabulary < 100 else 4096))
    shapes = [(2, 3, 9), (vocabulary, 9), (vocabulary,)][: 2 + has_bias]
    hidden, *weights = (0.5 * torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    ids = torch.randint(-2, vocabulary + 2, (2, 3, 4), device=device)
    ids[..., 1] = ids[..., 0]

    def joined(function):
        return lambda x, table, bias=None: torch.cat(function(x, table, bias, ids), -1)

    assert_matches(
        joined(cross_entropy.chosen_and_total),
        joined(reference.chosen_and_total),
        strided(hidden),
        *weights,
    )

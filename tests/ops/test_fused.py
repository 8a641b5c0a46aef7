"""Each operation that every set of kernels has, against its reference in fp64."""

import pytest
import torch
import torch.nn.functional as F

from retro.ops import reference
from retro.ops.backends import BACKENDS, backend_on
from retro.ops.rotary import rotary_angles, rotation_by
from retro.ops.sampling import NOT_FINITE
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


@pytest.mark.parametrize("width", [1, 7, 300, 9000])
def test_sampling(width, dtype, device):
    rows = [[0, 0, 1], [1, 0, 1], [0.5, 1, 1], [3, 5, 1], [1, 0, 0], [2, 0, 0.3], [0.8, 50, 0.9]]
    options = torch.tensor(rows * 2 + [[1, 10**6, 0.5]] * 4, device=device)
    logits = (2 * torch.randn(len(options), width, device=device)).to(dtype)
    logits[7:14] = logits[7:14].round()  # so that many tie
    logits[-4, 1:], logits[-3, 0], logits[-2, -1], logits[-1] = (
        -torch.inf,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    keys = torch.randint(-(2**63), 2**63 - 1, [len(options)], device=device)
    tokens = backend_on(device).kernels.sample(logits, options, keys).tolist()
    assert tokens == PLAIN.sample(logits, options, keys).tolist()
    assert tokens[-4:] == [0, NOT_FINITE, NOT_FINITE, NOT_FINITE]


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

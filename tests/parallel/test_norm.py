import pytest
import torch
import torch.nn.functional as F

from retro.parallel.groups import Group
from retro.parallel.layers import ShardedNorm
from retro.parallel.sharding import Sharding
from tests.helpers import gradients


@pytest.mark.parametrize("num_groups", [1, 3])
@pytest.mark.parametrize("centred", [True, False])
def test_it_equals_pytorchs_norm_within_each_group(num_groups, centred):
    norm = ShardedNorm(Sharding(Group(), 12), num_groups, 1e-3, centred).double()
    norm.x = torch.nn.Parameter(torch.randn(2, 5, 12).double() + 3)
    torch.nn.init.normal_(norm.weight)
    plain = F.layer_norm if centred else F.rms_norm
    expected = plain(norm.x.unflatten(-1, (num_groups, -1)), (12 // num_groups,), eps=1e-3).flatten(
        -2
    )
    expected = expected * norm.weight + (torch.nn.init.normal_(norm.bias) if centred else 0)
    actual, direction = norm(norm.x), torch.randn(2, 5, 12)
    torch.testing.assert_close(
        *((x, gradients((x * direction).sum(), norm)) for x in (actual, expected))
    )

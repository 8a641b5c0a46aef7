import pytest
import torch

from retro import RetroConfig
from retro.ops import reference
from retro.ops.backends.base import Backend
from retro.ops.rotary import rotation_for

rotate = Backend().rotate


def rotation_at(positions, width, base):
    return rotation_for(RetroConfig(rotary_size=width, rotary_base=base), positions)


@pytest.mark.parametrize("width", [4, 8])
def test_rotation_matches_the_reference(width):
    x, positions = torch.randn(2, 6, 3, 8, requires_grad=True), torch.arange(-2, 4)
    direction = torch.randn_like(x)
    results = [
        (y, *torch.autograd.grad(y, x, direction))
        for y in (
            rotate(x, rotation_at(positions, width, 100.0)),
            reference.rotate(x, positions, width, 100.0),
        )
    ]
    torch.testing.assert_close(*results)


def test_the_first_pair_turns_one_radian_for_each_position():
    turned = rotate(torch.tensor([[[1.0, 0, 0, 0]]]), rotation_at(torch.tensor([2]), 4, 1e4))
    torch.testing.assert_close(turned.flatten(), torch.tensor([-0.4161468, 0, 0.9092974, 0]))


def test_bf16_keeps_distant_positions_apart():
    x, positions = torch.ones(1, 4, 1, 8), torch.arange(2045, 2049)
    with torch.autocast("cpu", torch.bfloat16):
        turned = rotate(x.bfloat16(), rotation_at(positions, 8, 1e4)).float()
    torch.testing.assert_close(turned, reference.rotate(x, positions, 8, 1e4), atol=0.02, rtol=0)
    assert turned.diff(dim=1).abs().amax(dim=(0, 2, 3)).min() > 0.3

"""Tracers, transforms and tensors without plain memory, none of which a kernel can serve."""

import io

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from retro.ops import reference
from retro.ops.attention import AttentionParams
from retro.ops.backends import BACKENDS
from retro.ops.paged import PagedMetadata
from retro.ops.rotary import rotary_angles, rotation_by

CPU, PLAIN = BACKENDS["cpu"], BACKENDS["reference"]
ROTATION = rotation_by(rotary_angles(torch.arange(5)[:, None], 4, 1e4).repeat(1, 1, 2))


def fused(x):
    return CPU.softmax(CPU.rotate(x, ROTATION), 0.5, causal=True)


def plain(x):
    return PLAIN.softmax(reference.rotate(x, torch.arange(5), 4, 1e4), 0.5, None, True)


def forward_derivative(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def second_derivative(function, x):
    x = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad((function(x) * x.detach() + x**2).sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), x)


def gradient_of_signs(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sgn().sum(), x)[0].clone()


USES = {
    "jit": lambda f, x: torch.jit.trace(f, x.cos(), check_trace=False)(x),
    "fx": lambda f, x: make_fx(f)(x.cos())(x),
    "vmap": lambda f, x: torch.vmap(f)(x[None]),
    "func": lambda f, x: torch.func.grad(lambda y: f(y).square().sum())(x),
    "forward mode": forward_derivative,
    "second": second_derivative,
    "lazy zeros": gradient_of_signs,
    "lazy negation": lambda f, x: f(torch.complex(x, x).conj().imag),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("use", USES)
def test_they_get_what_the_reference_gives(use):
    x = torch.randn(2, 5, 3, 6)
    torch.testing.assert_close(USES[use](fused, x), USES[use](plain, x))


def test_fake_tensors_reach_no_kernel():
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        weight = torch.randn(7, 6)
        assert fused(torch.randn(2, 5, 3, 6)).fake_mode is mode
    with torch.inference_mode():
        assert CPU.linear(torch.randn(2, 6), weight).fake_mode is mode


def test_an_activation_takes_a_column_and_can_be_saved():
    x = torch.randn(1, 6).bfloat16().T.requires_grad_()
    torch.save(CPU.activate("relu", x), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), x.relu())


def test_a_cache_with_the_wrong_heads_is_refused_or_broadcast():
    layout = np.array([[0, 1]]), np.array([0]), np.array([2]), np.zeros((1, 2), int)
    paged, x = PagedMetadata(*layout, 1, torch.device("cpu")), torch.randn(2, 4, 8)

    def attend(key, value):
        return CPU.paged_attention(x, key[:, None], value[:, None], paged, AttentionParams(0.3))

    for heads in (3, 0):
        with pytest.raises((RuntimeError, ZeroDivisionError)):
            attend(x[:, :heads], x[:, :heads])
    torch.testing.assert_close(attend(x, x[:, :1]), attend(x, x[:, :1].expand_as(x)))

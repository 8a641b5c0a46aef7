"""Whole models on the C++ kernels, against the same models on the reference path."""

import gc

import pytest
import torch

from retro.ops import backends
from retro.ops.backends.cpu import backend
from tests.helpers import AIDS, MATCHES, lively_model, random_inputs
from tests.options import GEMMA, OLMO

CPU = backends.BACKENDS["cpu"]
VARIANTS = [
    {},
    AIDS,
    MATCHES,
    {"norm": "rmsnorm", "activation": "swiglu", "num_kv_heads": 2, "bias": False},
    {"norm_placement": "post", "activation": "squared_relu", "tied_head": False},
    {"norm_placement": "normformer", "activation_checkpointing": True},
    {"parallel_residual": True, "rotary_size": 2, "output_bias": True},
    GEMMA,
    OLMO | {"lora_rank": 16},
]


@pytest.fixture(params=[True, False], ids=["own products", "PyTorch's products"])
def products(request, monkeypatch):
    monkeypatch.setattr(backend, "OWN_BF16_IS_FASTEST", request.param)


def step(model, tokens, neighbors, autocast):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        losses = model(tokens, neighbors, tokens.roll(-1, 1), return_logits=False).token_losses
    losses.sum().backward()
    grads = {name: x.grad.double() for name, x in model.named_parameters() if x.grad is not None}
    return {"losses": losses.detach().double(), **grads}


@pytest.mark.parametrize("changes", VARIANTS)
@pytest.mark.parametrize("is_mixed", [True, False])
def test_bf16_is_as_close_to_fp64_as_on_the_reference_path(
    changes, is_mixed, products, monkeypatch
):
    model = lively_model(**changes).bfloat16().train()
    inputs = random_inputs(model.config, batch=4, length=23)
    exact = step(model.double(), *inputs, autocast=False)
    model.to(torch.float32 if is_mixed else torch.bfloat16)
    fused = step(model, *inputs, is_mixed)
    monkeypatch.setattr(backends, "backend_name", lambda device_type: "reference")
    plain = step(model, *inputs, is_mixed)
    assert fused.keys() == exact.keys()
    assert not torch.equal(fused["losses"], plain["losses"])
    errors, usual = (
        torch.stack([(x[name] - y).norm() / (y.norm() + 0.01) for name, y in exact.items()])
        for x in (fused, plain)
    )
    assert errors.mean() < 1.5 * usual.mean() + 0.002
    # Like any flash attention, the backward pass starts from the rounded result. That shows in the
    # gradient of queries whose values are nearly alike.
    assert (errors < 2 * usual + 0.05).all()


@pytest.mark.parametrize("frozen", [(), (0,), (1,), (2,), (0, 1), (1, 2)])
def test_a_product_has_just_the_gradients_that_are_wanted(frozen, products):
    tensors = [torch.randint(-3, 4, shape).float() for shape in [(2, 40, 9), (5, 9), (5,)]]
    leaves = [x.requires_grad_() for n, x in enumerate(tensors) if n not in frozen]
    with torch.autocast("cpu", torch.bfloat16):
        ours = CPU.linear(*tensors).relu_()
    exact = torch.nn.functional.linear(*tensors).relu()
    found = [(x.float(), *torch.autograd.grad(x.sum(), leaves)) for x in (ours, exact)]
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_an_activation_is_remade_unless_it_has_been_changed(monkeypatch):
    monkeypatch.setattr(backend, "OWN_BF16_IS_FASTEST", True)
    x = torch.tensor([[-1.0, 3]], dtype=torch.bfloat16, requires_grad=True)
    weight = torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True)
    for factor in (1, 2):
        inner = CPU.activate("relu", x)
        result = CPU.linear(inner if factor == 1 else inner.mul_(factor), weight)
        memory = torch.multiprocessing.reductions.StorageWeakRef(inner.untyped_storage())
        del inner
        gc.collect(0)
        assert memory.expired() == (factor == 1)
        assert torch.autograd.grad(result, weight)[0].tolist() == [[0, 3 * factor]]

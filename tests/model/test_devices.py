"""Whole models on each device's back end and in each precision, against the reference in fp64."""

import copy
import os

import pytest
import torch

from retro.ops import backends
from tests import flash_stand_in
from tests.helpers import (
    AIDS,
    MATCHES,
    awkward_inputs,
    gradients,
    lively_model,
    matches_for,
    needs_cuda,
)

VARIANTS = {
    "published": {},
    "matches": MATCHES | {"num_kv_heads": 1, "suffix_head": True, "key_offset": True},
    "modern": AIDS | {"norm": "rmsnorm", "activation": "swiglu", "num_kv_heads": 1},
    "retrofit": AIDS | {"encoder_num_layers": 0, "cross_attention_gate": True, "suffix_head": True},
    "post_norm": {"norm_placement": "post", "learned_positions": 24, "sequence_length": 16},
    "normformer": {"norm_placement": "normformer", "activation_checkpointing": True},
}
# The dtype of the weights, and that of autocast.
PRECISIONS = {
    "32": (torch.float32, None),
    "16-mixed": (torch.float32, torch.float16),
    "16-true": (torch.float16, None),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "bf16-true": (torch.bfloat16, None),
}
if os.environ.get("TRITON_INTERPRET") == "1":  # which is slow, and has no bf16 products
    VARIANTS = {name: VARIANTS[name] for name in ("matches", "modern")}
    PRECISIONS = {name: PRECISIONS[name] for name in ("32", "16-mixed")}


def step(model, inputs, autocast=None):
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        output = model(*inputs, suffix_matches=matches_for(model.config, inputs[0]))
    results = {"logits": output.logits, "loss": output.loss, **gradients(output.loss, model)}
    return {name: x.detach().cpu().double() for name, x in results.items()}


def errors(found, exact):
    return torch.stack([(found[name] - x).norm() / (x.norm() + 0.01) for name, x in exact.items()])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_on_its_devices_kernels_equals_the_reference(
    variant, precision, device, monkeypatch
):
    flash_stand_in.install()
    dtype, autocast = PRECISIONS[precision]
    model = lively_model(**VARIANTS[variant], num_heads=2).to(dtype).train()
    inputs = awkward_inputs(model.config)
    exact = step(copy.deepcopy(model).double(), inputs)
    fused = errors(step(model.to(device), inputs, autocast), exact)
    if precision == "32":
        assert fused.max() < 1e-4
        return
    monkeypatch.setattr(backends, "backend_name", lambda device_type: "reference")
    plain = errors(step(model, inputs, autocast), exact)
    rounding = torch.finfo(autocast or dtype).eps
    assert fused.mean() < 1.5 * plain.mean() + rounding
    assert (fused < 2 * plain + 8 * rounding).all()

"""The model against tensors recorded from NeMo 1.18.1's RETRO.

Two cases are kept here. `RETRO_NEMO_REFERENCE` may name a folder with the others.
"""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from retro import RetroConfig, RetroModel
from retro.ops import masks
from tests.helpers import gradients

FOLDERS = [Path(__file__).parent / "nemo", Path(os.environ.get("RETRO_NEMO_REFERENCE", "absent"))]
RENAMED = {
    "input_layernorm": "attention_norm",
    "self_attention": "attention",
    "inter_attention.cross_attention": "cross_attention",
    "post_inter_attention_layernorm": "feed_forward_norm",
    "inter_attention": "cross_attention",
    "dense_4h_to_h": "output",
    "dense_h_to_4h_2": "up",
    "dense": "output",
    "mlp": "feed_forward",
}


def load_case(name):
    for folder in FOLDERS:
        if (folder / f"{name}.json").exists():
            case = json.loads((folder / f"{name}.json").read_text())
            return case, load_file(folder / f"{name}.safetensors")
    pytest.skip("set RETRO_NEMO_REFERENCE to the folder of NeMo's recorded cases")


def config_of(case):
    nemo = case["constructor"]
    head_size = nemo.get("kv_channels") or nemo["hidden_size"] // nemo["num_attention_heads"]
    return RetroConfig(
        vocab_size=nemo["vocab_size"],
        hidden_size=nemo["hidden_size"],
        num_heads=nemo["num_attention_heads"],
        head_size=head_size,
        rotary_size=min(head_size, 32),
        ffn_hidden_size=nemo["ffn_hidden_size"],
        num_layers=nemo["dec_num_layers"],
        cross_attention_layers=nemo["dec_cross_attention"],
        encoder_num_layers=nemo["enc_num_layers"],
        encoder_cross_attention_layers=nemo["enc_cross_attention"],
        chunk_size=nemo["chunk_size"],
        norm=nemo.get("normalization", "layernorm"),
        norm_epsilon=nemo.get("layernorm_epsilon", 1e-5),
        activation=nemo.get("activation", "gelu") + "_tanh" * nemo.get("bias_gelu_fusion", True),
        bias=nemo.get("bias", True),
        output_bias=True,
        align_continuation=nemo.get("version", 1) > 1,
        cross_attention_bias_everywhere=True,
        pad_id=-1,
        eos_id=nemo["tokenizer"]["eos_id"],
    )


def our_name(name, config):
    if name.startswith(("encoder_embedding", "tokens_head")):
        return "embedding.weight" if name.endswith("weight") else "head.bias"
    stack, _, rest = name.split(".", 2)
    prefix = "encoder." if stack == "encoder" else ""
    if rest.startswith("final_layernorm"):
        return prefix + rest.replace("final_layernorm", "norm")
    _, number, rest = rest.split(".", 2)
    layer = int(number) + (min(config.cross_attention_layers) if stack == "post_decoder" else 0)
    crossing = config.encoder_cross_attention_layers if prefix else config.cross_attention_layers
    renamed = RENAMED | {
        "post_attention_layernorm": "cross_norm" if layer in crossing else "feed_forward_norm",
        "dense_h_to_4h": "gate" if "glu" in config.activation else "up",
    }
    for theirs, ours in renamed.items():
        rest = re.sub(rf"\b{theirs}\b", ours, rest)
    return f"{prefix}layers.{layer}.{rest}"


def section(tensors, prefix, config):
    return {
        our_name(name.removeprefix(prefix), config): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix) and not name.endswith("inv_freq")
    }


@pytest.mark.parametrize(
    "name",
    [
        "full_plain",
        "full_pad_eos",
        "full_ragged",
        "full_ragged_almost",
        "full_wide_head",
        "full_no_neighbours",
        "full_shipped_config",
        "full_rmsnorm_swiglu",
        "full_version2",
        "full_no_bias_geglu",
    ],
)
def test_logits_losses_and_gradients(name):
    case, tensors = load_case(name)
    config = config_of(case)
    model = RetroModel(config)
    model.load_state_dict(section(tensors, "weight.", config))
    output = model(
        tensors["input.input_ids"].masked_fill(~tensors["input.input_attn_mask"], -1),
        tensors["input.retrieved_ids"].masked_fill(~tensors["input.retrieved_attn_mask"], -1),
        tensors["input.labels"],
    )
    compare = tensors["compare"]
    expected_gradients = section(tensors, "grad." if compare.all() else "grad_compare.", config)
    actual_gradients = gradients(output.token_losses[compare].mean(), model)
    assert expected_gradients  # a case records those of some parameters only
    torch.testing.assert_close(
        (
            output.logits[compare],
            output.token_losses[compare],
            {name: actual_gradients[name] for name in expected_gradients},
        ),
        (tensors["output.logits"][compare], tensors["output.loss"][compare], expected_gradients),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("kind", ["padding", "causal"])
def test_masks(kind):
    _, tensors = load_case(f"mask_{kind}")
    mask = getattr(masks, f"{kind}_mask")(
        tensors["input.source_mask"], tensors["input.target_mask"]
    )
    assert torch.equal(mask, tensors["output.mask"])

"""What `output_attentions=True` says that each position read, against what it did read."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import AIDS, MATCHES, PAD, awkward_inputs, gradients, lively_model, random_inputs

VARIANTS = {
    "published": {},
    "aids": AIDS | {"num_kv_heads": 2, "neighbor_ranks": 2},
    "table": AIDS | {"encoder_num_layers": 0, "cross_attention_gate": True},
    "nemo": {"align_continuation": False, "norm_placement": "normformer", "rotary_size": 2},
    "parallel_residual": {"parallel_residual": True, "cross_attention_layers": (2, 0)},
    "matches": MATCHES | {"num_kv_heads": 2},
    "encoded_matches": MATCHES | {"encoder_num_layers": 1, "copy_head": True},
}


@pytest.fixture(params=VARIANTS)
def model(request):
    return lively_model(**VARIANTS[request.param])


def by_position(x, length, chunk_size=4):
    """Give each position the entry of `x` [b, chunks, ...] for the chunk that it reads."""
    return x[:, ((torch.arange(length) + 1) // chunk_size - 1).clamp(min=0)]


def values_of(attention, encoded):
    """Return each query head's values, [..., 4 heads, 4 channels]."""
    if hasattr(attention, "value"):
        values = attention.value(encoded).unflatten(-1, (-1, 4))
    else:
        values = attention.key_value(encoded).unflatten(-1, (-1, 2, 4))[..., 1, :]
    return values.repeat_interleave(4 // values.shape[-2], -2)


def test_the_weights_times_the_values_give_each_layers_output(model):
    tokens, neighbors, _ = awkward_inputs(model.config)
    attentions = [x.cross_attention for x in model.layers if x.cross_attention]
    outputs = {}
    for module in (model.encoder, *attentions):
        module.register_forward_hook(lambda module, _, output: outputs.update({module: output}))
    found = model(tokens, neighbors, output_attentions=True).cross_attentions
    encoded = outputs[model.encoder]
    encoded = encoded[neighbors] if encoded.ndim == 2 else encoded.unflatten(0, (3, -1))

    for attention, weights in zip(attentions, found, strict=True):
        assert weights.shape == (3, 4, 18, 2, 8)
        values = by_position(values_of(attention, encoded), 18)
        read = torch.einsum("bhnrl,bnrlhe->bnhe", weights, values).flatten(2)
        reads = outputs[attention].any(-1)
        torch.testing.assert_close(attention.output(read)[reads], outputs[attention][reads])
        assert 20 < reads.sum() < 45
        assert not weights.transpose(1, 2)[~reads].any()
        assert not weights.movedim(1, -1)[by_position(neighbors, 18) == PAD].any()
        sums = weights.sum((-1, -2)).transpose(1, 2)[reads]
        if model.config.match_attention:
            assert 0.1 < sums.max() < 1
        else:
            torch.testing.assert_close(sums, torch.ones_like(sums))


@pytest.mark.parametrize("variant", ["aids", "table", "encoded_matches"])
def test_the_copy_shares_give_the_change_in_probability(variant):
    model = lively_model(**VARIANTS[variant])
    tokens, neighbors, _ = awkward_inputs(model.config)
    mixed = model(tokens, neighbors).logits.softmax(-1)
    shares = model(tokens, neighbors, return_logits=False, output_attentions=True).copy_shares
    model.copy_head = None
    plain = model(tokens, neighbors).logits.softmax(-1)
    copyable = F.one_hot(by_position(neighbors, 18), 23).float()
    copied = torch.einsum("bnrl,bnrlv->bnv", shares, copyable)
    assert copied.max() > 0.05
    torch.testing.assert_close(mixed, copied + (1 - copied.sum(-1, keepdim=True)) * plain)


def test_asking_changes_no_other_result(model):
    inputs = awkward_inputs(model.config)
    asked, plain = model(*inputs, output_attentions=True), model(*inputs)
    torch.testing.assert_close(asked[:3], plain[:3], atol=0, rtol=0)
    assert plain.cross_attentions is plain.copy_shares is None
    assert (asked.copy_shares is not None) == model.config.copy_head


def test_asking_changes_no_gradient_under_dropout_and_recomputation():
    def step(output_attentions):
        options = {"dropout": 0.1, "attention_dropout": 0.1, "activation_checkpointing": True}
        model = lively_model(**AIDS, **options).train()
        output = model(*awkward_inputs(model.config), output_attentions=output_attentions)
        return gradients(output.loss, model)

    torch.testing.assert_close(step(True), step(False))


@pytest.mark.parametrize(("length", "retrieves"), [(14, False), (3, True)])
def test_with_nothing_to_read_all_are_zeros(length, retrieves):
    model = lively_model(**AIDS)
    tokens, neighbors = random_inputs(model.config, length=length)
    output = model(tokens, neighbors if retrieves else None, output_attentions=True)
    torch.testing.assert_close(output.cross_attentions, (torch.zeros(2, 4, length, 2, 8),) * 2)
    torch.testing.assert_close(output.copy_shares, torch.zeros(2, length, 2, 8))


def test_a_plain_model_has_no_cross_attentions():
    model = lively_model(**AIDS, cross_attention_layers=())
    output = model(*random_inputs(model.config), output_attentions=True)
    assert (output.cross_attentions, output.copy_shares) == ((), None)


def test_under_autocast_they_are_in_fp32(model):
    tokens, neighbors = random_inputs(model.config)
    exact = model(tokens, neighbors, output_attentions=True)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(tokens, neighbors, output_attentions=True)
    torch.testing.assert_close(rounded[3:], exact[3:], atol=0.05, rtol=0)

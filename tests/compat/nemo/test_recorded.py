"""The classes against tensors recorded from NeMo."""

import pytest
import torch

from retro.compat import nemo
from tests.helpers import gradients, needs_cuda
from tests.nemo_cases import FULL_CASES, Case, assert_near, stepwise_logits


@pytest.mark.parametrize("name", ["rotary", "rotary_negative_offset", "rotary_partial"])
def test_rotary_positions(name):
    case = Case(name)
    table = nemo.RotaryEmbedding(**case.options)(**case.call)
    case.assert_matches("output.table", table)
    case.assert_matches("output.rotated", nemo.apply_rotary_pos_emb(case.tensors["input.x"], table))


@pytest.mark.parametrize("kind", ["padding", "causal"])
def test_masks(kind):
    case = Case(f"mask_{kind}")
    mask = nemo.build_attention_mask_3d(**case.call | {"attn_mask_type": nemo.AttnMaskType[kind]})
    assert torch.equal(mask, case.tensors["output.mask"])


@pytest.mark.parametrize("name", ["cca", "cca_masked"])
def test_chunked_cross_attention(name):
    case = Case(name)
    output, bias = case.module()(**case.call)
    case.assert_matches("output.out", output)
    assert torch.equal(bias, case.tensors["output.bias"])


@pytest.mark.parametrize("name", ["encoder", "decoder"])
def test_stacks(name):
    case = Case(name)
    case.assert_matches("output.out", case.module()(**case.call))


@pytest.mark.parametrize("name", FULL_CASES)
def test_logits_losses_and_gradients(name):
    case = Case(name)
    model = case.module()
    assert_near(dict(model.state_dict()), case.section("weight."))
    case.assert_matches("output.logits", model(**case.call))
    loss = model(**case.call, labels=case.tensors["input.labels"])
    case.assert_matches("output.loss", loss)
    if name != "full_no_neighbours_short":  # which records none
        actual = gradients(loss[case.compare].mean(), model)
        assert case.gradients
        assert_near({name: actual[name] for name in case.gradients}, case.gradients)


@pytest.mark.parametrize("name", FULL_CASES)
def test_steps_give_the_ordinary_logits(name):
    case = Case(name)
    model = case.module()
    for prompt_length in (1, 5):
        case.assert_matches("output.logits", stepwise_logits(model, case.call, prompt_length))


@needs_cuda
def test_on_a_gpu():
    case = Case("full_pad_eos")
    model, call = case.module().cuda(), {name: x.cuda() for name, x in case.call.items()}
    case.assert_matches("output.logits", model(**call).cpu())
    case.assert_matches("output.logits", stepwise_logits(model, call, 3).cpu())


def test_the_parts_of_the_full_model_can_be_called_alone():
    case = Case("full_post_ln")
    model, (ids, real, neighbors, real_neighbors) = case.module(), case.call.values()
    pair = model.pre_decoder(model.encoder_embedding(ids), real)
    for name, states in zip(("residual", "normed"), pair, strict=True):
        assert_near(states[real.T], case.tensors[f"debug.pre_decoder_{name}"][real.T])
    embedded = model.encoder_embedding(neighbors)
    encoded = model.encoder(embedded, real_neighbors, real, pair[1].transpose(0, 1))
    assert_near(encoded[real_neighbors], case.tensors["debug.encoded_neighbours"][real_neighbors])
    model.post_decoder.set_input_tensor(pair)
    hidden = model.post_decoder(None, real, real_neighbors, encoded)
    logits = model.tokens_head(hidden, model.word_embeddings_weight())
    case.assert_matches("output.logits", logits.transpose(0, 1))

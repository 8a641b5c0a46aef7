import copy

import pytest
import torch
import torch.nn.functional as F

from retro import RetroError
from retro.model.mixture import HEADS_GRADIENT_SCALE
from retro.model.suffix_head import Continuations
from tests.helpers import AIDS, awkward_inputs, gradients, lively_model, matches_for, random_inputs

ALONE = {"cross_attention_layers": ()}


@pytest.fixture(params=[ALONE, AIDS], ids=["alone", "with_a_copy_head"])
def model(request):
    return lively_model(suffix_head=True, **request.param).double()


def test_it_mixes_as_defined():
    model = lively_model(suffix_head=True, **ALONE).double()
    tokens, _ = random_inputs(model.config)
    matches, states = matches_for(model.config, tokens), []
    model.norm.register_forward_hook(lambda module, inputs, output: states.append(output))
    own, found = model(tokens).logits.softmax(-1), Continuations(*matches.long().unbind(-1))
    masses = model.suffix_head(states[0], own.gather(-1, found.tokens).log(), found).exp()
    assert (masses > 0).tolist() == (found.lengths > 0).tolist()
    expected = own.scatter_add(-1, found.tokens, masses) / (1 + masses.sum(-1, keepdim=True))
    torch.testing.assert_close(model(tokens, suffix_matches=matches).logits.softmax(-1), expected)


def test_the_loss_and_its_gradient_are_those_of_the_logits(model, monkeypatch):
    tokens, neighbors, targets = awkward_inputs(model.config)
    inputs = {"neighbor_ids": neighbors, "suffix_matches": matches_for(model.config, tokens)}
    output = model(tokens, targets=targets, **inputs)
    counted = targets.where(output.token_losses != 0, -100)
    expected = F.cross_entropy(output.logits.transpose(1, 2), counted, reduction="sum")
    monkeypatch.setattr(model.head, "loss_rows", lambda hidden: 7)
    (actual,) = model.forward_step(input_ids=tokens, targets=targets, **inputs)
    torch.testing.assert_close(actual, expected)
    found = gradients(actual, model)
    torch.testing.assert_close(found, gradients(expected, model))
    assert all(x.any() for name, x in found.items() if "suffix_head" in name)


@pytest.mark.parametrize("every", [1, 3], ids=["all_count", "most_are_ignored"])
def test_token_losses_are_those_of_the_logits(model, every):
    tokens, neighbors = random_inputs(model.config)
    targets = torch.full_like(tokens, -100)
    targets[:, ::every] = tokens.roll(-1, 1)[:, ::every]
    output = model(tokens, neighbors, targets, suffix_matches=matches_for(model.config, tokens))
    expected = F.cross_entropy(output.logits.transpose(1, 2), targets, reduction="none")
    torch.testing.assert_close(output.token_losses, expected)
    weights, parameters = torch.rand_like(expected), list(model.parameters())
    found, wanted = (
        torch.autograd.grad(x, parameters, weights, retain_graph=True)
        for x in (output.token_losses, expected)
    )
    torch.testing.assert_close(found, wanted)


def test_in_training_the_rest_learns_as_if_there_were_no_head(model):
    tokens, neighbors, targets = awkward_inputs(model.config)
    matches = matches_for(model.config, tokens)
    exact = model(tokens, neighbors, targets, suffix_matches=matches).loss
    expected = gradients(HEADS_GRADIENT_SCALE * exact, model)
    headless = copy.deepcopy(model)
    headless.copy_head = headless.suffix_head = None
    expected |= gradients(headless(tokens, neighbors, targets).loss, headless)
    actual = model.train()(tokens, neighbors, targets, suffix_matches=matches).loss
    torch.testing.assert_close(actual, exact)
    torch.testing.assert_close(gradients(actual, model), expected)


def test_a_joint_gradient_is_that_of_the_loss():
    model = lively_model(suffix_head=True, joint_gradient=True, **AIDS).double()
    inputs = awkward_inputs(model.config)
    matches = matches_for(model.config, inputs[0])
    exact, training = (model.train(x)(*inputs, suffix_matches=matches).loss for x in (False, True))
    torch.testing.assert_close(gradients(training, model), gradients(exact, model))


def test_without_matches_it_is_off(model):
    tokens, neighbors = random_inputs(model.config)
    matches = matches_for(model.config, tokens)
    none, empty, real = (
        model(tokens, neighbors, suffix_matches=x) for x in (None, 0 * matches, matches)
    )
    torch.testing.assert_close(empty.logits, none.logits)
    assert not torch.allclose(real.logits, none.logits)
    model.suffix_head = None
    assert torch.equal(model(tokens, neighbors).logits, none.logits)


def test_no_logit_depends_on_a_later_token(model):
    tokens, neighbors = random_inputs(model.config, batch=1)
    before = model(tokens, neighbors, suffix_matches=matches_for(model.config, tokens)).logits
    for position in range(tokens.shape[1]):
        changed = tokens.clone()
        changed[0, position:] = 8 - changed[0, position:].clamp(max=3)
        after = model(changed, neighbors, suffix_matches=matches_for(model.config, changed)).logits
        torch.testing.assert_close(after[0, :position], before[0, :position])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: x[:, 1:], "has shape"),
        (lambda x: x[..., :4], "has shape"),
        (lambda x: x[0, 0], "has shape"),
        (lambda x: x.float(), "give integers"),
        (lambda x: x + 99, "outside the vocabulary"),
    ],
)
def test_wrong_matches_are_refused(spoil, cause):
    model = lively_model(suffix_head=True)
    tokens, _ = random_inputs(model.config)
    with pytest.raises(RetroError, match=cause):
        model(tokens, suffix_matches=spoil(matches_for(model.config, tokens)))

"""Choosing a kind of cross-attention, and adding one."""

import pytest
import torch

from retro import Engine, RetroError, RetroModel, SamplingParams
from retro.model import cross_attention
from retro.model.weights import cross_state_weight, input_weight, output_weight
from retro.parallel.layers import ColumnLinear, RowLinear
from retro.retrieval.prompts import neighbor_ids
from tests.helpers import awkward_inputs, gradients, lively_model, small_config


class NarrowAttention(cross_attention.CrossAttention):
    """One head of five channels, so that its cache has a shape of its own."""

    projections = ("key", "value")
    cross_state_linears = ("key_value",)
    cache_shape = (2, 5)
    flops_per_key = 20

    def __init__(self, config, spec, groups):
        super().__init__(config, spec, groups)
        self.query = ColumnLinear(input_weight(config, spec, 5), False, groups)
        self.key_value = ColumnLinear(cross_state_weight(config, spec, 10), False, groups)
        self.output = RowLinear(output_weight(config, spec, 5), False, groups)

    def project(self, encoded):
        return self.key_value(encoded.states).flatten(1, 2).chunk(2, -1)

    def attend(self, x, neighbors, encoded):
        key, value = self.window_projections(neighbors, encoded)
        scores = neighbors.layout.to_windows(self.query(x)) @ key.mT
        return scores.where(neighbors.is_token[:, None], -1e4).softmax(-1) @ value


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(cross_attention, "_KINDS", dict(cross_attention._KINDS))
    cross_attention.register("narrow")(NarrowAttention)


@pytest.mark.parametrize("encoder_layers", [0, 1])
def test_a_new_kind_trains(encoder_layers):
    model = lively_model(cross_attention="narrow", encoder_num_layers=encoder_layers).train()
    tokens, neighbors, targets = awkward_inputs(model.config)
    (loss,) = model.forward_step(input_ids=tokens, neighbor_ids=neighbors, targets=targets)
    torch.testing.assert_close(loss, model(tokens, neighbors, targets).token_losses.sum())
    assert gradients(loss, model)["layers.2.cross_attention.key_value.weight"].any()


def test_a_new_kind_decodes_as_it_scores(database):
    settings = database.model_settings()
    model = lively_model(**settings, cross_attention="narrow", encoder_num_layers=0)
    prompt = list(range(5, 16))
    params = SamplingParams(max_new_tokens=30, temperature=0, ignore_eos=True, logprobs=0)
    (completion,) = Engine(model, database).generate([prompt], params)
    tokens = torch.tensor([prompt + completion.token_ids[:-1]])
    sources = completion.sources[: tokens.shape[1] // model.config.chunk_size]
    neighbors = torch.from_numpy(neighbor_ids(model.config, sources))[None]
    log_p = model(tokens, neighbors).logits[0, 10:].log_softmax(-1)
    assert [x.logprob for x in completion.logprobs] == pytest.approx(
        log_p.amax(-1).tolist(), abs=1e-4
    )
    assert not torch.allclose(log_p, model(tokens).logits[0, 10:].log_softmax(-1), atol=1e-2)


def test_a_kind_is_saved_with_its_model(tmp_path):
    lively_model(cross_attention="narrow").save_pretrained(tmp_path)
    assert type(RetroModel.from_pretrained(tmp_path).layers[1].cross_attention) is NarrowAttention


def test_either_key_chooses_match_attention():
    inputs = awkward_inputs(small_config())
    by_name, by_switch = lively_model(cross_attention="match"), lively_model(match_attention=True)
    assert torch.equal(by_name(*inputs).logits, by_switch(*inputs).logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cross_attention": "wide"}, "'wide'; it must be one of chunked, match, narrow"),
        ({"cross_attention": "encoder"}, "'encoder'; it must be one of"),
        ({"cross_attention": "narrow", "match_attention": True}, "set model.match_attention=false"),
        ({"cross_attention": "narrow", "shifted_keys": True}, "set model.shifted_keys=false"),
        ({"cross_attention": "match", "align_continuation": False}, "align_continuation=true$"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(options, message):
    with pytest.raises(RetroError, match=message):
        RetroModel(small_config(**options))


def test_a_kind_without_weights_refuses_to_give_them():
    model = lively_model(cross_attention="narrow")
    with pytest.raises(RetroError, match="NarrowAttention has no attention_weights"):
        model(*awkward_inputs(model.config), output_attentions=True)


def test_a_name_is_registered_once():
    with pytest.raises(RetroError, match="already called 'match'"):
        cross_attention.register("match")(NarrowAttention)

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from retro import RetroConfig, RetroError, RetroModel
from retro.attention.local import LocalContext
from tests.helpers import (
    AIDS,
    EOS,
    MATCHES,
    PAD,
    awkward_inputs,
    gradients,
    lively_model,
    random_inputs,
    small_config,
)
from tests.options import CHANGES, GEMMA, NEEDS, TESTED_ELSEWHERE

VARIANTS = {
    "published": {},
    "aids": AIDS,
    "no_encoder": AIDS | {"encoder_num_layers": 0},
    "matches": MATCHES,
    "key_offset": MATCHES | {"key_offset": True},
    "modern": AIDS
    | {"norm": "rmsnorm", "activation": "swiglu", "num_kv_heads": 2, "encoder_hidden_size": 8},
    "post_norm": {"norm_placement": "post", "learned_positions": 24, "sequence_length": 16},
    "normformer": {"norm_placement": "normformer", "activation": "squared_relu"},
    "gemma": GEMMA | {"layers_without_rotary": (2,), "lora_rank": 16},
}


@pytest.fixture(params=VARIANTS)
def model(request):
    return lively_model(**VARIANTS[request.param])


@pytest.mark.parametrize("length", [1, 3, 4, 5, 8, 11])
def test_a_prefix_has_the_logits_of_the_whole(model, length):
    tokens, neighbors = random_inputs(model.config)
    logits = model(tokens[:, :length], neighbors[:, : length // 4]).logits
    assert logits.shape == (2, length, 23)
    torch.testing.assert_close(logits, model(tokens, neighbors).logits[:, :length])


@pytest.mark.parametrize("position", range(1, 14, 2))
def test_a_token_changes_nothing_before_it(model, position):
    tokens, neighbors = random_inputs(model.config)
    before = model(tokens, neighbors).logits
    tokens[:, position] += 1
    after = model(tokens, neighbors).logits
    assert torch.equal(before[:, :position], after[:, :position])
    assert not torch.allclose(before[:, position], after[:, position])


@pytest.mark.parametrize("chunk", range(3))
def test_neighbors_are_first_read_at_their_chunks_last_token(model, chunk):
    tokens, neighbors = random_inputs(model.config)
    before = model(tokens, neighbors).logits
    neighbors[:, chunk] += 1
    after, last = model(tokens, neighbors).logits, 4 * chunk + 3
    assert torch.equal(before[:, :last], after[:, :last])
    assert not torch.allclose(before[:, last], after[:, last])


@pytest.mark.parametrize("end", range(3, 9))
@pytest.mark.parametrize("boundary", ["eos", "eos_and_padding", "document_ids"])
def test_nothing_crosses_a_document_boundary(model, end, boundary):
    tokens, neighbors = random_inputs(model.config, length=18, high=4)
    start, given = end + 1, {}
    if boundary == "document_ids":
        given = {"document_ids": 7 - 9 * (torch.arange(18) > end).long().expand(2, -1)}
    else:
        tokens[:, end] = EOS
    if boundary == "eos_and_padding":
        start = -(-start // 4) * 4
        tokens[:, end + 1 : start] = PAD
    before = model(tokens, neighbors, **given).logits
    tokens[:, :end] = 5 - tokens[:, :end]
    neighbors[:, : end // 4 + 1] += 1
    assert torch.equal(before[:, start:], model(tokens, neighbors, **given).logits[:, start:])
    neighbors[:, 3] += 1
    assert not torch.allclose(before[:, 15], model(tokens, neighbors, **given).logits[:, 15])


def test_under_key_offset_half_of_a_key_is_that_of_the_token_before(monkeypatch):
    keys, attend, tokens = [], LocalContext.attend, torch.tensor([[2, 3, 4, EOS, 5, 6]])

    def note(context, layer, query, key, *rest):
        keys.append(key[0])
        return attend(context, layer, query, key, *rest)

    monkeypatch.setattr(LocalContext, "attend", note)
    for options in ({"rotary_size": 2}, {"key_offset": True}):
        lively_model(num_layers=1, cross_attention_layers=(), **options)(tokens)
    plain, offset = keys
    assert torch.equal(offset[..., :2], plain[..., :2])
    assert torch.equal(offset[[1, 2, 3, 5], :, 2:], plain[[0, 1, 2, 4], :, 2:])
    assert not offset[[0, 4], :, 2:].any()


def test_retrieval_off_equals_all_neighbors_masked(model):
    tokens, neighbors = random_inputs(model.config)
    masked = model(tokens, torch.full_like(neighbors, PAD), tokens)
    assert torch.equal(masked.logits, model(tokens).logits)
    assert all(grad.isfinite().all() for grad in gradients(masked.loss, model).values())


def test_what_stands_for_padding_has_no_effect(model):
    tokens, neighbors, _ = awkward_inputs(model.config)
    before = model(tokens, neighbors).logits
    with torch.no_grad():
        model.embedding.weight[PAD] = torch.randn(16)
    after = model(tokens, neighbors).logits
    if model.copy_head is None:  # which reads the probabilities, and so that of the pad id too
        assert torch.equal(before[tokens != PAD][:, 1:], after[tokens != PAD][:, 1:])
    model.config = dataclasses.replace(model.config, pad_id=99)
    outside = model(*(ids.masked_fill(ids == PAD, 99) for ids in (tokens, neighbors))).logits
    assert torch.equal(outside, after)


def test_the_loss_is_the_cross_entropy_of_the_logits(model):
    tokens, neighbors, targets = awkward_inputs(model.config)
    fast = model(tokens, neighbors, targets, return_logits=False)
    logits = model(tokens, neighbors).logits
    plain = F.cross_entropy(logits.transpose(1, 2), targets.masked_fill(tokens == PAD, -100))
    assert fast.logits is None
    torch.testing.assert_close(
        (fast.loss, gradients(fast.loss, model)), (plain, gradients(plain, model))
    )


def test_a_batch_without_targets_has_no_loss(model):
    tokens, neighbors = random_inputs(model.config)
    assert model(tokens, neighbors, torch.full_like(tokens, -100)).loss == 0


def test_activation_checkpointing_saves_less_and_changes_nothing():
    def step(recompute):
        dropouts = {"dropout": 0.1, "attention_dropout": 0.1}
        model = lively_model(**AIDS, **dropouts, activation_checkpointing=recompute).train()
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes) or x, lambda x: x
        ):
            loss = model(*awkward_inputs(model.config)).loss
        return gradients(loss, model), sum(sizes)

    (plain, plain_size), (recomputed, size) = step(False), step(True)
    torch.testing.assert_close(recomputed, plain)
    assert size < plain_size / 2


@pytest.mark.parametrize("recompute", [False, True])
def test_it_compiles_as_one_graph(recompute):
    model = lively_model(**VARIANTS["modern"], activation_checkpointing=recompute).train()
    inputs = awkward_inputs(model.config)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    actual, expected = compiled(*inputs), model(*inputs)
    torch.testing.assert_close(
        (actual.logits, gradients(actual.loss, model)),
        (expected.logits, gradients(expected.loss, model)),
    )


@pytest.mark.parametrize("name", sorted(vars(RetroConfig()).keys() - TESTED_ELSEWHERE))
def test_every_field_changes_the_output(name):
    inputs = awkward_inputs(small_config())
    needs = NEEDS.get(name, {})
    usual, changed = lively_model(**needs), lively_model(**needs | {name: CHANGES[name]})
    if name not in ("copy_init", "init_std", "mup_base_ffn_hidden_size"):
        # Shared weights are made equal, so that a difference is not just another random draw.
        old, new = usual.state_dict(), changed.state_dict()
        shared = {k: v for k, v in old.items() if k in new and new[k].shape == v.shape}
        changed.load_state_dict(shared, strict=False)
    assert abs(usual.train()(*inputs).loss - changed.train()(*inputs).loss) > 1e-6


def test_without_cross_attention_it_is_a_plain_gpt():
    model = lively_model(**AIDS, cross_attention_layers=())
    tokens, neighbors = random_inputs(model.config)
    assert torch.equal(model(tokens, neighbors).logits, model(tokens).logits)
    assert not [k for k in model.state_dict() if any(x in k for x in ("cross", "encoder", "copy"))]


def test_building_a_model_makes_no_process_group():
    RetroModel(small_config())
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": torch.ones(8).long()}, "input_ids has shape"),
        ({"input_ids": torch.full((1, 8), 23)}, "input_ids holds ids outside"),
        ({"neighbor_ids": torch.ones(1, 3, 2, 8).long()}, r"give \[1, 2, neighbours, tokens\]"),
        ({"neighbor_ids": torch.full((1, 2, 2, 8), -5)}, "neighbor_ids holds ids outside"),
        ({"targets": torch.ones(1, 7).long()}, "targets has shape"),
        ({"targets": torch.full((1, 8), 23)}, "targets holds ids outside"),
    ],
)
def test_bad_inputs_are_refused(change, message):
    with pytest.raises(RetroError, match=message):
        lively_model()(**{"input_ids": torch.ones(1, 8).long()} | change)

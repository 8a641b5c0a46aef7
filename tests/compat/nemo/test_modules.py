"""What the recorded cases leave out: corrected faults, options, steps and refusals."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from retro import RetroError
from retro.compat import nemo
from retro.compat.nemo import LayerType
from retro.parallel.megatron import ModelParallelConfig
from tests.helpers import gradients
from tests.nemo_cases import (
    EOS,
    PAD,
    SMALL,
    Case,
    assert_near,
    full_inputs,
    full_model,
    stepwise_logits,
)

FullModel = nemo.MegatronRetrievalTokenLevelEncoderDecoderModule
Decoder = nemo.MegatronRetrievalTransformerDecoderModule
INITS = nemo.init_method_normal(0.3), nemo.scaled_init_method_normal(0.3, 2)
TOKENIZER = SimpleNamespace(eos_id=EOS)


def decoder(**options):
    kinds = [LayerType.encoder, LayerType.retrieval_decoder]
    return Decoder(*INITS, 16, 24, 2, 4, **{"layer_type": kinds, "chunk_size": 4} | options).eval()


def test_the_mask_keeps_documents_and_padding_apart():
    tokens = torch.tensor([[1, 2, EOS, 3, PAD, EOS, 4, 5]])
    pre_decoder = full_model().pre_decoder
    forbidden = pre_decoder._calculate_dec_att_mask(tokens != PAD, torch.where(tokens == EOS))
    assert forbidden.shape == (1, 1, 8, 8)
    allowed = [(~row).nonzero().flatten().tolist() for row in forbidden[0, 0]]
    assert allowed == [[0], [0, 1], [0, 1, 2], [3], [], [3, 5], [6], [6, 7]]


def test_no_document_reads_what_another_retrieved():
    model, call = full_model(), full_inputs()
    before = model(**call)
    call["input_ids"][0, :5] = 7
    call["retrieved_ids"][0, :2] = 7
    after = model(**call)
    assert torch.equal(before[0, 6:], after[0, 6:])
    assert not torch.allclose(before[0, :6], after[0, :6])


def test_the_neighbors_of_a_chunk_of_padding_are_read():
    model, call = full_model(), full_inputs()
    before = model(**call)
    call["retrieved_ids"][1, 0] = 7
    assert not torch.allclose(before[1, 5], model(**call)[1, 5])


@pytest.mark.parametrize("length", [3, 9])
def test_absent_neighbors_equal_masked_ones(length):
    model, call = full_model(), full_inputs(length)
    masked = model(**call | {"retrieved_attn_mask": call["retrieved_attn_mask"] & False})
    assert_near(model(call["input_ids"], call["input_attn_mask"], None, None), masked)


def test_padding_and_ignored_labels_have_no_loss():
    model, call = full_model(), full_inputs()
    labels = torch.randint(EOS, (3, 18)).index_fill(1, torch.tensor(2), -100)
    expected = F.cross_entropy(model(**call).transpose(1, 2), labels, reduction="none")
    assert_near(model(**call, labels=labels), expected * call["input_attn_mask"])


def test_given_embeddings_replace_the_input():
    model, call = full_model(), full_inputs()
    embedded = model.encoder_embedding(call["input_ids"] * call["input_attn_mask"])
    expected = model(**call)
    assert_near(model(**call, input_emb=embedded), expected)
    assert_near(model(**call | {"input_ids": None}, input_emb=embedded)[1:], expected[1:])


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


@pytest.mark.parametrize(
    ("activation", "options", "function"),
    [
        ("gelu", {}, tanh_gelu),
        ("gelu", {"bias_activation_fusion": False}, F.gelu),
        ("gelu", {"bias_activation_fusion": False, "openai_gelu": True}, tanh_gelu),
        ("geglu", {}, tanh_gelu),
        ("reglu", {"bias_activation_fusion": False}, F.relu),
        ("swiglu", {"bias_activation_fusion": False, "openai_gelu": True}, tanh_gelu),
        ("squared-relu", {}, lambda x: F.relu(x) ** 2),
        ("fast-geglu", {"bias_activation_fusion": False}, F.gelu),
        ("fast-swiglu", {}, F.silu),
        ("fast-reglu", {}, F.relu),
    ],
)
def test_each_activation(activation, options, function):
    stack, seen = decoder(activation=activation, **options), {}
    mlp = stack.model.layers[0].mlp
    torch.nn.init.normal_(mlp.dense_h_to_4h.bias)
    for name, layer in mlp.named_children():
        layer.register_forward_hook(lambda _, x, y, name=name: seen.update({name: (x[0], y)}))
    stack(torch.randn(2, 3, 16), torch.ones(2, 3))
    first, second = seen["dense_h_to_4h"][1], seen.get("dense_h_to_4h_2", (None, 1))[1]
    if activation.startswith("fast-"):
        first, second = first.split(24, dim=-1)
    torch.testing.assert_close(seen["dense_4h_to_h"][0], function(first) * second)


@given(
    prompt_length=st.integers(1, 18),
    block_type=st.sampled_from(["pre_ln", "post_ln", "normformer"]),
    options=st.sampled_from(
        [
            {"version": 2, "dec_cross_attention": [0, 2]},
            {"add_position_embedding": True, "kv_channels": 34},
            {"add_position_embedding": True, "megatron_lm_compatible": True},
        ]
    ),
)
def test_steps_equal_one_call_across_documents_and_padding(prompt_length, block_type, options):
    torch.manual_seed(prompt_length)
    model, call = full_model(transformer_block_type=block_type, **options), full_inputs()
    real = call["input_attn_mask"]
    assert_near(stepwise_logits(model, call, prompt_length)[real], model(**call)[real])


def test_an_ordinary_call_leaves_the_steps_alone():
    model, call = full_model(), full_inputs(3)
    expected, (ids, real, *_) = model(**call), call.values()
    model(ids[:, :2], real[:, :2], None, None, None, None, None, True, 8)
    model(**full_inputs())
    step = model(ids[:, 2:], real, None, None, inference_max_sequence_len=8)
    assert_near(step[real[:, 2]], expected[real[:, 2], 2:])


@pytest.mark.parametrize("prompt_length", [2, 4, 7])
def test_cross_attention_steps_alone(prompt_length):
    case = Case("cca_masked")
    module, (hidden, mask, encoded, angles) = case.module(), case.call.values()
    starts, pieces = [0, *range(prompt_length, 14)], []
    for start, end in zip(starts, [*starts[1:], 14], strict=True):
        so_far = mask.unflatten(0, (2, 3))[:, : end // 4].flatten(0, 1), encoded[: end // 4]
        so_far = so_far if end >= 4 else (None, None)
        pieces.append(module(hidden[start:end], *so_far, start == 0, 14, angles)[0])
    case.assert_matches("output.out", torch.cat(pieces))


def test_encoder_steps_alone():
    case = Case("encoder")
    module, call = case.module(), case.call
    for end in range(2, 15):
        given = (
            call[k][:, : end // 4] if end >= 4 else None for k in ("enc_input", "enc_attn_mask")
        )
        encoded = module(
            *given,
            call["context_attn_mask"][:, :end],
            call["encoder_output"][:, 0 if end == 2 else end - 1 : end],
            set_inference_key_value_memory=end == 2,
            inference_max_sequence_len=14,
        )
        assert (encoded is None) == (end < 4)
    case.assert_matches("output.out", encoded)


def test_steps_out_of_order_are_refused():
    model, (ids, real, *_) = full_model(), full_inputs(3).values()

    def step(start, end, mask_end, prefill=False, room=2):
        model(ids[:, start:end], real[:, :mask_end], None, None, None, None, None, prefill, room)

    with pytest.raises(RetroError, match="a step needs a prompt"):
        step(0, 1, 1)
    with pytest.raises(RetroError, match="needs inference_max_sequence_len"):
        step(0, 1, 1, prefill=True, room=None)
    step(0, 1, 1, prefill=True)
    with pytest.raises(RetroError, match="give 3 rows of one"):
        step(1, 3, 3)
    with pytest.raises(RetroError, match=r"input_attn_mask has shape \[3, 1\]; give \[3, 2\]"):
        step(1, 2, 1)
    step(1, 2, 2)
    with pytest.raises(RetroError, match="over inference_max_sequence_len"):
        step(2, 3, 3)


def test_weights_start_as_the_methods_say():
    sizes = {"hidden_size": 64, "ffn_hidden_size": 64, "tokenizer": TOKENIZER}
    model = FullModel(**SMALL | sizes, init_method_std=0.5, transformer_block_type="normformer")
    for name, x in model.named_parameters():
        if x.ndim == 1:
            assert (x == name.endswith("weight")).all(), name
        else:
            scale = 6**-0.5 if name.endswith(("dense.weight", "dense_4h_to_h.weight")) else 1
            assert x.std().item() == pytest.approx(0.5 * scale, rel=0.05), name
    own = nemo.ParallelChunkedCrossAttention(torch.nn.init.ones_, lambda x: x.fill_(2), 1, 2, 8)
    assert [x.unique().item() for x in own.parameters()] == [1, 0, 1, 0, 2, 0]


@pytest.mark.parametrize("rate", ["hidden_dropout", "attention_dropout"])
def test_dropout_follows_the_mode_however_it_is_set(rate):
    model = full_model(**{"hidden_dropout": 0, "attention_dropout": 0} | {rate: 0.5})
    call, stack = full_inputs(), model.pre_decoder
    inputs = model.encoder_embedding(call["input_ids"]), call["input_attn_mask"]
    assert torch.equal(model(**call), model(**call))
    for module in model.modules():  # as Lightning does after validating
        module.training = True
    assert not torch.equal(stack(*inputs)[0], stack(*inputs)[0])


def test_activation_checkpointing_saves_less_and_changes_nothing():
    def step(**options):
        torch.manual_seed(0)
        model, call, sizes = full_model(**options).train(), full_inputs(), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes) or x, lambda x: x
        ):
            loss = model(**call, labels=call["input_ids"]).mean()
        return gradients(loss, model), sum(sizes)

    (plain, plain_size), (recomputed, size) = step(), step(activations_checkpoint_method="block")
    torch.testing.assert_close(recomputed, plain)
    assert size < plain_size / 2


def test_a_copy_and_an_assigned_state_dict_are_what_runs():
    model, other, call = full_model(), full_model(), full_inputs()
    expected, copied = model(**call), copy.deepcopy(model)
    model.load_state_dict(other.state_dict_for_save_checkpoint(), assign=True)
    assert torch.equal(model(**call), other(**call))
    assert torch.equal(copied(**call), expected)


def test_a_module_that_only_holds_names_says_so():
    layer = decoder().model.layers[1]
    with pytest.warns(UserWarning, match="never runs"):
        layer.register_forward_hook(print)
    with pytest.raises(RetroError, match="never runs"):
        layer.mlp(torch.ones(16))


def test_a_stack_loads_nemos_nested_form():
    source, target = decoder(), decoder()
    target.load_state_dict({"model": source.model.state_dict()})
    torch.testing.assert_close(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_angles_stay_exact_in_half_precision(dtype):
    exact, cast = nemo.RotaryEmbedding(32), nemo.RotaryEmbedding(32).to(dtype)
    cast.load_state_dict({"inv_freq": exact.inv_freq.to(dtype)})
    assert torch.equal(cast(2048), exact(2048))
    assert torch.equal(cast.inv_freq, exact.inv_freq)
    with pytest.raises(RetroError, match="other rotary frequencies"):
        cast.load_state_dict(nemo.RotaryEmbedding(32, rotary_base=500).state_dict())


def test_half_precision_is_close():
    model, call = full_model(), full_inputs()
    expected, real = model(**call), call["input_attn_mask"]
    for logits in (model.half()(**call), stepwise_logits(model, call, 3)):
        torch.testing.assert_close(logits[real], expected[real].half(), atol=0.03, rtol=0.01)


def test_the_config_of_later_versions_comes_first_or_by_name():
    config = ModelParallelConfig(params_dtype=torch.bfloat16)
    first = nemo.ParallelChunkedCrossAttention(config, *INITS, 1, 2, 8)
    assert {x.dtype for x in (*first.parameters(), *decoder(config=config).parameters())} == {
        torch.bfloat16
    }
    for leading in (config, None):
        model = FullModel(leading, 64, 16, None, 4, 24, tokenizer=TOKENIZER)
        assert model.tokens_head.bias.shape == (64,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"headscale": True}, "headscale is not supported"),
        ({"normalize_attention_scores": False}, "normalize_attention_scores is not supported"),
        ({"fp32_residual_connection": True}, "fp32_residual_connection"),
        ({"num_tokentypes": 2}, "num_tokentypes"),
        ({"post_process": False}, "post_process"),
        ({"add_encoder": False}, "add_encoder"),
        ({"chunksize": 4}, "did you mean chunk_size"),
        ({"normalization": "layernorm1p"}, "normalization is 'layernorm1p'"),
        ({"activation": "swiglu"}, "turn bias_gelu_fusion"),
        ({"activation": "fast-reglu", "onnx_safe": True}, "onnx_safe"),
        ({"bias": False}, "bias_dropout_add_fusion"),
        ({"megatron_lm_compatible": True}, "add_position_embedding"),
        ({"dec_cross_attention": [7]}, "dec_cross_attention"),
        ({"kv_channels": 5}, "kv_channels is 5"),
        ({"tokenizer": None}, "tokenizer is missing"),
        ({"config": SimpleNamespace(sequence_parallel=True)}, "sequence_parallel"),
        ({"config": SimpleNamespace(tensor_model_parallel_size=2)}, "tensor_model_parallel_size"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(options, message):
    with pytest.raises(RetroError, match=message):
        full_model(**options)


@pytest.mark.parametrize(
    "kinds",
    [
        [],
        [LayerType.encoder, LayerType.decoder],
        [LayerType.encoder, LayerType.retrieval_encoder],
        [LayerType.encoder, LayerType.decoder_pre_mlp],
        [LayerType.encoder, LayerType.retrieval_decoder_after_self_attn],
    ],
)
def test_layers_that_make_no_decoder_are_refused(kinds):
    with pytest.raises(RetroError, match="layer_type"):
        decoder(layer_type=kinds)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"retrieved_ids": torch.ones(3, 3, 2, 8).long()}, r"give \[3, 4, r, l\]"),
        ({"retrieved_attn_mask": None}, "retrieved_attn_mask has shape None"),
        ({"input_ids": torch.full((3, 18), 64)}, "outside the vocabulary"),
        ({"labels": torch.full((3, 18), 64)}, "labels holds ids outside"),
        ({"position_ids": torch.full((3, 18), 32)}, "has learned 32 positions"),
        ({"position_ids": torch.ones(3, 19).long()}, r"position_ids has shape \[3, 19\]"),
        ({"position_ids": -torch.ones(18).long()}, "negative"),
        ({"input_ids": torch.ones(3, 0).long()}, "3 rows of 0 tokens"),
        ({"neighbors": 3}, "neighbors is 3"),
        ({"token_type_ids": torch.zeros(3, 18)}, "token_type_ids"),
    ],
)
def test_bad_calls_are_refused(change, message):
    with pytest.raises(RetroError, match=message):
        full_model(add_position_embedding=True)(**full_inputs() | change)

"""Every family and option against transformers, on tiny random models."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from retro import Engine, RetroError, RetroModel, SamplingParams
from retro.config import ParallelConfig
from retro.parallel.groups import initialize_groups
from retro.pretrained.families import FAMILIES
from tests.helpers import gather_state, needs_cuda
from tests.hugging_face import VOCAB_SIZE, log_p, tiny_model
from tests.ranks import on_ranks

TOKENS = torch.randint(VOCAB_SIZE, (2, 100), generator=torch.Generator().manual_seed(0))
TOKENS[0, 7] = TOKENS[1, 0] = 0  # end-of-text, which neither pads nor separates
GREEDY = SamplingParams(max_new_tokens=20, temperature=0, ignore_eos=True)


def rope(kind, **options):
    original = {"original_max_position_embeddings": 32} if kind in ("llama3", "yarn") else {}
    scaling = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **original, **options}
    return {"rope_parameters": scaling}


def long_rope(pairs, length, **options):
    factors = {
        "short_factor": [1 + pair / 8 for pair in range(pairs)],
        "long_factor": [2.0 + pair for pair in range(pairs)],
    }
    scaling = {"rope_type": "longrope", "rope_theta": 100.0, **factors, **options}
    return {"rope_parameters": scaling, "original_max_position_embeddings": length}


WINDOWS = {"use_sliding_window": True, "sliding_window": 12}
SCALED_FULL_LAYERS = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
}
MODELS = {
    **{family: (family, {}) for family in FAMILIES},
    "tied": ("llama", {"tie_word_embeddings": True, "pad_token_id": 5}),
    "attention_bias": ("llama", {"attention_bias": True, "head_dim": 12, "hidden_act": "gelu"}),
    "mlp_bias": ("llama", {"mlp_bias": True, "num_key_value_heads": 1, "rms_norm_eps": 0.1}),
    "linear": ("llama", rope("linear")),
    "llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "yarn": ("llama", rope("yarn")),
    "yarn_bounds": ("qwen2", rope("yarn", beta_fast=1.5, beta_slow=0.25, attention_factor=1.3)),
    "yarn_mscale": ("mistral", rope("yarn", mscale=2.0, mscale_all_dim=0.5)),
    "no_window": ("mistral", {"sliding_window": None, "head_dim": 4}),
    "unused_window": ("qwen2", {"sliding_window": 4, "tie_word_embeddings": True}),
    "window": ("mistral", {"sliding_window": 12}),
    "upper_windows": ("qwen2", WINDOWS | {"max_window_layers": 1}),
    "qwen3_options": ("qwen3", WINDOWS | {"max_window_layers": 2, "attention_bias": True}),
    "smollm3_options": ("smollm3", WINDOWS | rope("yarn")),
    "short_rope": ("phi3", long_rope(4, 100)),
    "long_rope": ("phi3", long_rope(2, 17, partial_rotary_factor=0.5)),  # outgrown in decoding
    "gemma3_options": (
        "gemma3_text",
        {"rope_parameters": SCALED_FULL_LAYERS, "final_logit_softcapping": 3.0},
    ),
    "sequential": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    "no_rotary": ("gpt_neox", {"rotary_pct": 0.0}),
    "partial_yarn": ("gpt_neox", {"hidden_act": "gelu_fast", **rope("yarn")}),
    "untied": (
        "gpt2",
        {"tie_word_embeddings": False, "n_inner": 50, "activation_function": "gelu"},
    ),
}


def gradients_of(theirs):
    """Every parameter's gradient, under our names: read in as if they were a model's weights."""
    theirs.get_input_embeddings().padding_idx = None  # whose row transformers does not train
    F.cross_entropy(theirs(TOKENS[:, :-1]).logits.transpose(1, 2), TOKENS[:, 1:]).backward()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.copy_(0 if parameter.grad is None else parameter.grad)  # none in vision
    return {name: x.numpy() for name, x in RetroModel.from_pretrained(theirs).state_dict().items()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each model's folder, in several files, and what transformers makes of `TOKENS`."""
    found = {}
    for name, (family, options) in MODELS.items():
        model, folder = tiny_model(family, **options), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder, max_shard_size="70KB")
        assert (folder / "model.safetensors.index.json").exists()
        prompt = TOKENS[:1, :10]
        greedy = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=20, eos_token_id=None
        )
        found[name] = folder, log_p(model, TOKENS), greedy[0, 10:].tolist(), gradients_of(model)
    return found


def load_and_run(folders):
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
        initialize_groups(ParallelConfig(tensor=dist.get_world_size()))
    results = []
    for model in map(RetroModel.from_pretrained, folders):
        engines = (Engine(model, cache_tokens=64, speculate=drafts) for drafts in (False, True))
        tokens = [x.generate([TOKENS[0, :10].tolist()], GREEDY)[0].token_ids for x in engines]
        found = log_p(model, TOKENS).numpy()
        model.train()(TOKENS[:, :-1], targets=TOKENS[:, 1:], return_logits=False).loss.backward()
        grads = gather_state(model, ((name, x.grad) for name, x in model.named_parameters()))
        results.append((found, tokens, {name: x.numpy() for name, x in grads.items()}))
    return results


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_files_give_the_results_of_transformers(saved, ranks):
    on_two = [*FAMILIES, "tied", "mlp_bias", "unused_window", "long_rope", "gemma3_options"]
    names = {1: list(MODELS), 2: on_two, 4: ["llama", "olmo2"]}[ranks]
    folders = [saved[name][0] for name in names]
    results = load_and_run(folders) if ranks == 1 else on_ranks(ranks, load_and_run, folders)[-1]
    for name, (found, tokens, grads) in zip(names, results, strict=True):
        _, expected, greedy, expected_grads = saved[name]
        assert (torch.from_numpy(found) - expected).abs().max() < 1e-5, name
        assert tokens == [greedy, greedy], name
        torch.testing.assert_close(grads, expected_grads, atol=1e-5, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("name", ["tied", "yarn", "gpt_neox", "gpt2"])
def test_an_object_gives_the_same_loss_and_gradient(name, device):
    family, options = MODELS[name]
    theirs, tokens = tiny_model(family, **options).to(device), TOKENS.to(device)
    ours = RetroModel.from_pretrained(theirs).to(device)
    losses = ours(tokens[:, :-1], targets=tokens[:, 1:]).loss, theirs(tokens, labels=tokens).loss
    torch.testing.assert_close(*losses)
    weights = ours.embedding.weight, theirs.get_input_embeddings().weight
    torch.testing.assert_close(*map(torch.autograd.grad, losses, weights))
    assert weights[0].data_ptr() != weights[1].data_ptr()


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_padding_and_earlier_documents_change_nothing(saved, name):
    model, expected = RetroModel.from_pretrained(saved[name][0]), saved[name][1][:1, :30]
    padding = torch.full((1, 5), model.config.pad_id)
    tokens = torch.cat([TOKENS[1:, :9], padding, TOKENS[:1, :30]], 1)
    found = log_p(model, tokens, document_ids=(torch.arange(44) >= 9).long()[None])
    torch.testing.assert_close(found[:, 14:], expected, atol=1e-5, rtol=0)
    prompt = tokens[0, 9:24].tolist()
    assert Engine(model).generate([prompt], GREEDY)[0].token_ids == saved[name][2]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", rope("dynamic"), "rope_type is 'dynamic'"),
        ("llama", rope("yarn", truncate=False), "truncate is False"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional_attention is True"),
        ("gemma3_text", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping is set"),
        ("gpt_neox", {"hidden_act": "silu"}, "hidden_act is 'silu'"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights is False"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx is True"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is True"),
    ],
)
def test_what_would_be_computed_differently_is_refused(family, options, message):
    with pytest.raises(RetroError, match=message):
        RetroModel.from_pretrained(tiny_model(family, **options))


@pytest.mark.parametrize("name", ["window", "long_rope", "gemma2", "gemma3_options"])
def test_requests_of_many_lengths_share_steps_and_blocks(name):
    """They have one prefix, and under LongRoPE are short, long, or become long on the way."""
    family, options = MODELS[name]
    if name == "long_rope":
        options = long_rope(4, 40)
    theirs, text = tiny_model(family, **options), TOKENS[1, 1:8].tolist() * 10  # easy to draft
    prompts, expected = [text[:length] for length in (5, 30, 39, 40, 41, 70)], []
    for tokens in (torch.tensor([prompt]) for prompt in prompts):
        whole = theirs.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=20, eos_token_id=None
        )
        expected.append(whole[0, -20:].tolist())
    for speculate in (False, True):
        completions = Engine(theirs, speculate=speculate, prefill_tokens=24).generate(
            prompts, GREEDY
        )
        assert [x.token_ids for x in completions] == expected


def test_a_short_text_in_a_long_batch_keeps_the_short_factors():
    theirs = tiny_model("phi3", **long_rope(4, 40))
    ours, tokens = RetroModel.from_pretrained(theirs), TOKENS.clone()
    tokens[0, 40:] = ours.config.pad_id
    found = log_p(ours, tokens)
    torch.testing.assert_close(found[:1, :40], log_p(theirs, TOKENS[:1, :40]), atol=1e-5, rtol=0)
    torch.testing.assert_close(found[1:], log_p(theirs, TOKENS[1:]), atol=1e-5, rtol=0)

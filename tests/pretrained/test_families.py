"""Every family and option against transformers, on tiny random models."""

import os

import pytest
import torch
import torch.distributed as dist

from retro import Engine, RetroError, RetroModel, SamplingParams
from retro.config import ParallelConfig
from retro.parallel.groups import initialize_groups
from retro.pretrained.families import FAMILIES
from tests.helpers import needs_cuda
from tests.hugging_face import VOCAB_SIZE, log_p, tiny_model
from tests.ranks import on_ranks

TOKENS = torch.randint(VOCAB_SIZE, (2, 100), generator=torch.Generator().manual_seed(0))
TOKENS[0, 7] = TOKENS[1, 0] = 0  # end-of-text, which neither pads nor separates
GREEDY = SamplingParams(max_new_tokens=20, temperature=0, ignore_eos=True)


def rope(kind, **options):
    original = {"original_max_position_embeddings": 32} if kind in ("llama3", "yarn") else {}
    scaling = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **original, **options}
    return {"rope_parameters": scaling}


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
    "sequential": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    "no_rotary": ("gpt_neox", {"rotary_pct": 0.0}),
    "partial_yarn": ("gpt_neox", {"hidden_act": "gelu_fast", **rope("yarn")}),
    "untied": (
        "gpt2",
        {"tie_word_embeddings": False, "n_inner": 50, "activation_function": "gelu"},
    ),
}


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
        found[name] = folder, log_p(model, TOKENS), greedy[0, 10:].tolist()
    return found


def load_and_run(folders):
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
        initialize_groups(ParallelConfig(tensor=dist.get_world_size()))
    results = []
    for model in map(RetroModel.from_pretrained, folders):
        (completion,) = Engine(model, cache_tokens=64).generate([TOKENS[0, :10].tolist()], GREEDY)
        results.append((log_p(model, TOKENS).numpy(), completion.token_ids))
    return results


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_files_give_the_results_of_transformers(saved, ranks):
    on_two = ["tied", "mlp_bias", "unused_window", "gpt_neox", "gpt2"]
    names = {1: list(MODELS), 2: on_two, 4: ["llama"]}[ranks]
    folders = [saved[name][0] for name in names]
    results = load_and_run(folders) if ranks == 1 else on_ranks(ranks, load_and_run, folders)[-1]
    for name, (found, tokens) in zip(names, results, strict=True):
        _, expected, greedy = saved[name]
        assert (torch.from_numpy(found) - expected).abs().max() < 1e-5, name
        assert tokens == greedy, name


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
        ("mistral", {"sliding_window": 8}, "sliding_window is 8"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            "sliding_window is 8",
        ),
        ("gpt_neox", {"hidden_act": "silu"}, "hidden_act is 'silu'"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights is False"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx is True"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is True"),
    ],
)
def test_what_would_be_computed_differently_is_refused(family, options, message):
    with pytest.raises(RetroError, match=message):
        RetroModel.from_pretrained(tiny_model(family, **options))


def test_a_text_may_fill_the_sliding_window_and_not_outgrow_it():
    theirs = tiny_model("mistral", sliding_window=32, max_position_embeddings=32)
    ours, tokens = RetroModel.from_pretrained(theirs), TOKENS[:, :32]
    torch.testing.assert_close(log_p(ours, tokens), log_p(theirs, tokens), atol=1e-5, rtol=0)
    with pytest.raises(RetroError, match="sliding window of 32"):
        ours(TOKENS[:, :33])
    assert len(Engine(theirs).generate([tokens[0, :30]], GREEDY)[0].token_ids) == 3

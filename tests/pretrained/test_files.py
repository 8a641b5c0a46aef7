"""Hugging Face folders and names, as users have them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from retro import Engine, RetroError, RetroModel, SamplingParams
from tests.helpers import edit_json, run_command
from tests.hugging_face import log_p, save_tokenizer, tiny_model

TOKENS = torch.arange(20)[None]


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


def change_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: x.clone() for name, x in load_file(path).items()}), path)


def assert_same_weights(source, other):
    states = (RetroModel.from_pretrained(x).state_dict() for x in (source, other))
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_convert_keeps_the_weights_and_the_tokenizer(llama, llama_database, tmp_path):
    facts = run_command("convert", llama, "--out", tmp_path / "m", "--json").json()
    assert facts["parameters"] == tiny_model().num_parameters()
    assert_same_weights(llama, tmp_path / "m")
    words = "--db", llama_database.path, "--json"
    scores = [run_command("eval", model, *words).json() for model in (llama, tmp_path / "m")]
    assert scores[0] | {"names": None} == scores[1] | {"names": None}
    run_command("convert", llama, "--out", tmp_path / "n", "--pad-id", 1).assert_refused("--pad-id")


def test_a_folder_without_a_tokenizer_may_be_given_one(llama, database, tmp_path):
    tiny_model().save_pretrained(tmp_path / "bare")
    assert RetroModel.from_pretrained(tmp_path / "bare").tokenizer is None
    words = "convert", tmp_path / "bare", "--out", tmp_path / "m", "--tokenizer"
    run_command(*words, database.path).assert_refused("--tokenizer has 401 ids")
    assert run_command(*words, llama).status == 0
    assert RetroModel.from_pretrained(tmp_path / "m").tokenizer.eos_id == 0


def test_a_name_is_fetched_from_the_hub(llama, tmp_path, monkeypatch):
    import huggingface_hub

    cached = tmp_path / "models--someone--tiny"
    shutil.copytree(llama, cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    words = "--prompt", "abc", "--temperature", 0, "--json"
    found = [run_command("generate", model, *words).json() for model in ("someone/tiny", llama)]
    assert found[0] == found[1]
    run_command("convert", "someone/else", "--out", tmp_path / "m").assert_refused(
        "someone/else does not exist here, and Hugging Face did not supply it"
    )


def test_an_object_has_its_tokenizer_and_keeps_its_precision(llama):
    from transformers import AutoModelForCausalLM

    model = RetroModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama).bfloat16())
    assert model.norm.weight.dtype == torch.bfloat16
    assert model.tokenizer.fingerprint == RetroModel.from_pretrained(llama).tokenizer.fingerprint
    with pytest.raises(RetroError, match="a Linear is not a transformers model"):
        RetroModel.from_pretrained(torch.nn.Linear(1, 1))


@pytest.mark.parametrize("pad_token", [None, "</s>", "<s>"])
def test_no_real_token_is_taken_for_padding(folder, pad_token):
    save_tokenizer(folder, pad_token=pad_token)
    model = RetroModel.from_pretrained(folder)
    torch.testing.assert_close(log_p(model, TOKENS), log_p(tiny_model(), TOKENS))
    assert model(TOKENS, targets=TOKENS).token_losses.all()


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_prompt_begins_as_it_does_in_transformers(folder, adds_bos):
    ids = save_tokenizer(folder, adds_bos)("abc def").input_ids
    assert (ids[0] == 1) == adds_bos
    params = SamplingParams(max_new_tokens=8, temperature=0, ignore_eos=True)
    from_text, from_ids = Engine(folder, precision="32").generate(["abc def", ids], params)
    assert from_text == from_ids


def test_a_tokenizer_that_was_used_and_saved_again_still_fits(folder, llama_database):
    used = save_tokenizer(folder, pad_token="<s>")
    used(["a", "b c"], padding=True, truncation=True, max_length=4)
    used.save_pretrained(folder)
    assert (
        Engine(folder, llama_database).model.tokenizer.serialized
        != llama_database.tokenizer.serialized
    )
    used.add_tokens(["abc def"])
    used.save_pretrained(folder)
    model = RetroModel.from_pretrained(folder)
    with pytest.raises(RetroError, match="different tokenizers"):
        llama_database.check_model(model.config, model.tokenizer)


def test_each_of_the_models_end_tokens_stops_it(folder):
    model, params = tiny_model(), SamplingParams(temperature=0)
    free = model.generate(TOKENS, max_new_tokens=3, eos_token_id=None)[0, 20:].tolist()
    model.generation_config.eos_token_id = [0, free[-1]]
    model.save_pretrained(folder)
    expected = model.generate(TOKENS, max_new_tokens=9)[0, 20:].tolist()
    for engine in (Engine(model), Engine(folder, precision="32")):
        (completion,) = engine.generate(TOKENS, params)
        assert (completion.token_ids, completion.finish_reason) == (expected, "stop")
    assert completion.text == engine.tokenizer.decode(expected[:-1])


def test_older_files_load_alike(tmp_path):
    """GPT-2's own have no prefix, keep their masks, and may be pickled."""
    model = tiny_model("gpt2")
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    state = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_same_weights(tmp_path, model)


def test_an_older_config_loads_alike(folder):
    model = tiny_model(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0})
    edit_json(folder / "config.json", rope_theta=50, rope_scaling={"type": "linear", "factor": 2.0})
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(
        log_p(RetroModel.from_pretrained(folder), TOKENS), log_p(model, TOKENS)
    )


ORIGINAL = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"rope_scaling": YARN, **ORIGINAL}),
        ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}, **ORIGINAL}),
        ("qwen2", {"rope_scaling": YARN | {"factor": None}, "rope_theta": 50.0, **ORIGINAL}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 70}),
        ("gpt_neox", {"rotary_pct": 0.5, "partial_rotary_factor": 0.25, "rope_scaling": YARN}),
        ("gpt_neox", {"rope_parameters": {**YARN, "partial_rotary_factor": 0.5}}),
        ("gpt_neox", {"head_dim": 8}),
    ],
)
def test_rotary_options_count_wherever_the_config_has_them(tmp_path, family, options):
    from transformers import AutoModelForCausalLM

    tiny_model(family).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **{"rope_parameters": None, **options})
    ours, theirs = (x.from_pretrained(tmp_path) for x in (RetroModel, AutoModelForCausalLM))
    torch.testing.assert_close(log_p(ours, TOKENS), log_p(theirs, TOKENS))


def test_a_stored_head_counts_even_if_the_config_ties_it(folder, llama):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_same_weights(folder, llama)


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def pickle_code(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Hostile(folder / "ran")}, folder / "pytorch_model.bin")


def without(name):
    return lambda folder: change_weights(folder, lambda x: {k: x[k] for k in x if k != name})


def with_tensor(name, tensor):
    return lambda folder: change_weights(folder, lambda x: x | {name: tensor})


def with_options(**options):
    return lambda folder: edit_json(folder / "config.json", **options)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_options(model_type="gemma"), "model_type is 'gemma'; use a model of the families"),
        (with_options(quantization_config={"quant_method": "gptq"}), "quantization_config is set"),
        (with_options(hidden_size="wide"), "config.json is not valid"),
        (with_options(intermediate_size=41), "size mismatch"),
        (without("model.layers.1.self_attn.k_proj.weight"), "k_proj.weight is missing"),
        (without("lm_head.weight"), "no language-model head"),
        (lambda folder: (folder / "config.json").write_text("{"), "fetch or save it again"),
        (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
        (with_tensor("score.weight", torch.ones(2)), "score.weight has no place here"),
        (with_tensor("model.norm.weight", torch.ones(48).char()), "norm.weight is quantised"),
        (lambda folder: (folder / "model.safetensors").unlink(), "there is no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_text("version"), "is damaged"),
        (pickle_code, "not a file of plain tensors"),
    ],
)
def test_a_faulty_folder_is_named(folder, tmp_path, spoil, message):
    spoil(folder)
    run_command("convert", folder, "--out", tmp_path / "m").assert_refused(folder, message)
    assert not (tmp_path / "m").exists()
    assert not (folder / "ran").exists()

"""`retro export`, against transformers."""

import dataclasses

import pytest
import torch

import retro
from retro import RetroError, RetroModel
from retro.tokenizer import load_tokenizer
from tests.helpers import AIDS, documents, lively_model, run_command
from tests.hugging_face import CHAT_TEMPLATE, log_p, save_tokenizer, tiny_model
from tests.pretrained.test_families import MODELS, TOKENS

TEXT = documents()[0].text + " Two  spaces,\n\ta tab, café and 東京. "


def loaded(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def tokenizer_in(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", MODELS)
def test_a_retrofit_with_lora_goes_back_to_its_family(name, tmp_path):
    family, options = MODELS[name]
    base = RetroModel.from_pretrained(tiny_model(family, **options))
    added = AIDS | {"cross_attention_layers": (2,), "suffix_head": True, "encoder_num_layers": 0}
    ours = lively_model(dataclasses.replace(base.config, chunk_size=8, lora_rank=32, **added))
    ours.load_state_dict(base.state_dict(), strict=False)
    ours.save_pretrained(tmp_path / "ours")
    result = retro.export(tmp_path / "ours", tmp_path / "theirs")
    theirs = loaded(result)
    assert result.model_type == theirs.config.model_type == base.config.original_family
    torch.testing.assert_close(log_p(theirs, TOKENS), log_p(ours, TOKENS), atol=1e-4, rtol=0)
    assert "rope_parameters" not in (result.path / "config.json").read_text()  # new in version 5
    assert result.parameters == theirs.num_parameters()
    learnt = sum(x.numel() for name, x in ours.named_parameters() if "lora" not in name)
    assert result.parameters + sum(result.left_behind.values()) == learnt


@pytest.mark.parametrize(
    ("changes", "family"),
    [
        ({}, "gpt_neox"),
        ({"bias": False}, "gpt_neox"),  # whose feed-forward always has biases
        ({"norm": "rmsnorm", "activation": "swiglu", "bias": False, "num_kv_heads": 2}, "llama"),
        ({"rotary_size": 0, "learned_positions": 2048}, "gpt2"),
    ],
)
def test_a_model_from_scratch_goes_with_its_tokenizer(database, tmp_path, changes, family):
    ours = lively_model(**database.model_settings(), **changes)
    ours.tokenizer = database.tokenizer
    ours.save_pretrained(tmp_path / "ours")
    result = run_command("export", tmp_path / "ours", "--out", tmp_path / "theirs")
    for words in (f"a {family} model", "Left behind", "cross-attention (", "encoder ("):
        assert words in result.stdout
    assert "one document at a time" in result.stderr
    tokenizer = tokenizer_in(tmp_path / "theirs")
    ids = tokenizer(TEXT).input_ids
    assert (ids, tokenizer.decode(ids)) == (database.tokenizer.encode(TEXT), TEXT)
    assert tokenizer.eos_token_id == ours.config.eos_id
    found, expected = (log_p(x, torch.tensor([ids])) for x in (loaded(tmp_path / "theirs"), ours))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3", "olmo2", "gpt_neox", "gpt2"])
def test_the_factors_of_a_wider_model_are_folded_in(family, tmp_path):
    config = RetroModel.from_pretrained(tiny_model(family)).config
    ours = lively_model(dataclasses.replace(config, mup_base_width=12, mup_base_head_size=3))
    assert ours.config.growth.head > 2
    ours.save_pretrained(tmp_path / "ours")
    theirs = loaded(retro.export(tmp_path / "ours", tmp_path / "theirs"))
    torch.testing.assert_close(log_p(theirs, TOKENS), log_p(ours, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_the_chat_template_and_the_special_tokens_go_along(family, tmp_path):
    model = tiny_model(family)
    model.generation_config.eos_token_id = [0, 7]
    model.save_pretrained(tmp_path / "first")
    save_tokenizer(tmp_path / "first", adds_bos=True, bos_token="<s>")
    words = "export", tmp_path / "first", "--out", tmp_path / "second", "--precision", "bf16"
    assert run_command(*words, "--json").json()["left_behind"] == {}
    first, second = (tokenizer_in(tmp_path / name) for name in ("first", "second"))
    assert second(TEXT + "</s>").input_ids == first(TEXT + "</s>").input_ids
    assert (second.chat_template, second.bos_token) == (CHAT_TEMPLATE, "<s>")
    assert load_tokenizer(tmp_path / "second").encodes_like(load_tokenizer(tmp_path / "first"))
    exported = loaded(tmp_path / "second")
    assert (exported.dtype, exported.generation_config.eos_token_id) == (torch.bfloat16, [0, 7])


@pytest.mark.parametrize("has_template", [True, False])
def test_it_begins_and_ends_as_the_engine_does(tmp_path, has_template):
    tiny_model().save_pretrained(tmp_path / "first")
    template = CHAT_TEMPLATE.replace("{{ eos_token }}", "<s>") if has_template else None
    save_tokenizer(tmp_path / "first", adds_bos=True, bos_token="<s>", chat_template=template)
    result = retro.export(tmp_path / "first", tmp_path / "second")
    assert tokenizer_in(result.path).bos_token == "<s>"
    assert loaded(result).generation_config.eos_token_id == ([0, 1] if has_template else [0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_offset": True}, "gpt_neox, has no model.key_offset=true"),
        ({"norm_placement": "post"}, "model.norm_placement=post"),
        ({"output_bias": True}, "model.output_bias=true"),
        ({"num_kv_heads": 2}, "model.num_kv_heads=2"),
        ({"cross_attention_bias_everywhere": True}, "adds a bias even with retrieval off"),
        ({"mup_base_width": 8, "norm": "zero_centered_rmsnorm"}, "cannot be folded"),
    ],
)
def test_a_decoder_of_no_family_is_refused(tmp_path, changes, message):
    lively_model(**changes).save_pretrained(tmp_path / "ours")
    run_command("export", tmp_path / "ours", "--out", tmp_path / "out").assert_refused(message)
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(llama, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(RetroError, match="exists already"):
        retro.export(llama, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]

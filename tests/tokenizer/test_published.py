"""Tokenizers as models are published with them, whatever transformers makes of those."""

import base64
import json
import shutil

import pytest

from retro import Engine, RetroModel, SamplingParams
from retro.inference.input_processor import InputProcessor
from retro.tokenizer import load_tokenizer
from retro.tokenizer.chat import ChatEncoder
from retro.tokenizer.huggingface import HuggingFaceTokenizer
from tests.helpers import edit_json
from tests.hugging_face import save_tokenizer, tiny_model

MESSAGES = [{"role": "user", "content": "abc def"}]
ONE_TOKEN = SamplingParams(max_new_tokens=1, temperature=0)
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
DIGITS = {"type": "Digits", "individual_digits": True}
DIGITS_AND_BYTES = {"type": "Sequence", "pretokenizers": [DIGITS, BYTES]}


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


def auto_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def test_the_published_file_is_taken_as_it_is(folder):
    """This one is like SmolLM2's, whose rule for digits some releases of transformers drop."""
    edit_json(folder / "tokenizer.json", pre_tokenizer=DIGITS_AND_BYTES)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", unk_token="</s>")
    edit_json(folder / "tokenizer_config.json", bos_token="<s>")
    ours, theirs = load_tokenizer(folder), auto_tokenizer(folder)
    assert ours.serialized == (folder / "tokenizer.json").read_bytes()
    assert ours.encode("abc def 12") == theirs("abc def 12").input_ids
    rebuilt = theirs.backend_tokenizer.to_str().encode()  # which is what older databases hold
    assert ours.encodes_like(HuggingFaceTokenizer(rebuilt, ours.eos_id, ours.pad_id))


def test_tokens_that_only_the_settings_name_are_added(folder):
    edit_json(folder / "tokenizer_config.json", eos_token="<|end|>")
    ours, theirs = load_tokenizer(folder), auto_tokenizer(folder)
    assert (ours.vocab_size, ours.eos_id) == (len(theirs), theirs.eos_token_id)
    assert ours.eos_id not in ours.encode("<|end|>")


def with_model(**changes):
    def change(parts):
        return {"model": parts["model"] | {k: x(parts["model"][k]) for k, x in changes.items()}}

    return change


def swap_last_ids(vocabulary):
    *_, a, b = vocabulary
    return vocabulary | {a: vocabulary[b], b: vocabulary[a]}


@pytest.mark.parametrize(
    ("change", "fits"),
    [
        (with_model(continuing_subword_prefix=lambda _: "", fuse_unk=lambda _: True), True),
        (lambda _: {"pre_tokenizer": DIGITS_AND_BYTES}, True),
        (lambda _: {"normalizer": {"type": "NFC"}, "post_processor": None}, True),
        (lambda _: {"normalizer": {"type": "Lowercase"}}, False),
        (lambda _: {"pre_tokenizer": {"type": "Whitespace"}}, False),
        (with_model(vocab=swap_last_ids), False),
        (with_model(merges=lambda merges: merges[:-1]), False),
    ],
)
def test_a_database_fits_a_rewritten_tokenizer_and_no_other(folder, llama_database, change, fits):
    path = folder / "tokenizer.json"
    edit_json(path, **change(json.loads(path.read_text())))
    engine = Engine(folder, llama_database)
    assert llama_database.suits(engine.model.config, engine.model.tokenizer) is fits
    assert (engine.tokenizer.serialized == llama_database.tokenizer.serialized) is fits
    assert engine.generate(["abc"], ONE_TOKEN)[0].token_ids


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_raw_prompt_may_spell_special_tokens(folder, llama_database, adds_bos):
    theirs = save_tokenizer(folder, adds_bos)
    prompt = theirs.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    ids, engine = theirs(prompt).input_ids, Engine(folder, llama_database)
    assert ids.count(1) == 2 + adds_bos
    params = SamplingParams(max_new_tokens=4, temperature=0, logprobs=1)
    assert engine.generate([prompt], params) == engine.generate([ids], params)


def test_a_context_stays_text(llama):
    model = RetroModel.from_pretrained(llama)
    input_processor = InputProcessor(model.config, model.tokenizer, None)
    assert input_processor.encode("a</s>", "prompt")[-1] == 0
    assert 0 not in input_processor.encode("a</s>", "context")


def test_prompts_follow_transformers_where_it_departs_from_the_file(tmp_path):
    """Llama 2's file marks a space after each special token, and its settings say not to."""
    import tokenizers
    from tokenizers import normalizers

    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    model.normalizer = normalizers.Sequence(steps)
    special = ["<unk>", "<s>", "</s>"]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=special, show_progress=False)
    model.train_from_iterator(["abc", "def", "user"], trainer)
    model.save(str(tmp_path / "tokenizer.json"))
    template = "{% for x in messages %}<s>{{ x.content }}</s>{{ x.role }}{% endfor %}"
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "stored").mkdir()
    load_tokenizer(tmp_path).save(tmp_path / "stored")

    ours, theirs = load_tokenizer(tmp_path / "stored"), auto_tokenizer(tmp_path)
    prompt = "<s>abc def</s>user"
    assert ours.encode(" abc") == model.encode(" abc").ids != theirs(" abc").input_ids
    assert ours.encode_prompt(prompt) == theirs(prompt).input_ids != model.encode(prompt).ids
    assert ChatEncoder(ours).encode(MESSAGES) == theirs(prompt).input_ids


@pytest.fixture
def tekken(tmp_path):
    """A Mistral whose only vocabulary is a tekken.json."""
    tiny_model("mistral").save_pretrained(tmp_path / "tekken")
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>", "[TOOL_CALLS]"]
    special += [f"[{end}{x}]" for x in ("AVAILABLE_TOOLS", "TOOL_RESULTS") for end in ("", "/")]
    special += ["[PREFIX]", "[MIDDLE]", "[SUFFIX]"]
    tokens = [*(bytes([byte]) for byte in range(256)), b"ab", b"abc"]
    sizes = {"num_vocab_tokens": len(tokens), "default_num_special_tokens": len(special)}
    sizes["default_vocab_size"] = len(special) + len(tokens)
    content = {
        "config": {"pattern": r"\S+|\s+", "version": "v3", **sizes},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(x).decode(), "token_str": None}
            for rank, x in enumerate(tokens)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": x, "is_control": True} for rank, x in enumerate(special)
        ],
    }
    (tmp_path / "tekken/tekken.json").write_text(json.dumps(content))
    return tmp_path / "tekken"


def test_a_model_with_only_tekken_loads(tekken):
    model = RetroModel.from_pretrained(tekken)
    assert (model.config.bos_id, model.config.eos_id) == (1, 2)
    assert model.tokenizer.encode("abc d") == [14 + x for x in (257, ord(" "), ord("d"))]


def test_mistral_common_changes_nothing(tekken):
    pytest.importorskip("mistral_common", "1.11.5")
    assert auto_tokenizer(tekken).encode("abc d") == [1, *load_tokenizer(tekken).encode("abc d")]
    save_tokenizer(tekken)
    assert load_tokenizer(tekken).serialized == (tekken / "tokenizer.json").read_bytes()

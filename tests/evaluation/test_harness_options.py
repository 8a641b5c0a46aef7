"""What lm-eval's command line and tasks pass to the model, and what they are told."""

import json
import logging.handlers

import lm_eval
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager

from retro import RetroError
from retro.evaluation.harness import RetroLM
from retro.evaluation.harness_options import sampling_params
from retro.inference.sampler import SamplingParams
from tests.helpers import documents, run_command
from tests.hugging_face import save_with_tokenizer, tiny_model
from tests.retrieval.databases import prose


def ask(model, kind, *arguments):
    return getattr(model, kind)([Instance(kind, {}, x, 0) for x in arguments], disable_tqdm=True)


@pytest.fixture
def warnings(monkeypatch):
    """What lm-eval's own logger has been warned of."""
    handler = logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("lm_eval"), "handlers", [handler])
    return lambda: [x.getMessage() for x in handler.buffer if x.levelno == logging.WARNING]


def test_lm_eval_runs_a_task_and_records_its_hits(trained, database, tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # which takes seconds
    texts = [documents()[0].text, prose(1), prose(2)]
    (tmp_path / "task.jsonl").write_text("\n".join(json.dumps({"text": x[:70]}) for x in texts))
    task = {
        "task": "ours",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "task.jsonl"), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["."], "num_beams": 1, "max_new_tokens": 4},
    }
    options = {"pretrained": trained, "db": database.path, "max_length": 128}
    options |= {"trust_remote_code": True, "dtype": "float32"}
    manager = TaskManager(include_defaults=False)
    run = {"tasks": [task], "task_manager": manager, "device": "cuda:0", "bootstrap_iters": 0}
    config = lm_eval.simple_evaluate("retro", options, **run)["config"]
    assert (config["own_text_hits"], config["own_text_requests"]) == (1, 3)
    assert (config["precision"], config["max_length"]) == ("fp32", 128)
    with pytest.raises(RetroError, match="apply_chat_template"):
        lm_eval.simple_evaluate("retro", options, apply_chat_template=True, **run)


@pytest.mark.parametrize("kind", ["loglikelihood", "loglikelihood_rolling", "generate_until"])
def test_requests_that_retrieve_their_own_text_are_counted(trained, database, warnings, kind):
    def request(text):
        rest = {"loglikelihood": [text[60:70]], "generate_until": [{"max_gen_toks": 16}]}
        return text[:60], *rest.get(kind, [])

    model, (_, known) = RetroLM(trained, database, max_length=128, batch_size=2), documents()[0]
    ask(model, kind, request(prose(1)), request(prose(2)))
    assert (model.get_model_info()["own_text_hits"], warnings()) == (0, [])
    ask(model, kind, request(prose(3)), request(known[5:]))
    info = model.get_model_info()
    assert (info["own_text_hits"], info["own_text_requests"]) == (1, 4)
    assert all(known[20:50] in dict(documents())[name] for name in info["own_text_documents"])
    (warning,) = warnings()
    assert "1 of 4 requests" in warning
    assert info["own_text_documents"][0] in warning


def test_the_default_length_is_the_models_own(trained, tmp_path):
    folder = save_with_tokenizer(tmp_path / "theirs", max_position_embeddings=8192)
    windowed = tiny_model("mistral", max_position_embeddings=8192, sliding_window=4096)
    run_command("convert", folder, "--out", ours := tmp_path / "ours")
    models = RetroLM(folder), RetroLM(ours), RetroLM(windowed, tokenizer=folder), RetroLM(trained)
    assert [model.max_length for model in models] == [8192, 8192, 8192, 32]


def test_only_a_cut_prompt_is_warned_of(trained, database, warnings):
    model, text = RetroLM(trained, database), prose(0)
    ask(model, "loglikelihood", (text[:9], "a"))
    ask(model, "generate_until", (text[:9], {"max_gen_toks": 4}))
    ask(model, "loglikelihood_rolling", (text,))
    assert warnings() == []
    ask(model, "loglikelihood", (text, "a"))
    ask(model, "generate_until", (text, {"max_gen_toks": 4}))
    assert ["Truncating" in x and "max length (32)" in x for x in warnings()] == [True, True]


def test_dtype_chooses_the_precision(trained):
    for dtype, name in (("float32", "fp32"), (torch.bfloat16, "bf16"), ("half", "fp16")):
        assert RetroLM(trained, dtype=dtype).model.precision == name
    idle = "dtype=auto,precision=32,revision=main,parallelize=False,add_bos_token=False"
    model = RetroLM.create_from_arg_string(f"pretrained={trained},tokenizer={trained},{idle}")
    assert model.model.precision == "fp32"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"pretrained": None}, "pretrained is missing"),
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"dtype": "float16", "precision": 32}, "give just one"),
        ({"revision": "step1000"}, "revision is 'step1000'"),
        ({"parallelize": True}, "parallelize is True"),
        ({"peft": "adapter"}, "unknown option peft"),
        ({"max_lenght": 8}, "did you mean max_length"),
        ({"device": "mps"}, "device is 'mps'"),
        ({"batch_size": 4}, "give it as --batch_size"),
        ({"add_bos_token": True}, "has no such token"),
        ({"prefix_token_id": 10**6}, "prefix_token_id is"),
        ({"align": "no"}, "align is 'no'"),
    ],
)
def test_an_argument_that_cannot_be_met_is_refused(trained, options, reason):
    with pytest.raises(RetroError, match=reason):
        RetroLM.create_from_arg_obj({"pretrained": trained} | options, {"batch_size": 1})


def test_another_tokenizer_is_refused(trained, llama):
    with pytest.raises(RetroError, match="is not the model's"):
        RetroLM(trained, tokenizer=llama)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"num_beams": 1, "do_sample": False, "temperature": 1}, {"temperature": 0}),
        ({"do_sample": True}, {"temperature": 1}),
        ({"temperature": 0.2, "top_p": 0.95, "top_k": -1}, {"temperature": 0.2, "top_p": 0.95}),
        ({"until": "a", "top_k": None, "min_p": 0.0}, {"temperature": 0, "stop": ("a",)}),
        ({"presence_penalty": 1.5}, {"temperature": 0, "presence_penalty": 1.5}),
    ],
)
def test_generation_settings_keep_their_meaning(settings, expected):
    assert sampling_params(settings | {"max_new_tokens": 5}) == SamplingParams(
        max_new_tokens=5, **expected
    )


@pytest.mark.parametrize("name", ["num_beams", "no_repeat_ngram_size", "min_p", "max_length"])
def test_a_generation_setting_that_cannot_be_met_is_refused(name):
    with pytest.raises(RetroError, match=name):
        sampling_params({name: 10})


def test_likelihoods_that_are_not_finite_are_refused(trained):
    model = RetroLM(trained)
    model.model.norm.weight.data.fill_(float("nan"))
    with pytest.raises(RetroError, match="not finite"):
        ask(model, "loglikelihood", ("abc", " de"))

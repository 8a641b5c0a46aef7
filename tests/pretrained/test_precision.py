"""By default, no model runs in a coarser precision than its checkpoint has."""

import json
from unittest import mock

import pytest
import torch

from retro import Engine, RetroConfig, RetroModel
from retro.inference.sizes import EngineSizes
from retro.model.loading import load_for_inference
from retro.ops.hardware import default_precision
from tests.helpers import run_command
from tests.hugging_face import save_tokenizer, tiny_model

ON_A_CPU = {"bfloat16": "bf16", "float16": "fp32", "float32": "fp32"}


@pytest.fixture(autouse=True)
def cpu_with_bf16(monkeypatch):
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder for each dtype."""
    folders = {dtype: tmp_path_factory.mktemp(dtype) for dtype in ON_A_CPU}
    for dtype, folder in folders.items():
        tiny_model("gpt_neox").to(getattr(torch, dtype)).save_pretrained(folder)
        save_tokenizer(folder)
    return folders


def forget(folder, option):
    config = json.loads((folder / "config.json").read_text())
    del config[option]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("dtype", ON_A_CPU)
def test_the_default_follows_the_checkpoint_through_conversion(saved, tmp_path, dtype):
    assert run_command("convert", saved[dtype], "--out", tmp_path / "m").status == 0
    for source in (saved[dtype], tmp_path / "m"):
        assert load_for_inference(source).precision == ON_A_CPU[dtype]
    forget(tmp_path / "m", "original_dtype")  # as an earlier release wrote it
    model = load_for_inference(tmp_path / "m")
    assert (model.config.original_dtype, model.precision) == (dtype, ON_A_CPU[dtype])


def test_the_weights_count_and_not_what_the_config_says(tmp_path):
    model = tiny_model().half()
    model.save_pretrained(tmp_path)
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(tmp_path)
    assert RetroModel.from_pretrained(tmp_path).config.original_dtype == "float16"


def test_a_model_that_was_trained_here_is_fast(tmp_path):
    RetroModel(RetroConfig(hidden_size=16, vocab_size=50)).save_pretrained(tmp_path)
    assert load_for_inference(tmp_path).precision == "bf16"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_retrofit_keeps_the_precision_of_its_base(saved, llama_database, tmp_path, dtype):
    words = "--db", llama_database.path, "--out", tmp_path / "run", "--unfreeze"
    settings = "trainer.max_steps=1", "trainer.limit_val_batches=0", "optimizer.warmup_steps=0"
    result = run_command("retrofit", saved[dtype], *words, *settings)
    assert result.status == 0, result.stderr
    assert load_for_inference(tmp_path / "run").precision == ON_A_CPU[dtype]
    forget(tmp_path / "run/model", "original_dtype")  # and training has left no trace of it
    assert load_for_inference(tmp_path / "run").precision == "fp32"


@pytest.mark.parametrize(
    ("dtype", "settings", "expected"),
    [
        ("float16", [], "32-true"),
        ("bfloat16", [], "bf16-mixed"),
        ("float16", ["trainer.precision=bf16"], "bf16-mixed"),
        ("float16", ["trainer.accelerator=gpu"], "16-mixed"),
        ("float16", ["trainer.accelerator=gpu", "parallel.tensor=3"], "32-true"),
        ("float32", ["trainer.accelerator=gpu"], "32-true"),
        ("bfloat16", ["trainer.accelerator=gpu"], "bf16-mixed"),
    ],
)
def test_training_chooses_alike(saved, dtype, settings, expected):
    devices = f"trainer.devices={3 if 'parallel.tensor=3' in settings else 1}"
    plan = run_command("plan", "--init", saved[dtype], devices, *settings, "--json").json()
    assert plan["precision"] == expected


def test_a_gpu_runs_an_fp16_checkpoint_as_it_is():
    assert default_precision(torch.device("cuda"), "float16") == "16"


def test_generate_names_the_precision(saved):
    words = "generate", saved["float16"], "--prompt", "abc", "--max-new-tokens", 1
    assert "Precision: fp32" in run_command(*words).stderr
    assert run_command(*words, "--json").json()["precision"] == "fp32"
    assert run_command(*words, "--json", "--precision", "bf16").json()["precision"] == "bf16"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_workers_are_told_the_same(saved, monkeypatch, dtype):
    workers = mock.Mock()
    workers.call.return_value = EngineSizes(1, 16, 4, 64, num_weights=1, is_on_gpu=False)
    monkeypatch.setattr("retro.parallel.launch.Workers", lambda count: workers)
    with Engine(saved[dtype], tensor_parallel=2) as engine:
        assert engine.model.precision == ON_A_CPU[dtype]
        assert engine.model.embedding.weight.dtype in workers.call.call_args.args


@pytest.mark.parametrize("use", ["engine", "training"])
def test_no_weight_is_widened_on_its_way_to_a_narrow_precision(
    saved, llama_database, tmp_path, monkeypatch, use
):
    loaded, load = set(), RetroModel.load_state_dict

    def spy(model, weights, **options):
        loaded.update(x.dtype for x in weights.values() if not x.is_meta)
        return load(model, weights, **options)

    monkeypatch.setattr(RetroModel, "load_state_dict", spy)
    if use == "engine":
        Engine(saved["bfloat16"], precision="bf16")
    else:
        words = "retrofit", saved["bfloat16"], "--db", llama_database.path, "--out", tmp_path
        brief = "trainer.max_steps=1", "trainer.accelerator=cpu", "data.sequence_length=16"
        assert run_command(*words, *brief, "trainer.precision=bf16-true").status == 0
    assert loaded == {torch.bfloat16}
    assert RetroModel.from_pretrained(saved["bfloat16"]).precision == "fp32"

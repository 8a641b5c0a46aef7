"""`model.lora_rank`: what learns, what is stored, and what is served."""

import shutil

import pytest
import pytorch_lightning as pl
import torch
from safetensors import safe_open
from torch.utils.data import DataLoader

from retro import Engine, RetroConfig, RetroError, RetroModel, SamplingParams
from retro.model.loading import load_for_inference
from retro.model.lora import is_lora
from retro.model.retrofit import freeze_base, is_base
from retro.ops.backends import backend_name
from retro.training import RetroModule
from tests.helpers import SMALL_RUN, awkward_inputs, lively_model, random_inputs, run_command
from tests.hugging_face import log_p, save_with_tokenizer
from tests.ranks import on_ranks
from tests.training.runs import assert_same_outcome, curve, weights
from tests.training.test_retrofit import BRIEF, attempt, retrofit, retrofit_under_each

LORA = "model.lora_rank=4"
PLAIN = [word for word in BRIEF if not word.startswith("model.")]


def fine_tune(base, db, out, *overrides):
    result = run_command("train", "--init", base, "--db", db, "--out", out, *PLAIN, *overrides)
    assert result.status == 0, result.stderr
    return out


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A Gemma 3, converted so that no rank has to import transformers."""
    folder = tmp_path_factory.mktemp("gemma")
    theirs = save_with_tokenizer(folder / "theirs", "gemma3_text")
    assert run_command("convert", theirs, "--out", folder / "base").status == 0
    return folder / "base"


@pytest.fixture(scope="module")
def run(base, llama_database, tmp_path_factory):
    return retrofit(base, llama_database.path, tmp_path_factory.mktemp("lora") / "run", LORA)


def test_updates_learn_beside_retrieval_and_checkpoints_hold_nothing_else(base, run):
    old, new = weights(base), weights(run)
    assert {name for name in new if is_base(name)} == old.keys()
    assert all(torch.equal(new[name], old[name]) for name in old)
    updates = [name for name in new if name.endswith("lora_b")]
    assert len(updates) == 3 * 5  # the linears of self-attention and of the feed-forward
    assert all(new[name].any() for name in updates)
    (path,) = run.glob("checkpoints/*4/*.safetensors")
    keys = safe_open(path, "pt").keys()
    assert {key.removeprefix("model.").partition("/")[0] for key in keys} == new.keys() - old.keys()


def test_it_starts_as_its_base_and_learns_at_ten_times_the_rate(base, llama_database, tmp_path):
    words = "trainer.max_steps=1", "optimizer.lr=1e-4"
    full = fine_tune(base, llama_database.path, tmp_path / "full", *words)
    low = fine_tune(base, llama_database.path, tmp_path / "low", *words, LORA)
    assert curve(low)[0]["train_loss"] == pytest.approx(curve(full)[0]["train_loss"], abs=1e-6)
    first_step = weights(low)["layers.0.feed_forward.up.lora_b"]
    assert first_step.abs().max() == pytest.approx(1e-3, rel=0.01)


def test_serving_merges_the_updates(base, run):
    kept, served = (
        RetroModel.from_pretrained(run),
        load_for_inference(run, "32", device=torch.device("cpu")),
    )
    assert not any(map(is_lora, served.state_dict()))
    tokens, neighbors = random_inputs(kept.config, length=30)
    expected = log_p(kept, tokens, neighbors)
    torch.testing.assert_close(log_p(served, tokens, neighbors), expected, atol=1e-5, rtol=0)
    assert (
        log_p(served, tokens) - log_p(RetroModel.from_pretrained(base), tokens)
    ).abs().max() > 0.01
    request = [tokens[0].tolist()], SamplingParams(max_new_tokens=12, temperature=0)
    engine = Engine(run, precision="32")
    assert not engine.model.config.lora_rank
    assert engine.generate(*request) == Engine(kept).generate(*request)


def test_it_resumes_and_its_checkpoint_is_a_model(base, llama_database, run, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(out / "model")
    torch.testing.assert_close(weights(out), weights(run), atol=0, rtol=0)
    shutil.rmtree(out / "checkpoints" / "step-00000004")
    assert "Resuming" in attempt(base, llama_database.path, out, LORA).stderr
    assert_same_outcome(out, run, tolerance=0)
    attempt(base, llama_database.path, out, "model.lora_rank=2").assert_refused("lora_rank was 4")


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_further_run_starts_from_the_merged_weights(
    run, llama_database, tmp_path, rank, is_copied
):
    init = run if is_copied else shutil.copytree(run / "model", tmp_path / "apart")
    words = f"model.lora_rank={rank}", "optimizer.lr=0", "trainer.max_steps=1"
    out = fine_tune(init, llama_database.path, tmp_path / "run", *words)
    shutil.rmtree(out / "model")  # so that the checkpoint has to find its base
    model, inputs = (
        RetroModel.from_pretrained(out),
        random_inputs(lively_model(chunk_size=8).config),
    )
    assert model.config.lora_rank == rank
    expected = log_p(RetroModel.from_pretrained(run), *inputs)
    torch.testing.assert_close(log_p(model, *inputs), expected, atol=1e-5, rtol=0)


def test_every_layout_gives_the_same(base, llama_database, run, tmp_path):
    layouts = ["", "parallel.tensor=2", "parallel.tensor=2 parallel.sequence=true"]
    layouts += ["parallel.context=2 model.activation_checkpointing=true", "parallel.pipeline=2"]
    layouts += ["parallel.shard_weights=true"]
    words = [f"{layout} {LORA}" for layout in layouts]
    on_ranks(2, retrofit_under_each, words, base, llama_database.path, tmp_path)
    for number in range(len(layouts)):
        assert_same_outcome(tmp_path / str(number), run, tolerance=2e-4)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_it_trains_in_half_precision(base, llama_database, run, tmp_path, precision):
    retrofit(base, llama_database.path, tmp_path, LORA, f"trainer.precision={precision}")
    losses = (
        [row["train_loss"] for row in curve(x) if "train_loss" in row] for x in (tmp_path, run)
    )
    torch.testing.assert_close(*losses, atol=0.1, rtol=0)


def test_the_gradients_are_those_of_the_merged_weight():
    model = lively_model(lora_rank=8, activation="swiglu").train()
    freeze_base(model)
    whole, state = lively_model(activation="swiglu").double(), model.state_dict()
    factors = {name: x.double().requires_grad_() for name, x in state.items() if is_lora(name)}
    merged = {name: x.double() for name, x in state.items() if not is_lora(name)}
    for name in (x.removesuffix(".lora_a") for x in factors if x.endswith("lora_a")):
        merged[f"{name}.weight"] += 32 / 8 * factors[f"{name}.lora_b"] @ factors[f"{name}.lora_a"]
    inputs = awkward_inputs(model.config)
    model(*inputs).loss.backward()
    torch.func.functional_call(whole, merged, inputs).loss.backward()
    found = {name: model.get_parameter(name).grad.double() for name in factors}
    torch.testing.assert_close(found, {x: y.grad for x, y in factors.items()}, atol=1e-5, rtol=1e-4)


@pytest.mark.skipif(backend_name("cpu") != "cpu", reason="needs the C++ kernels")
def test_a_cpu_saves_no_activation_that_it_can_recompute():
    model, widths = lively_model(lora_rank=2, cross_attention_layers=()).train(), []
    freeze_base(model)
    tokens, _ = random_inputs(model.config)

    def record(x):
        if x.shape[:2] == tokens.shape:
            widths.append((x.data_ptr(), x.shape[-1]))
        return x

    with torch.autograd.graph.saved_tensors_hooks(record, lambda x: x):
        output = model(tokens)
    assert output.logits.requires_grad
    # Each layer keeps the input of its activation, and not the result.
    assert [width for _, width in set(widths)].count(model.config.ffn_width) == 3


def test_a_plan_counts_only_what_learns(base, llama_database, run):
    words = "plan", "--init", base, "--db", llama_database.path, "model=retrofit", *BRIEF, "--json"
    low, frozen, whole = (
        run_command(*words, x).json() for x in (LORA, "seed=0", "optimizer.base_lr=1")
    )
    learning = sum(x.nbytes for name, x in weights(run).items() if not is_base(name))
    assert (low["memory"]["gradients"], low["memory"]["optimizer"]) == (learning, 2 * learning)
    assert frozen["memory"]["activations"] < low["memory"]["activations"]
    assert frozen["flops_per_token"] < low["flops_per_token"] < whole["flops_per_token"]


def test_what_would_not_train_as_asked_is_refused(base, llama_database, tmp_path):
    db, out = llama_database.path, tmp_path / "run"
    run_command("train", "--db", db, "--out", out, *SMALL_RUN, LORA).assert_refused("give --init")
    attempt(base, db, out, "--unfreeze", LORA).assert_refused("give just one")
    attempt(base, db, out, "model.lora_rank=-1").assert_refused("at least 0")
    attempt(base, db, out, "model.lora_rank=49").assert_refused("at most model.hidden_size")
    assert not out.exists()


def test_a_plain_trainer_takes_a_model_with_new_updates(run, tmp_path):
    def fit(model, **options):
        trainer = pl.Trainer(max_steps=1, accelerator="cpu", barebones=True)
        tokens, _ = random_inputs(model if isinstance(model, RetroConfig) else model.config)
        batches = [{"input_ids": tokens, "targets": tokens}]
        trainer.fit(RetroModule(model), DataLoader(batches, batch_size=None), **options)
        return trainer

    model = RetroModel.from_pretrained(run, lora_rank=2)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    fit(model).save_checkpoint(path := tmp_path / "last.ckpt")
    saved = RetroModel.from_pretrained(path)
    moved = {name for name, x in saved.state_dict().items() if not torch.equal(x, before[name])}
    assert "layers.0.attention.output.lora_b" in moved
    assert not any(map(is_base, moved))
    assert saved.recipe == RetroModel.from_pretrained(run).recipe != []
    fit(model.config, ckpt_path=path)
    with pytest.raises(RetroError, match="frozen random weights"):
        fit(model.config)

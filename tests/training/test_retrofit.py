"""`retro retrofit`."""

import shlex

import pytest
import torch
from safetensors import safe_open

from retro import Engine, RetroModel, SamplingParams
from retro.model.layers import SelfAttention
from retro.model.retrofit import serves_retrieval
from retro.training import RetroModule
from tests.helpers import SMALL_RUN, lively_model, needs_cuda, random_inputs, run_command
from tests.hugging_face import log_p, save_tokenizer, save_with_tokenizer, tiny_model
from tests.ranks import on_ranks
from tests.training.runs import assert_same_outcome, curve, weights

BRIEF = (
    *("data.sequence_length=32", "data.global_batch_size=4", "optimizer.warmup_steps=1"),
    *("trainer.accelerator=cpu", "trainer.precision=32", "trainer.max_steps=4"),
    *("trainer.log_every_n_steps=1", "trainer.limit_val_batches=1", "checkpoint.every_n_steps=2"),
    *("model.num_neighbors=3", "model.encoder_num_layers=1", "optimizer.lr=3e-3"),
)


def attempt(base, db, out, *overrides):
    return run_command("retrofit", base, "--db", db, "--out", out, *BRIEF, *overrides)


def retrofit(base, db, out, *overrides):
    result = attempt(base, db, out, *overrides)
    assert result.status == 0, result.stderr
    return out


@pytest.fixture(scope="module")
def run(llama, llama_database, tmp_path_factory):
    return retrofit(llama, llama_database.path, tmp_path_factory.mktemp("retrofit") / "run")


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gpt2", "gemma2", "olmo2"])
def test_the_base_is_left_as_it_was(family, llama_database, tmp_path):
    folder, db = save_with_tokenizer(tmp_path / "base", family), llama_database.path
    two_layers = "model.cross_attention_layers=[1,-1]", "model.copy_head=false"
    start = retrofit(folder, db, tmp_path / "start", *two_layers, "optimizer.lr=0")
    end = retrofit(folder, db, tmp_path / "end", *two_layers)
    base, before, after = map(RetroModel.from_pretrained, (folder, start, end))
    tokens, neighbors = random_inputs(after.config, length=30)
    expected = log_p(base, tokens)
    torch.testing.assert_close(expected, log_p(tiny_model(family), tokens), atol=1e-5, rtol=0)
    assert torch.equal(log_p(before, tokens), expected)
    assert torch.equal(log_p(before, tokens, neighbors), expected)
    assert torch.equal(log_p(after, tokens), expected)
    assert (log_p(after, tokens, neighbors) - expected).abs().max() > 1e-4
    old, first, last = (model.state_dict() for model in (base, before, after))
    assert {name for name in last if not serves_retrieval(name)} == old.keys()
    assert all(torch.equal(last[name], old[name]) for name in old)
    moved = {name for name in last if not torch.equal(last[name], first[name])}
    assert moved == last.keys() - old.keys()


def test_the_defaults_learn_to_read_and_leave_the_base_alone(llama, llama_database, tmp_path):
    db = llama_database.path
    words = "trainer.accelerator=cpu", "trainer.precision=32", "trainer.max_steps=10"
    words += ("data.sequence_length=64",)  # half of the base's, in whose windows both are scored
    assert run_command("retrofit", llama, "--db", db, "--out", tmp_path, *words).status == 0
    found, base = (run_command("eval", x, "--db", db, "--json").json() for x in (tmp_path, llama))
    assert found["off"] == pytest.approx(base["off"], rel=1e-6)
    assert found["retrieval"]["loss"] < found["random"]["loss"] - 1
    shorter = run_command("eval", llama, "--db", db, "--sequence-length", 8, "--json").json()
    assert shorter["tokens"] == base["tokens"]
    assert shorter["off"] != pytest.approx(base["off"], rel=1e-6)
    prompt = llama_database.text("03.txt")[:80]
    (completion,) = Engine(tmp_path, db).generate([prompt], SamplingParams(max_new_tokens=1))
    assert completion.sources[0][0].document.endswith(".txt")


@pytest.mark.parametrize("matches", [False, True])
def test_a_plain_model_of_the_default_preset_takes_either_attention(matches, database, tmp_path):
    plain = "model.cross_attention_layers=[]", "trainer.max_steps=1"
    words = "train", "--db", database.path, "--out", tmp_path / "plain", *SMALL_RUN, *plain
    assert run_command(*words).status == 0
    own = "model.match_attention=true", "model.match_bias=false", "model.shifted_keys=false"
    out = retrofit(tmp_path / "plain", database.path, tmp_path / "run", *own * matches)
    base, model = map(RetroModel.from_pretrained, (tmp_path / "plain", out))
    tokens, neighbors = random_inputs(model.config, length=30)
    assert model.config.match_attention == matches
    assert torch.equal(log_p(model, tokens), log_p(base, tokens))
    assert not torch.equal(log_p(model, tokens, neighbors), log_p(base, tokens))


def test_no_gradient_is_taken_below_the_first_new_layer(
    llama, llama_database, tmp_path, monkeypatch
):
    tracked, forward = set(), SelfAttention.forward

    def spy(module, x, context):
        output = forward(module, x, context)
        tracked.update([module.spec.index] if output.requires_grad else [])
        return output

    monkeypatch.setattr(SelfAttention, "forward", spy)
    overrides = "model.cross_attention_layers=[1]", "model.encoder_num_layers=0"
    retrofit(llama, llama_database.path, tmp_path, *overrides)
    assert tracked == {2}


def test_a_retrofit_may_choose_its_cross_attention_by_name(llama, llama_database, tmp_path):
    choice = "model.cross_attention=match", "model.match_bias=false", "model.shifted_keys=false"
    run = retrofit(llama, llama_database.path, tmp_path, *choice)
    assert RetroModel.from_pretrained(run).config.cross_attention_kind == "match"


def test_unfreezing_trains_the_base_at_its_own_rate(llama, llama_database, tmp_path):
    words = "--unfreeze", "trainer.max_steps=1", "optimizer.weight_decay=0"
    old, new = weights(llama), weights(retrofit(llama, llama_database.path, tmp_path, *words))
    # Adam's first step is the rate itself.
    steps = [(new[name] - old[name]).abs().max().item() for name in old]
    assert steps == pytest.approx([3e-5] * len(old), rel=0.01)
    assert new["layers.2.cross_gate"].abs().max() == pytest.approx(3e-3, rel=0.01)


def test_it_resumes_from_checkpoints_without_the_base(
    llama, llama_database, run, tmp_path, monkeypatch
):
    def interrupt(module, *arguments):
        if module.global_step == 3:
            raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(RetroModule, "on_train_batch_start", interrupt)
        attempt(llama, llama_database.path, tmp_path)
    (path,) = tmp_path.glob("checkpoints/*/*.safetensors")
    keys = safe_open(path, "pt").keys()
    assert all(map(serves_retrieval, keys))
    assert "Resuming" in attempt(llama, llama_database.path, tmp_path).stderr
    assert_same_outcome(tmp_path, run, tolerance=0)
    attempt(llama, llama_database.path, tmp_path, "--unfreeze").assert_refused("optimizer.base_lr")


def retrofit_under_each(layouts, base, db, folder):
    for number, layout in enumerate(layouts):
        retrofit(base, db, folder / str(number), *layout.split())


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, ["", "parallel.tensor=2 parallel.sequence=true", "parallel.context=2"]),
        # The first stage has nothing to learn.
        (4, ["parallel.pipeline=2", "parallel.tensor=2 parallel.shard_weights=true"]),
    ],
)
def test_every_layout_gives_the_same(llama, llama_database, run, tmp_path, ranks, layouts):
    # Converted, so that no rank has to import transformers.
    assert run_command("convert", llama, "--out", tmp_path / "base").status == 0
    on_ranks(ranks, retrofit_under_each, layouts, tmp_path / "base", llama_database.path, tmp_path)
    for number in range(len(layouts)):
        assert_same_outcome(tmp_path / str(number), run, tolerance=2e-4)


@needs_cuda
def test_a_gpu_gives_the_same(llama, llama_database, run, tmp_path):
    retrofit(llama, llama_database.path, tmp_path, "trainer.accelerator=cuda")
    torch.testing.assert_close(curve(tmp_path), curve(run), atol=1e-3, rtol=0)


def test_another_tokenizer_is_answered_with_the_command_that_fits(
    llama, corpus, database, tmp_path
):
    result = attempt(llama, database.path, tmp_path / "run")
    result.assert_refused("different tokenizers")
    places = {"CORPUS": corpus, "NEW_DB": tmp_path / "db"}
    words = shlex.split(result.stderr.partition("fits: retro ")[2])
    assert run_command(*(places.get(word, word) for word in words)).status == 0
    retrofit(llama, tmp_path / "db", tmp_path / "run")


def test_what_cannot_be_retrofitted_is_refused(llama, llama_database, database, run, tmp_path):
    db, out = llama_database.path, tmp_path / "run"
    attempt(run, db, out).assert_refused("retrieves already")
    attempt(llama, db, out, "model.hidden_size=8").assert_refused("model.hidden_size is 8")
    attempt(llama, db, out, "model.cross_attention_layers=[-4]").assert_refused("below model.num")
    attempt(llama, db, out, "model.cross_attention_layers=[]").assert_refused("add no retrieval")
    unchanged = run_command("retrofit", llama, "--db", db, "--out", out, "model=initial")
    unchanged.assert_refused("add no retrieval")
    attempt(llama, db, out, "--unfreeze", "optimizer.base_lr=0").assert_refused("give just one")
    run_command("retrofit", "--db", db, "--out", out, "seed=1").assert_refused("BASE is missing")
    changes = {"cross_attention_layers": (), "norm_placement": "post"}
    lively_model(**database.model_settings(), **changes).save_pretrained(tmp_path / "post")
    attempt(tmp_path / "post", database.path, out).assert_refused("norm_placement is post")
    assert not out.exists()


def test_a_plan_counts_only_what_learns(llama, llama_database, run):
    words = "plan", "--init", llama, "--db", llama_database.path, "model=retrofit", *BRIEF, "--json"
    frozen, thawed = (run_command(*words, *x).json() for x in ([], ["optimizer.base_lr=1e-5"]))
    learning = sum(x.nbytes for name, x in weights(run).items() if serves_retrieval(name))
    assert (frozen["memory"]["gradients"], frozen["memory"]["optimizer"]) == (
        learning,
        2 * learning,
    )
    assert thawed["memory"]["gradients"] == thawed["memory"]["weights"]
    assert frozen["memory"]["activations"] < thawed["memory"]["activations"]
    assert frozen["flops_per_token"] < thawed["flops_per_token"]


@pytest.mark.parametrize("is_special", [True, False])
def test_a_tokenizer_may_end_with_special_tokens_that_the_model_lacks(corpus, tmp_path, is_special):
    """A text-only Gemma 3 has no row for its tokenizer's last token, which stands for an image."""
    base, db = tmp_path / "base", tmp_path / "db"
    tiny_model().save_pretrained(base)
    tokenizer = save_tokenizer(base)
    tokenizer.add_tokens(["<image>"], special_tokens=is_special)
    tokenizer.save_pretrained(base)
    assert run_command("prepare", corpus, "--out", db, "--tokenizer", base).status == 0
    result = attempt(base, db, tmp_path / "run", "trainer.max_steps=1")
    if is_special:
        assert result.status == 0, result.stderr
        run_command("generate", base, "--prompt", "an <image>").assert_refused("vocabulary")
    else:
        result.assert_refused("has 332 ids")

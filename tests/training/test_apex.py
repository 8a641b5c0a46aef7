"""Apex's optimizer and norms against PyTorch's: a stand-in on the CPU, and Apex itself on CUDA."""

import copy
import shutil
import sys
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from safetensors.torch import load_file
from torch import nn

from retro.errors import RetroError
from retro.model.norms import Norm
from retro.training import DataConfig, OptimizerConfig, RetroDataModule, RetroModule
from retro.training.apex import fuse_norms, fused_adam
from tests.helpers import (
    awkward_inputs,
    gradients,
    lively_model,
    needs_cuda,
    run_command,
    small_config,
)
from tests.ranks import on_ranks
from tests.training import apex_stand_in, runs
from tests.training.runs import assert_same_outcome, curve, train_words

KEYS = ("optimizer.apex", "apex_norms")
APEX = tuple(f"{key}=true" for key in KEYS)


@pytest.fixture
def calls(monkeypatch):
    """Installs the stand-in, which counts its calls."""
    apex_stand_in.install(monkeypatch)
    return apex_stand_in.calls


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("calls")
    else:
        pytest.importorskip("amp_C", reason="needs NVIDIA Apex")
    return request.param


@pytest.fixture
def train(database):
    return partial(runs.train, database.path)


@pytest.fixture
def quiet_trainer():
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return partial(pl.Trainer, accelerator="cpu", **dict.fromkeys(quiet, False))


def last_checkpoint(run):
    files = (run / "checkpoints/step-00000010").glob("*.safetensors")
    return {key: x for path in files for key, x in load_file(path).items()}


def before_its_last_step(run, out):
    return shutil.copytree(run, out, ignore=shutil.ignore_patterns("model", "step-00000010"))


def test_the_optimizer_takes_the_steps_of_adamw(device):
    """With an empty group, and a parameter that misses steps and so has a count of its own."""
    outcomes = []
    for kind in (fused_adam(), torch.optim.AdamW):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(3, 5, device=device)) for _ in range(3)]
        groups = [{"params": []}, {"params": weights[:2]}, {"params": weights[2:], "lr": 0.3}]
        optimizer = kind(groups, lr=0.1, betas=(0.8, 0.9), weight_decay=0.2)
        for step in range(5):
            optimizer.zero_grad()
            for weight in weights[step % 2 :]:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        outcomes.append((weights, [x.grad for x in weights], optimizer.state_dict()["state"]))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("norm", ["layernorm", "rmsnorm"])
def test_the_norms_keep_their_names_values_and_gradients(device, norm):
    plain = lively_model(norm=norm, norm_epsilon=0.1, norm_placement="normformer").to(device)
    fused = copy.deepcopy(plain)
    parameters = [(name, id(x)) for name, x in fused.named_parameters()]
    fuse_norms(fused)
    assert [(name, id(x)) for name, x in fused.named_parameters()] == parameters
    assert not any(isinstance(x, Norm) for x in fused.modules())
    tokens, neighbors, targets = (x.to(device) for x in awkward_inputs(plain.config))
    outcomes = []
    for model in (fused, plain):
        losses = model(tokens, neighbors, targets=targets).token_losses
        outcomes.append((losses, gradients(losses.mean(), model)))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["layernorm", "rmsnorm"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norms_stay_in_fp32_under_autocast(device, kind, dtype):
    model = nn.Sequential(Norm(small_config(norm=kind), 7)).to(device)
    x = torch.randn(3, 7).to(device, dtype)
    expected = model(x.float())
    fuse_norms(model)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(model(x), expected)


def test_a_norm_that_apex_lacks_is_refused(device):
    with pytest.raises(RetroError, match="no zero-centered norm"):
        fuse_norms(lively_model(norm="zero_centered_rmsnorm").to(device))


def test_a_run_stores_what_a_plain_one_does_and_resumes_without_apex(train, plain, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        apex_stand_in.install(patch)
        train(tmp_path / "run", *APEX)
    assert apex_stand_in.calls["FusedAdam"] == 10
    assert apex_stand_in.calls["FusedLayerNorm"] or apex_stand_in.calls["FusedRMSNorm"]
    assert_same_outcome(tmp_path / "run", plain)
    stored = (last_checkpoint(run) for run in (tmp_path / "run", plain))
    torch.testing.assert_close(*stored, atol=1e-4, rtol=0)

    resumed = before_its_last_step(tmp_path / "run", tmp_path / "resumed")
    assert "Resuming from" in train(resumed).stderr
    assert_same_outcome(resumed, plain)


def train_on_replicas(db, outs):
    apex_stand_in.install(pytest.MonkeyPatch())
    for out in outs:
        runs.train(db, out, *APEX)
    return apex_stand_in.calls["FusedAdam"]


def test_replicas_shard_the_state(database, plain, tmp_path):
    outs = tmp_path / "new", before_its_last_step(plain, tmp_path / "resumed")
    assert on_ranks(2, train_on_replicas, database.path, outs) == [11, 11]
    for out in outs:
        assert_same_outcome(out, plain)
        torch.testing.assert_close(last_checkpoint(out), last_checkpoint(plain), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_lightnings_checkpoints_resume_either_way(calls, database, quiet_trainer, tmp_path):
    config, data = small_config(**database.model_settings()), DataConfig(sequence_length=32)

    def fit(apex, steps, checkpoint=None):
        optimizer = OptimizerConfig(warmup_steps=0, decay="constant", apex=apex)
        module = RetroModule(config, optimizer, apex_norms=apex)
        trainer = quiet_trainer(max_steps=steps, limit_val_batches=0)
        trainer.fit(module, RetroDataModule(database.path, data), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.state_dict()

    expected = fit(False, 3)
    fit(False, 1)
    fit(True, 2, tmp_path / "last.ckpt")
    torch.testing.assert_close(fit(False, 3, tmp_path / "last.ckpt"), expected, atol=1e-4, rtol=0)
    assert calls["FusedAdam"] == 1


@needs_cuda
@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_apex_itself_follows_the_plain_curve(train, plain, tmp_path, precision):
    pytest.importorskip("amp_C", reason="needs NVIDIA Apex")
    train(tmp_path / "run", *APEX, "trainer.accelerator=cuda", f"trainer.precision={precision}")
    losses = [[row["train_loss"] for row in curve(run)] for run in (tmp_path / "run", plain)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3 if precision == "32" else 0.05)


@pytest.fixture
def refusal(database, tmp_path):
    def check(overrides, *fragments):
        run_command(*train_words(database.path, tmp_path / "run", *overrides)).assert_refused(
            *fragments
        )
        assert not list(tmp_path.iterdir())

    return check


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize(
    "missing",
    [
        ("amp_C", "fused_layer_norm_cuda", "apex", "apex.optimizers", "apex.normalization"),
        ("amp_C", "fused_layer_norm_cuda", "apex.optimizers", "apex.normalization"),
        ("amp_C", "fused_layer_norm_cuda"),
    ],
    ids=["no apex", "PyPI's apex", "no extensions"],
)
def test_without_apex_a_key_says_how_to_get_it(calls, monkeypatch, refusal, key, missing):
    for name in missing:
        monkeypatch.setitem(sys.modules, name, None)
    refusal([f"{key}=true"], key, "PyPI's apex is unrelated", "github.com/NVIDIA/apex")


@pytest.mark.parametrize("key", KEYS)
def test_a_cpu_is_refused(calls, monkeypatch, refusal, key):
    monkeypatch.setattr("retro.training.apex.DEVICE_TYPE", "cuda")
    refusal([f"{key}=true"], f"{key} needs a CUDA device, and this run's is cpu")


@pytest.mark.parametrize("precision", ["64", "bf16-true"])
def test_the_optimizer_refuses_weights_of_another_precision(calls, refusal, precision):
    refusal(["optimizer.apex=true", f"trainer.precision={precision}"], "needs fp32 weights")


@pytest.mark.parametrize("key", KEYS)
def test_a_key_is_true_or_false(refusal, key):
    refusal([f"{key}=maybe"], f"{key} is 'maybe'; it must be true or false")


def test_a_plain_trainer_is_refused_too(database, quiet_trainer):
    module = RetroModule(small_config(**database.model_settings()), apex_norms=True)
    with pytest.raises(RetroError, match="apex_norms needs a CUDA device"):
        quiet_trainer(max_steps=1).fit(module, RetroDataModule(database.path, DataConfig()))

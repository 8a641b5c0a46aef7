"""Muon, neighbour dropout, and training by the clock."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from retro import RetroConfig, RetroModel
from retro.config import DataConfig, OptimizerConfig
from retro.parallel.groups import Group
from retro.retrieval.sequences import Sequences
from retro.training import metrics
from retro.training.batches import TrainingBatches
from retro.training.muon import orthogonalised
from retro.training.optimizer import make_optimizer
from tests.helpers import run_command, small_config
from tests.training.runs import curve, train, train_words


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_orthogonalising_is_a_polynomial_in_the_singular_values(shape):
    matrix = torch.randn(shape, dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalised(matrix), left * values @ right)
    assert not orthogonalised(0 * matrix).any()


def test_muon_follows_pytorchs_for_the_layers_and_adamw_for_the_rest():
    model, settings = RetroModel(small_config()), OptimizerConfig(muon=True)
    ours = make_optimizer(model, settings, Group(), fused=False)
    start = {name: x.detach().clone() for name, x in model.named_parameters()}
    copies = {name: x.clone().requires_grad_() for name, x in start.items()}
    tables, rest, matrices = ([copies[x] for x in y["param_names"]] for y in ours.param_groups)
    assert "embedding.weight" in ours.param_groups[0]["param_names"]
    assert "layers.0.attention.output.weight" in ours.param_groups[2]["param_names"]
    options = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    groups = [{"params": tables}, {"params": rest, "weight_decay": 0}]
    theirs = (
        torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), **options),
        torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **options),
    )
    for _ in range(3):
        for name, parameter in model.named_parameters():
            parameter.grad = torch.randn_like(parameter)
            copies[name].grad = parameter.grad.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    for name, parameter in model.named_parameters():
        error, moved = (parameter - copies[name]).norm(), (copies[name] - start[name]).norm()
        assert error < 0.05 * moved, name  # PyTorch orthogonalises in bf16


def test_a_share_of_chunks_gets_random_neighbours_whatever_the_batch_size(database):
    sequences = Sequences(database.table("train"), 64, RetroConfig(**database.model_settings()))

    def neighbors(share, size):
        config = DataConfig(global_batch_size=32, micro_batch_size=size, neighbor_dropout=share)
        batches = TrainingBatches(sequences, config, Group(), 0, lambda: 0)
        return torch.cat([x.inputs["neighbor_ids"] for x in itertools.islice(batches, 32 // size)])

    real, mixed, random = neighbors(0, 32), neighbors(0.25, 32), neighbors(1 - 1e-9, 32)
    is_real, is_random = ((mixed == x).flatten(2).all(-1) for x in (real, random))
    assert (is_real | is_random).all()
    assert is_random.float().mean() == pytest.approx(0.25, abs=0.07)
    assert torch.equal(neighbors(0.25, 4), mixed)


def test_minutes_set_the_schedule_and_can_be_extended(database, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    end_step = metrics.Meter.end_step

    def end_after_five_seconds(meter, tokens):
        clock.now += 5
        return end_step(meter, tokens)

    monkeypatch.setattr(metrics, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(metrics.Meter, "end_step", end_after_five_seconds)
    for minutes, steps in ((1, 12), (1, 12), (1.5, 18)):
        train(database.path, tmp_path, f"minutes={minutes}")
        assert [row["step"] for row in curve(tmp_path)] == list(range(1, steps + 1))
    rates = [row["learning_rate"] for row in curve(tmp_path)[2:12]]
    assert rates == pytest.approx(3e-3 * (1 - 0.98 * np.arange(2, 12) / 12))
    assert "val_loss" in curve(tmp_path)[-1]


@pytest.mark.parametrize("override", ["minutes=0", "minutes=ten", "data.neighbor_dropout=2"])
def test_bad_values_are_refused_by_name(override, database, tmp_path):
    result = run_command(*train_words(database.path, tmp_path / "run", override))
    assert result.status == 2
    assert override.partition("=")[0] in result.stderr

"""Neighbour dropout, and training by the clock."""

import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from retro import RetroConfig
from retro.config import DataConfig
from retro.datasets.packed import PackedDataset
from retro.parallel.groups import Group
from retro.training import metrics
from retro.training.batches import TrainingBatches
from tests.helpers import run_command
from tests.ranks import on_ranks
from tests.training.runs import assert_same_outcome, curve, train, train_words


def test_a_share_of_chunks_gets_random_neighbours_whatever_the_batch_size(database):
    sequences = PackedDataset(
        database.tables.of_split("train"), 64, RetroConfig(**database.model_settings())
    )

    def neighbors(share, size):
        sizes = {"sequence_length": 64, "global_batch_size": 32, "micro_batch_size": size}
        config = DataConfig(**sizes, neighbor_dropout=share)
        batches = TrainingBatches(sequences, config, Group(), 0, lambda: 0, torch.device("cpu"))
        return torch.cat([x.inputs["neighbor_ids"] for x in itertools.islice(batches, 32 // size)])

    real, mixed, random = neighbors(0, 32), neighbors(0.25, 32), neighbors(1 - 1e-9, 32)
    is_real, is_random = ((mixed == x).flatten(2).all(-1) for x in (real, random))
    assert (is_real | is_random).all()
    assert is_random.float().mean() == pytest.approx(0.25, abs=0.07)
    assert torch.equal(neighbors(0.25, 4), mixed)


def train_by_a_clock(db, out, *overrides):
    """A step takes five seconds on the first rank, and nine on the second."""
    clock = SimpleNamespace(now=0.0)
    end_step = metrics.Meter.end_step

    def end_later(meter, tokens):
        clock.now += 9 if dist.is_initialized() and dist.get_rank() else 5
        return end_step(meter, tokens)

    with (
        mock.patch.object(metrics, "time", SimpleNamespace(perf_counter=lambda: clock.now)),
        mock.patch.object(metrics.Meter, "end_step", end_later),
    ):
        train(db, out, *overrides)


def test_minutes_set_the_schedule_and_can_be_extended(database, tmp_path):
    for minutes, steps in ((1, 12), (1, 12), (1.5, 18)):
        train_by_a_clock(database.path, tmp_path, f"minutes={minutes}")
        assert [row["step"] for row in curve(tmp_path)] == list(range(1, steps + 1))
    rates = [row["learning_rate"] for row in curve(tmp_path)[2:12]]
    assert rates == pytest.approx(3e-3 * (1 - 0.98 * np.arange(2, 12) / 12))
    assert "val_loss" in curve(tmp_path)[-1]


def test_all_ranks_go_by_the_first_ones_clock(database, tmp_path):
    words = "minutes=0.5", "data.neighbor_dropout=0.5"
    train_by_a_clock(database.path, tmp_path / "one", *words)
    on_ranks(2, train_by_a_clock, database.path, tmp_path / "two", *words)
    assert_same_outcome(tmp_path / "two", tmp_path / "one", 1e-3)


@pytest.mark.parametrize("override", ["minutes=0", "minutes=ten", "data.neighbor_dropout=2"])
def test_bad_values_are_refused_by_name(override, database, tmp_path):
    result = run_command(*train_words(database.path, tmp_path / "run", override))
    assert result.status == 2
    assert override.partition("=")[0] in result.stderr

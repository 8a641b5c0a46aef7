"""Training leaves its process as it found it, so that a script can go on, or train again."""

import random
import signal
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import retro
from retro.training import RetroModule
from tests.training.runs import RUN

OVERRIDES = (*RUN, "trainer.max_steps=2", "model.dropout=0.1", "trainer.deterministic=true")


def process_state():
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": np.random.get_state()[1].tolist(),
        "python": random.getstate(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "gradients": torch.is_grad_enabled(),
        "handlers": [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)],
        "has_ranks": dist.is_initialized(),
    }


@pytest.mark.parametrize("ending", ["finished", "failed", "interrupted"])
def test_training_restores_what_it_changes(ending, database, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    was_deterministic = []

    def before_batch(module, batch, number):
        was_deterministic.append(torch.are_deterministic_algorithms_enabled())
        if number == 1 and ending == "failed":
            raise ZeroDivisionError
        if number == 0 and ending == "interrupted":
            signal.raise_signal(signal.SIGINT)

    with torch.no_grad(), mock.patch.object(RetroModule, "on_train_batch_start", before_batch):
        before = process_state()
        with suppress(ZeroDivisionError, KeyboardInterrupt):
            retro.train(database, tmp_path, overrides=[*OVERRIDES, "trainer.devices=auto"])
        assert process_state() == before
    assert set(was_deterministic) == {True}
    assert (tmp_path / "model").exists() == (ending == "finished")


def test_planning_changes_nothing(database):
    before = process_state()
    retro.plan(database, overrides=OVERRIDES)
    assert process_state() == before

"""`retro train --init`."""

import pytest
import torch

from retro import RetroModel
from retro.checkpoint.run_folder import read_metrics
from tests.helpers import lively_model, run_command

BRIEF = ("trainer.accelerator=cpu", "trainer.precision=32", "trainer.max_steps=1")


@pytest.fixture
def train(database, tmp_path):
    def run(*words):
        return run_command(
            "train", "--db", database.path, "--out", tmp_path / "run", *BRIEF, *words
        )

    return run


def test_it_starts_from_the_models_weights_and_settings(train, trained, tmp_path):
    assert train("--init", trained, "optimizer.lr=0", "model.dropout=0.01").status == 0
    before, after = (RetroModel.from_pretrained(run) for run in (trained, tmp_path / "run"))
    torch.testing.assert_close(after.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert after.config.to_dict() == before.config.to_dict() | {"dropout": 0.01}
    again = "--config-dir", tmp_path / "run", "--config-name", "config", "trainer.max_steps=2"
    assert "Resuming" in train(*again).stderr
    assert read_metrics(tmp_path / "run/metrics.csv")[-1]["step"] == 2


def test_a_run_does_not_resume_from_other_weights(train, trained, tmp_path):
    other = RetroModel.from_pretrained(trained)
    torch.nn.init.normal_(other.norm.weight)
    other.save_pretrained(tmp_path / "other")
    assert train("--init", trained).status == 0
    train("--init", tmp_path / "other").assert_refused("began with another --init")


@pytest.mark.parametrize("override", ["model.num_layers=5", "model=small"])
def test_another_architecture_is_refused(override, train, trained, tmp_path):
    train("--init", trained, override).assert_refused("the --init model has")
    assert not (tmp_path / "run").exists()


def test_the_last_layer_may_be_counted_from_the_top(train, trained):
    train("--init", trained, "model.cross_attention_layers=[-2]").assert_refused("has [1]")
    assert train("--init", trained, "model.cross_attention_layers=[-1]").status == 0


def test_the_model_may_be_named_in_an_override_and_not_by_nothing(train, trained):
    train("--init", "").assert_refused("--init is empty")
    train("model=initial").assert_refused("give --init")
    assert train(f"init={trained}").status == 0


def test_a_model_of_another_chunk_size_is_refused(train, database, tmp_path):
    lively_model(**database.model_settings() | {"chunk_size": 4}).save_pretrained(tmp_path / "m")
    train("--init", tmp_path / "m").assert_refused("--chunk-size 4")

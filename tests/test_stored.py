"""What earlier releases stored must open whole. The folders in `stored/` are never made again."""

import json
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from retro import Database, RetroModel
from retro.training import DataConfig, OptimizerConfig, RetroDataModule, RetroModule
from retro.training.metrics import read_metrics
from tests.helpers import packed_losses, run_command
from tests.retrieval.databases import contents, documents_read_by

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def release():
    return STORED / "v1"


def recorded(release):
    return json.loads((release / "recorded.json").read_text())


@pytest.mark.parametrize("folder", ["v1", "v2/edited"])
def test_a_database_gives_the_same_passages(folder):
    expected, database = recorded(STORED / folder), Database.open(STORED / folder / "db")
    passages = database.search(expected["query"], k=3)
    assert [[passage.document, passage.text] for passage in passages] == expected["passages"]


def test_an_edited_database_is_whole_and_can_be_edited_further(tmp_path):
    expected = recorded(STORED / "v2/edited")
    database = Database.open(shutil.copytree(STORED / "v2/edited/db", tmp_path / "db"))
    database.verify()
    assert {name: sorted(x) for name, x in documents_read_by(database).items()} == expected["read"]
    assert database.add({"test": expected["excluded"]})["excluded"] == 1
    database.compact()
    assert contents(database) == expected["texts"]


@pytest.mark.parametrize(
    ("folder", "model", "db"),
    [("v1", "run/model", "v1"), ("v2", "model", "v1"), ("v1/converted", "model", "v1/converted")],
)
def test_a_model_gives_the_same_losses(folder, model, db):
    found = packed_losses(
        RetroModel.from_pretrained(STORED / folder / model), Database.open(STORED / db / "db")
    )
    expected = recorded(STORED / folder)["losses"]
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_checkpoint_resumes_to_the_same_model(version, release, tmp_path):
    """Both are of one run. That of version 2 was written by tensor 2 x pipeline 2 x data 2."""
    run = shutil.copytree(
        STORED / version / "run", tmp_path / "run", ignore=shutil.ignore_patterns("model")
    )
    result = run_command(
        "train",
        "--db",
        release / "db",
        "--out",
        run,
        "--config-dir",
        release / "run",
        "--config-name",
        "config",
    )
    assert "Resuming from" in result.stderr
    torch.testing.assert_close(
        *(RetroModel.from_pretrained(x).state_dict() for x in (run, release / "run")),
        atol=1e-4,
        rtol=0,
    )
    assert [row["step"] for row in read_metrics(run / "metrics.csv")] == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_lightnings_checkpoint_resumes_to_the_same_model(release):
    expected = RetroModel.from_pretrained(release / "lightning/model")
    module = RetroModule(expected.config, OptimizerConfig(warmup_steps=1))
    data = RetroDataModule(release / "db", DataConfig(sequence_length=32, global_batch_size=4))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = pl.Trainer(accelerator="cpu", max_steps=4, **quiet)
    trainer.fit(module, data, ckpt_path=release / "lightning/step-2.ckpt", weights_only=True)
    torch.testing.assert_close(module.model.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)

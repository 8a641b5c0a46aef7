"""What earlier releases stored must open whole. The folders in `stored/` are never made again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from retro import Database, RetroModel
from retro.training.metrics import read_metrics
from tests.helpers import run_command

RELEASES = sorted((Path(__file__).parent / "stored").iterdir())
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def recorded(release):
    return json.loads((release / "recorded.json").read_text())


def test_a_database_gives_the_same_passages(release):
    expected = recorded(release)
    passages = Database.open(release / "db").search(expected["query"], k=3)
    assert [[passage.document, passage.text] for passage in passages] == expected["passages"]


def test_a_model_gives_the_same_scores(release):
    command = ("eval", release / "run/model", "--db", release / "db", "--precision", 32, "--json")
    scores = run_command(*command).json()
    for condition, loss in recorded(release)["losses"].items():
        assert scores[condition]["loss"] == pytest.approx(loss, abs=1e-4)


def test_a_converted_model_and_database_give_the_same_scores(release):
    folder = release / "converted"
    scores = run_command(
        "eval", folder / "model", "--db", folder / "db", "--precision", 32, "--json"
    )
    for condition, loss in recorded(folder)["losses"].items():
        assert scores.json()[condition]["loss"] == pytest.approx(loss, abs=1e-4)


def test_a_checkpoint_resumes_to_the_same_model(release, tmp_path):
    run = shutil.copytree(release / "run", tmp_path / "run", ignore=shutil.ignore_patterns("model"))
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

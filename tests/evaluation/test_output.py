"""What `retro eval` says of the models that it scores."""

import json
import os
import re

import pytest
import torch

from tests.helpers import lively_model, run_command


@pytest.fixture
def workplace(database, trained, tmp_path, monkeypatch):
    """A folder with `db`, `run`, a model `plain` that does not retrieve, and `pairs.jsonl`."""
    monkeypatch.chdir(tmp_path)
    os.symlink(database.path, "db")
    os.symlink(trained, "run")
    settings = {**database.model_settings(), "sequence_length": 32}
    lively_model(**settings, cross_attention_layers=()).save_pretrained("plain")
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "abc", "completion": " de"}))
    return tmp_path


def visible_text(page):
    return " ".join(re.sub("<style>.*?</style>|<.*?>", " ", page.read_text(), flags=re.S).split())


@pytest.mark.parametrize("words", [(), ("--baseline", "run"), ("--data", "pairs.jsonl")])
def test_a_model_that_does_not_retrieve_is_not_said_to(workplace, words):
    (workplace / "plain/metrics.csv").write_text("step,train_loss,val_loss\n1,5,5\n2,4,4\n")
    command, has_page = ("eval", "plain", "--db", "db", *words), "--data" not in words
    outputs = [run_command(*command, *["--report", "page.html"] * has_page).stdout]
    outputs += [visible_text(workplace / "page.html")] if has_page else []
    for text in outputs:
        assert "Nothing was retrieved" in text
        assert not re.search("real|random|with retrieval", text, flags=re.I)
        assert ("than the baseline" in text) == ("--baseline" in words)
    assert run_command(*command, "--json").json()["retrieved"] is False


def test_pairs_whose_contexts_are_all_empty_retrieve_nothing(workplace):
    command = "eval", "run", "--db", "db", "--data", "pairs.jsonl", "--json"
    assert run_command(*command).json()["retrieved"] is True
    (workplace / "pairs.jsonl").write_text('{"prompt": "abc", "completion": "d", "contexts": []}')
    assert run_command(*command).json()["retrieved"] is False


def test_every_output_names_the_models_as_typed_and_their_precision(workplace):
    command = "eval", "run", "--db", "db", "--baseline", "plain", "--precision", "bf16"
    printed = run_command(*command, "--report", "page.html", "--no-sweep").stdout
    for text in (" ".join(printed.split()), visible_text(workplace / "page.html")):
        assert "Model: run, run in bf16 Baseline: plain, run in bf16 Database: db" in text
        assert str(workplace.parent) not in text
    found = run_command(*command, "--json").json()
    assert (found["precision"], found["baseline_precision"]) == ("bf16", "bf16")
    assert found["names"] == {"model": "run", "baseline": "plain", "database": "db"}

    command = "eval", "run", "--db", "db", "--data", "pairs.jsonl", "--precision", 32
    assert "Model: run, run in fp32" in run_command(*command).stdout
    assert run_command(*command, "--json").json()["precision"] == "fp32"


@pytest.mark.parametrize("factor", [float("nan"), 1e20])
@pytest.mark.parametrize(
    "words",
    [
        ("broken", "--report", "page.html", "--no-sweep"),
        ("run", "--baseline", "broken", "--json"),
        ("broken", "--data", "pairs.jsonl", "--json"),
    ],
)
def test_scores_that_are_not_finite_are_one_error(workplace, database, words, factor):
    model = lively_model(**database.model_settings())
    with torch.no_grad():
        model.norm.weight *= factor
    model.save_pretrained("broken")
    run_command("eval", *words, "--db", "db").assert_refused("scores of broken are not finite")
    assert not (workplace / "page.html").exists()

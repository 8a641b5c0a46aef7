import json

import pytest
import torch
import yaml

from retro import RetroConfig, RetroModel
from retro.config import RunConfig
from tests.helpers import ROOT, SMALL_RUN, documents, run_command, run_python

SHORT = (*SMALL_RUN, "trainer.max_steps=3")


def test_help_imports_no_torch():
    result = run_python("-X", "importtime", "-m", "retro", "--help")
    assert "quickstart" in result.stdout
    assert "torch" not in result.stderr


def test_prepare_info_and_search(tmp_path, trained):
    records = [json.dumps({"id": name, "body": text}) for name, text in documents()]
    (tmp_path / "corpus.jsonl").write_text("\n".join(records))
    db, options = tmp_path / "db", ("--text-field", "body", "--chunk-size", 8, "--json")
    made = run_command(
        "prepare", tmp_path / "corpus.jsonl", "--out", db, "--tokenizer", trained, *options
    )
    info = run_command("db", "info", db, "--json").json()
    assert made.json() == info
    assert (info["documents"], info["vocab_size"], info["chunk_size"]) == (40, 401, 8)
    query = documents()[0].text[:24]
    passages = run_command("db", "search", db, query, "-k", 3, "--json").json()
    assert len(passages) == 3
    assert passages[0]["score"] >= passages[1]["score"]
    assert all(passage["text"] in dict(documents())[passage["document"]] for passage in passages)
    assert passages[0]["document"] in run_command("db", "search", db, query).stdout
    assert run_command("eval", trained, "--db", db).status == 0  # a model takes any such database


def test_eval(trained, database, corpus, tmp_path):
    command = ("eval", trained, "--db", database.path, "--json")
    summary = run_command(*command, "--precision", 32, "--report", tmp_path / "a/b.html").json()
    assert summary["retrieval"]["perplexity"] < summary["random"]["perplexity"]
    assert [row["alpha"] for row in summary["by_overlap"]] == [0.125, 0.25, 0.5, 0.75, 1]
    assert f"{summary['off']['perplexity']:.2f}" in (tmp_path / "a/b.html").read_text()
    rounded = run_command(*command, "--precision", "bf16").json()["retrieval"]["loss"]
    assert 0 < abs(rounded - summary["retrieval"]["loss"]) < 0.05
    assert run_command(*command, "--data", corpus / "00.txt").json()["documents"] == 1


def test_generate(trained, database, tmp_path):
    prompt = documents()[0].text[:40] + "\n${db}=[a,b]"
    (tmp_path / "prompt.txt").write_bytes(prompt.replace("\n", "\r\n").encode("utf-8-sig"))
    command = (
        "generate",
        trained,
        "--db",
        database.path,
        "--temperature",
        0,
        "--max-new-tokens",
        9,
    )
    completion = run_command(*command, "--prompt", prompt, "--json").json()
    assert (
        run_command(*command, "--prompt-file", tmp_path / "prompt.txt", "--json").json()
        == completion
    )
    assert completion["text"] == database.tokenizer.decode(completion["token_ids"])
    assert (len(completion["token_ids"]), completion["finish_reason"]) == (9, "length")
    shown = run_command(*command, "--prompt", prompt).stdout
    assert shown.startswith(prompt + completion["text"])
    assert completion["sources"][0][0]["document"] in shown


def test_paths_reach_hydra_as_text(database, tmp_path):
    out = tmp_path / "it's a=[1,2] ${seed} \\${x} é"
    assert run_command("train", SHORT[0], "--db", database.path, "--out", out, *SHORT).status == 0
    assert list(tmp_path.iterdir()) == [out]


def test_a_sweep_over_a_users_own_preset(database, tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/mine.yaml").write_text("num_heads: 2\nencoder_num_layers: 0\n")
    words = ("--config-dir", tmp_path / "conf", "--multirun", "model=mine", "model.bias=true,false")
    result = run_command("train", "--db", database.path, "--out", tmp_path / "runs", *words, *SHORT)
    assert result.status == 0, result.stderr
    configs = [RetroModel.from_pretrained(tmp_path / "runs" / job).config for job in "01"]
    assert [(config.num_heads, config.bias) for config in configs] == [(2, True), (2, False)]


def preset(name):
    values = yaml.safe_load(run_command("train", f"model={name}", "--cfg", "job").stdout)
    settings = {k: v for k, v in values.items() if k not in ("db", "out", "init", "logger")}
    return RunConfig.from_dict(settings, {"vocab_size": 8192, "chunk_size": 64})


@pytest.mark.parametrize(
    "name",
    sorted({p.stem for p in ROOT.glob("conf/model/*")} - {"initial", "questions", "retrofit"}),
)
def test_every_preset_builds_with_the_size_that_is_documented(name):
    with torch.device("meta"):
        model = RetroModel(preset(name).model)
    millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    assert f"| `{name}` | {millions:,.1f}M |" in (ROOT / "docs/configuration.md").read_text()


def test_the_benchmark_preset_is_the_published_architecture():
    expected = RetroConfig(
        ffn_hidden_size=1024,
        rotary_size=32,
        sequence_length=1024,
        encoder_cross_attention_layers=[0],
    )
    assert preset("benchmark").model == expected


def test_a_corpus_cannot_steer_or_break_the_terminal(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("red \x1b[31m café", encoding="utf-8")
    run_command("prepare", tmp_path / "a.txt", "--out", tmp_path / "db", "--validation-fraction", 0)
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = run_python("-m", "retro", "db", "search", tmp_path / "db", "red")
    assert r"red \ufffd[31m caf\xe9" in result.stdout

"""The recipes of docs/extending.md, each applied to the one file that it names."""

import os
import re
import shlex
import shutil
import sys
import types

import pytest

import retro
from tests.helpers import ROOT, run_python

PAGE = (ROOT / "docs/extending.md").read_text()


def recipe(title):
    """The files that a section names, and its code blocks."""
    section = PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]
    files = set(re.findall(r"`((?:retro/[\w/]+|\w+)\.py)`", section))
    return files, re.findall(r"```\w+\n(.*?)```", section, flags=re.DOTALL)


@pytest.fixture
def extended(tmp_path, monkeypatch):
    """Appends a recipe's first block to a copy of the package, and returns its second."""

    def apply(title):
        for name in ("retro", "conf"):
            shutil.copytree(ROOT / name, tmp_path / name)
        (file,), (addition, use) = recipe(title)
        with (tmp_path / file).open("a") as source:
            source.write(f"\n\n{addition}")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        return use

    return apply


def test_a_retriever_trains_scores_and_serves(corpus, tmp_path, monkeypatch, capsys):
    import httpx2

    (file,), (source, use) = recipe("A retriever")
    assert len(source.splitlines()) < 40
    module = types.ModuleType(file.removesuffix(".py"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(source, vars(module))
    shutil.copytree(corpus, tmp_path / "my-documents")
    monkeypatch.chdir(tmp_path)
    exec(use, made := {})
    assert re.search(r"With real neighbours.*\.txt", capsys.readouterr().out, re.DOTALL)

    replies, prompt = [], (corpus / "00.txt").read_text()[:90]

    def ask(server):
        try:
            body = {"prompt": prompt, "max_tokens": 1, "temperature": 0}
            replies.append(httpx2.post(f"{server.url}/v1/completions", json=body, timeout=60))
        finally:
            server.stop()

    retro.serve(made["run"], made["db"], port=0, on_ready=ask)
    served = replies[0].json()["sources"][0]
    plain = retro.prepare("my-documents", "lexical-db", made["db"].tokenizer)
    (ours,), (lexical,) = (
        retro.Engine(made["run"], db).generate([prompt]) for db in (made["db"], plain)
    )
    assert [x["score"] for x in served] == pytest.approx([x.score for x in ours.sources[0]])
    assert ours.sources[0] != lexical.sources[0]


def test_a_cross_attention_runs_trains_and_scores(extended):
    further = """
overrides = {"cross_attention": "mean", "match_attention": False}
run = retro.train(db, "run", overrides={"model": overrides, "trainer.max_steps": 2})
scores = retro.evaluate(run, db)
assert scores.retrieval != scores.off
"""
    result = run_python("-c", extended("A cross-attention") + further)
    assert result.status == 0, result.stderr


def test_a_family_agrees_with_transformers(extended):
    _, (_, use) = recipe("A model family")
    with pytest.raises(retro.RetroError, match="arcee"):
        exec(use, {})
    result = run_python("-c", extended("A model family"))
    assert result.status == 0, result.stderr


def test_a_back_end_is_checked_and_trains(extended, database, tmp_path):
    lines = extended("A back end").splitlines()
    (tmp_path / "db").symlink_to(database.path)
    results = []
    for setting, _, *words in map(shlex.split, lines):
        name, value = setting.split("=")
        results.append(run_python("-m", "retro", *words, env=os.environ | {name: value}))
    assert [result.status for result in results] == [0, 0], results
    assert "ErfBackend" in results[0].stdout

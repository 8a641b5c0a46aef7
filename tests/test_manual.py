"""The wheel, and the README's commands and code, from outside the checkout."""

import json
import re
import shlex
import shutil
import zipfile

import pytest

from retro import RetroConfig
from retro.cli.parser import parse
from retro.compat import nemo
from tests.helpers import ROOT, SMALL_RUN, run_command, run_python

README = (ROOT / "README.md").read_text()
SHORT = (*SMALL_RUN, "trainer.max_steps=4")


def blocks(language, page=README):
    return re.findall(rf"```{language}\n(.*?)```", page, flags=re.DOTALL)


def test_a_wheel_runs_the_quickstart(corpus, tmp_path, monkeypatch):
    assert (
        run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT).status == 0
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.chdir(tmp_path)
    assert str(tmp_path) in run_python("-c", "import retro; print(retro.__file__)").stdout

    report = run_python(
        "-m", "retro", "quickstart", corpus, "--out", "out", *SHORT, "--json"
    ).json()
    assert json.loads((tmp_path / "out/report.json").read_text()) == report
    assert report["seconds"].keys() == {"prepare", "retro", "baseline", "eval", "generate"}
    assert f"{report['baseline']['perplexity']:.2f}" in (tmp_path / "out/report.html").read_text()
    for run, condition in (("retro", "retrieval"), ("baseline", "baseline")):
        scores = run_command("eval", f"out/{run}", "--db", "out/db", "--json").json()
        assert scores["retrieval"] == pytest.approx(report[condition], rel=1e-3)
    retro, baseline = (
        json.loads((tmp_path / f"out/{run}/run.json").read_text()) for run in ("retro", "baseline")
    )
    assert {key for key in retro if retro[key] != baseline[key]} == {"model.cross_attention_layers"}


def test_the_readme_runs(corpus, tmp_path, monkeypatch, capsys):
    shutil.copytree(corpus, tmp_path / "my-documents")
    monkeypatch.chdir(tmp_path)
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("retro ")]
    assert {"prepare", "train", "eval", "generate"} <= {words[0] for words in commands}
    for words in commands:
        if words[0] != "quickstart":  # run above
            result = run_command(*words, *(SHORT if words[0] == "train" else ()))
            assert result.status == 0, result.stderr
    (code,) = blocks("python")
    exec(code, {})
    assert ".txt" in capsys.readouterr().out


def test_the_nemo_page_runs_and_names_every_import(capsys):
    page = (ROOT / "docs/nemo.md").read_text()
    (code,) = blocks("python", page)
    exec(code, {})
    assert "[2, 128]" in capsys.readouterr().out
    assert [name for name in nemo.__all__ if f"`{name}`" not in page] == []
    for line in filter(None, "".join(blocks("sh", page)).splitlines()):
        assert parse(shlex.split(line, comments=True)[1:]).handler


def test_every_model_field_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in vars(RetroConfig()) if f"`{name}`" not in page] == []


def test_the_parallelism_page_shows_what_its_commands_print(capsys):
    page = (ROOT / "docs/parallelism.md").read_text()
    (command,), (printed,), (code,) = (blocks(kind, page) for kind in ("sh", "text", "python"))
    words = shlex.split(command)[1:]
    assert run_command(*words).stdout == printed
    unsplit = [word for word in words if not word.startswith("parallel.")]
    rows = re.findall(r"^\| `(parallel\.\w+=.*)` \|.* ([\d.]+) \|$", page, flags=re.MULTILINE)
    assert len(rows) == 4
    for overrides, total in rows:
        plan = run_command(*unsplit, *overrides.split(), "--json").json()
        assert f"{plan['memory']['total'] / 2**30:.1f}" == total
    exec(code, {})
    assert "[2, 1024, 4, 64]" in capsys.readouterr().out

"""The wheel, and the README's commands and code, from outside the checkout."""

import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

import retro
from examples import compare
from retro import Database, RetroConfig, SamplingParams
from retro.cli.parser import make_parser
from retro.compat import colossalai, nemo, neox
from tests.helpers import ROOT, SMALL_RUN, run_command, run_python
from tests.server.servers import serving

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
    for shipped in ("server/page/index.html", "ops/backends/cpu/source/kernels.cpp"):
        assert (tmp_path / "site/retro" / shipped).is_file()
    for source in (ROOT / "retro/retrieval").rglob("kernels.py"):
        # Numba's cache, which it trusts by the source's time, saves compiling the same code again.
        shipped = tmp_path / "site" / source.relative_to(ROOT)
        shutil.copystat(source, shipped)
        (cache := shipped.with_name("__pycache__")).mkdir()
        for compiled in source.parent.glob("__pycache__/*.nb[ic]"):
            shutil.copy(compiled, cache)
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
    ours, baseline = (
        json.loads((tmp_path / f"out/{run}/run.json").read_text())["settings"]
        for run in ("retro", "baseline")
    )
    assert {key for key in ours if ours[key] != baseline[key]} == {
        "model.cross_attention_layers",
        "model.suffix_head",
    }


@pytest.fixture
def run_page(corpus, llama, tmp_path, monkeypatch):
    """Runs a page's commands briefly and then its code, with a tiny model for the published one."""
    shutil.copytree(corpus, tmp_path / "my-documents")
    shutil.copytree(llama, tmp_path / "HuggingFaceTB/SmolLM2-135M")
    shutil.copytree(llama, tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    (tmp_path / "new-documents").mkdir()
    (tmp_path / "new-documents/new.txt").write_text("Something that the corpus lacks.")
    monkeypatch.chdir(tmp_path)

    def run(page):
        lines = [line for block in blocks("sh", page) for line in block.splitlines()]
        commands = [shlex.split(x, comments=True)[1:] for x in lines if x.startswith("retro ")]
        assert "prepare" in {x[0] for x in commands}
        for words in commands:
            if words[0] == "retrofit" or "--init" in words:
                words.append("trainer.max_steps=2")
            elif words[0] == "train":
                words += SHORT
            elif words[0] == "ask":
                words += ["--max-new-tokens", "4"]
            if words[0] == "serve":  # run below
                assert make_parser().parse_args(words).handler
            elif words[0] != "quickstart":  # run above
                result = run_command(*words)
                assert result.status == 0, result.stderr
        (code,) = blocks("python", page)
        exec(code.replace('"optimizer.lr": 2e-3', '"trainer.max_steps": 4'), {})

    return run


@pytest.fixture
def in_a_project(corpus, tmp_path, monkeypatch):
    shutil.copytree(corpus, tmp_path / "my-documents")
    monkeypatch.chdir(tmp_path)


def test_the_python_reference_runs_and_names_all_that_is_public(in_a_project, capsys):
    page = (ROOT / "docs/python.md").read_text()
    for code in blocks("python", page):
        exec(code, {})
    assert re.search(r"\.txt.*Parameters: 1,.*torch.Size", capsys.readouterr().out, re.DOTALL)
    assert [name for name in retro.__all__ if not re.search(rf"`{name}[`(]", page)] == []
    for function in (retro.prepare, retro.train, retro.retrofit, retro.evaluate, retro.serve):
        named = inspect.signature(function).parameters.keys() - {"reading", "options"}
        assert [name for name in named if not re.search(rf"\b{name}\b", page)] == []


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
                assert anchor in anchors, (page.name, name, anchor)


def test_the_attention_example_plots_without_a_subprocess(tmp_path, monkeypatch, capsys):
    from examples import attention

    words = ["attention.py", str(tmp_path), "--documents", "6", "--steps", "2"]
    monkeypatch.setattr(sys, "argv", words)
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda *a, **k: pytest.fail(f"started {a}"))
    attention.main()
    assert "With real neighbours" in capsys.readouterr().out
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")


def test_the_page_on_sharing_runs(run_page, capsys):
    run_page((ROOT / "docs/sharing.md").read_text())
    assert "llama {'cross-attention': " in capsys.readouterr().out


def test_the_pretraining_page_runs(run_page, capsys):
    run_page((ROOT / "docs/pretraining.md").read_text())
    assert re.search(r"db \d.*\nnew-documents \d", capsys.readouterr().out)


def test_the_readme_runs(run_page, capsys):
    run_page(README)
    assert ".txt" in capsys.readouterr().out


def test_the_pretrained_page_runs(run_page, tmp_path, capsys):
    page = (ROOT / "docs/pretrained.md").read_text()
    (tmp_path / "pairs.jsonl").write_text(*blocks("json", page))
    run_page(page)
    assert "['context 1'" in capsys.readouterr().out


def test_the_answers_page_runs(run_page, tmp_path, capsys):
    page = (ROOT / "docs/answers.md").read_text()
    (tmp_path / "my-documents/library.txt").write_text("The library opens at nine.")
    (tmp_path / "questions.jsonl").write_text(*blocks("json", page))
    run_page(page)
    assert "['library.txt']" in capsys.readouterr().out


def test_the_databases_page_runs(run_page, corpus, tmp_path, capsys):
    (tmp_path / "test-set.jsonl").write_text(json.dumps({"text": (corpus / "00.txt").read_text()}))
    run_page((ROOT / "docs/databases.md").read_text())
    assert "opening-hours" in capsys.readouterr().out
    whole, clean = (Database.open(name).info()["documents"] for name in ("db", "clean-db"))
    assert clean == whole - 1


def test_the_evaluation_page_runs(run_page, capsys):
    run_page((ROOT / "docs/evaluation.md").read_text())
    assert re.match(r"\[\(-\d+\.\d+, False\)\]", capsys.readouterr().out)


def test_the_serving_page_runs(trained, database, tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/serving.md").read_text()
    (tmp_path / "run").symlink_to(trained)
    (tmp_path / "db").symlink_to(database.path)
    monkeypatch.chdir(tmp_path)
    (command,), (client, engine) = blocks("sh", page), blocks("python", page)
    arguments = make_parser().parse_args(shlex.split(command)[1:])
    with serving(arguments.model, arguments.db) as url:
        exec(client.replace("http://127.0.0.1:8000", url), {})
    assert ".txt" in capsys.readouterr().out
    exec(engine, {})
    assert re.match("length|stop", capsys.readouterr().out)
    names = [*vars(SamplingParams()), *colossalai.__all__]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_retrofit_example_ends_with_sources(llama, corpus, tmp_path):
    # The script runs as it is. Its commands are noted, and run here, where PyTorch is loaded.
    (tmp_path / "retro").write_text('#!/bin/sh\nprintf "%s\\0" "$@"; echo\n')
    (tmp_path / "retro").chmod(0o755)
    script = ROOT / "examples/retrofit.sh", llama, corpus, tmp_path / "my out", "-abc def"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    noted = subprocess.check_output([*script, "trainer.max_steps=2"], env=environment, text=True)
    results = [run_command(*line.split("\0")[:-1]) for line in noted.splitlines()]
    assert [result.status for result in results] == [0, 0, 0], results
    assert re.match(r"-abc def.*Sources:\n  chunk 1: \d\d.txt", results[-1].stdout, flags=re.DOTALL)


def test_the_comparison_example_tabulates_its_runs(corpus, tmp_path, monkeypatch, capsys):
    options = "--seeds", "1", "--minutes", "0.01", "--plain-lr", "1e-9,3e-3"
    monkeypatch.setattr(sys, "argv", ["compare.py", str(tmp_path), str(corpus), *options, *SHORT])
    compare.main()
    printed = capsys.readouterr().out
    tokens = json.loads((tmp_path / "seed-0/report.json").read_text())["baseline"]["perplexity"]
    still, best = map(float, re.findall(r"to a perplexity of ([\d.]+)\.$", printed, re.MULTILINE))
    assert best < still
    assert f"| Perplexity: the plain model | {tokens:.2f} | {best:.2f} |" in printed


def test_the_nemo_page_runs_and_names_every_import(capsys):
    page = (ROOT / "docs/nemo.md").read_text()
    (code,) = blocks("python", page)
    exec(code, {})
    assert "[2, 128]" in capsys.readouterr().out
    assert [name for name in nemo.__all__ if f"`{name}`" not in page] == []
    for line in filter(None, "".join(blocks("sh", page)).splitlines()):
        assert make_parser().parse_args(shlex.split(line, comments=True)[1:]).handler


def test_the_kernels_page_runs_and_names_every_import():
    page = (ROOT / "docs/kernels.md").read_text()
    (command, _), (code,) = blocks("sh", page), blocks("python", page)
    assert run_command(*shlex.split(command, comments=True)[1:]).status == 0
    exec(code, {})
    assert [name for name in neox.__all__ if f"neox.{name}" not in code] == []


def test_every_model_field_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in vars(RetroConfig()) if f"`{name}`" not in page] == []


def test_the_parallelism_page_shows_what_its_commands_print(capsys):
    page = (ROOT / "docs/parallelism.md").read_text()
    (command,), (printed,), (code,) = (blocks(kind, page) for kind in ("sh", "text", "python"))
    words = shlex.split(command)[1:]
    assert run_command(*words).stdout == printed
    unsplit = [word for word in words[:-2] if not word.startswith("parallel.")]
    unsplit += ["trainer.accelerator=gpu", "trainer.num_nodes=8"]
    rows = re.findall(r"^\| `(parallel\.\w+=.*)` \|.* ([\d.]+) \|$", page, flags=re.MULTILINE)
    assert len(rows) == 4
    for overrides, total in rows:
        plan = run_command(*unsplit, *overrides.split(), "--json").json()
        assert f"{plan['memory']['total'] / 2**30:.1f}" == total
    exec(code, {})
    assert "[2, 1024, 4, 64]" in capsys.readouterr().out

"""`retro doctor`, and through it the building of the kernels."""

import platform

import pytest

from retro.ops import checks
from tests.helpers import ROOT, run_command, run_python


def kernels_in(report):
    assert all(x["passed"] for x in report["operations"])
    return {x["operation"]: x["kernel"] for x in report["operations"]}


def doctor_in_a_new_process(*words):
    return run_python("-m", "retro", "doctor", "--json", *words)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_the_kernels_named_are_those_that_run(precision, monkeypatch):
    from retro.ops.cpu import kernels

    called, call, named = [], kernels.call, {}
    monkeypatch.setattr(kernels, "call", lambda *words: (called.append(1), call(*words)))
    difference = checks._difference

    def observing(*arguments):
        called.clear()
        result = difference(*arguments)
        named[len(named)] = bool(called)
        return result

    monkeypatch.setattr(checks, "_difference", observing)
    report = run_command("doctor", "--json", "--precision", precision).json()
    assert report["precision"] == precision
    assert [x == "C++" for x in kernels_in(report).values()] == list(named.values())


def test_a_wrong_kernel_fails(monkeypatch):
    monkeypatch.setattr(checks, "rotate", lambda x, rotation: 1 * x)
    result = run_command("doctor")
    assert result.status == 2
    assert result.stdout.count("FAILED") == 1
    assert "wrong results from rotary;" in result.stderr


def test_without_a_compiler_it_says_so_once(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    result = doctor_in_a_new_process()
    assert set(kernels_in(result.json()).values()) == {"PyTorch"}
    assert len(result.stderr.splitlines()) == 1
    assert "Install g++" in result.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_narrower_processors_build_once_and_agree(flag, monkeypatch, tmp_path):
    compiler = tmp_path / "my compiler"
    compiler.write_text(f'#!/bin/sh\necho >> "$0.log"\nexec c++ "$@" {flag}\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", f"'{compiler}'")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tests = "tests/ops/test_fused.py", "tests/ops/test_cpu_kernels.py"
    result = run_python("-m", "pytest", "-q", *tests, cwd=ROOT)
    assert result.status == 0, result.stdout
    assert run_python("-c", "from retro.ops.cpu.build import library; assert library()").status == 0
    assert (tmp_path / "my compiler.log").read_text() == "\n"
    assert len(list((tmp_path / "retro").iterdir())) == 1

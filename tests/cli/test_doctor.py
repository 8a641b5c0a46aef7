"""`retro doctor`, and through it the building of the kernels."""

import json
import platform
from pathlib import Path
from unittest import mock

import pytest
import torch

from retro import Engine, RetroError
from retro.ops import backends
from retro.ops.backends import Backend, CpuBackend, backend_for, checks, register_backend
from retro.ops.backends.base import ACTIVATIONS
from retro.ops.backends.cpu import build, kernels
from retro.ops.hardware import dtype_for
from tests.helpers import AIDS, ROOT, random_inputs, run_command, run_python
from tests.inference.engines import GREEDY, model_for


def kernels_in(report):
    assert all(x["passed"] for x in report["operations"])
    return {(x["operation"], x["use"]): x["kernel"] for x in report["operations"]}


def doctor_in_a_new_process(*args):
    return run_python("-m", "retro", "doctor", "--json", *args)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def called(monkeypatch):
    names, call = set(), kernels.call
    monkeypatch.setattr(kernels, "call", lambda name, *args: (names.add(name), call(name, *args)))
    return names


@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_every_kernel_that_a_model_uses_is_checked(precision, database, called, monkeypatch):
    model = model_for(database, **AIDS).to(dtype_for(precision, torch.device("cpu"))).train()
    tokens, neighbors = random_inputs(model.config, batch=4, length=23)
    model(tokens, neighbors, tokens, return_logits=False).loss.backward()
    Engine(model, database).generate(["abc def ghij abc de fgh"], GREEDY)
    used = set(called)
    assert {"attention_backward", "paged_attention", "norm"} <= used
    report = run_command("doctor", "--json", "--precision", precision).json()
    assert report["precision"] == precision
    assert kernels_in(report)["norm", "decoding"] == kernels_in(report)["norm", "training"] == "C++"

    call = kernels.call
    for broken in used:

        def spoiling(name, *args, broken=broken):
            tensors = [x for x in args if torch.is_tensor(x) and x.is_floating_point()]
            call(name, *args)
            if name == broken:  # a result comes last
                tensors[-1].data.mul_(2)

        monkeypatch.setattr(kernels, "call", spoiling)
        result = run_command("doctor", "--precision", precision)
        assert (result.status, "FAILED" in result.stdout) == (2, True), broken
        assert "wrong results from " in result.stderr


@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_plain_pytorch_passes_too(precision, monkeypatch):
    monkeypatch.setattr("retro.ops.backends.backend_name", lambda device_type: "reference")
    monkeypatch.setattr("retro.cli.doctor.backend_name", lambda device_type: "reference")
    report = run_command("doctor", "--json", "--precision", precision).json()
    assert set(kernels_in(report).values()) == {"PyTorch"}


@pytest.fixture
def select(monkeypatch):
    """Return a function that registers a back end and selects it, for this test only."""
    monkeypatch.setattr(backends, "_CHOICES", list(backends._CHOICES))

    def register_and_select(backend):
        register_backend("mine", backend)
        monkeypatch.setenv("RETRO_KERNELS", "mine")
        backends.backend_name.cache_clear()

    with mock.patch.dict(backends.BACKENDS):
        yield register_and_select
    backends.backend_name.cache_clear()


def failures_in(result):
    report = json.loads(result.stdout)
    return {(x["operation"], x["kernel"]) for x in report["operations"] if not x["passed"]}


@pytest.mark.parametrize(("base", "kernel"), [(Backend, "PyTorch"), (CpuBackend, "C++")])
def test_a_registered_back_end_is_used_and_named(base, kernel, select):
    class Mine(base):
        def activate(self, kind, x, up=None):
            return Backend.activate(self, kind, x, up)

    select(mine := Mine())
    assert backend_for(torch.ones(1), training=False) is mine
    assert backends.backend_name("cuda") == {Backend: "mine", CpuBackend: "cuda"}[base]
    found = kernels_in(run_command("doctor", "--json").json())
    assert (found["activation", "training"], found["norm", "training"]) == ("Mine", kernel)


ABOUT_THE_BACK_END = {"supports_device", "loss_rows", "kernel_name", "compiles_well"}
OPERATIONS = [
    name
    for name, x in vars(Backend).items()
    if callable(x) and not name.startswith("_") and name not in ABOUT_THE_BACK_END
]


@pytest.mark.parametrize("method", OPERATIONS)
def test_a_wrong_override_of_any_operation_fails(method, select):
    def wrong(self, *args, **options):
        result = getattr(Backend, method)(self, *args, **options)
        if torch.is_tensor(result):
            return 1.01 * result
        return [1.01 * x for x in result]

    select(type("Wrong", (Backend,), {method: wrong})())
    result = run_command("doctor", "--json", "--precision", "32")
    assert result.status == 2
    assert "Wrong" in {kernel for _, kernel in failures_in(result)}


@pytest.mark.parametrize("wrong_kind", ACTIVATIONS)
def test_a_wrong_gradient_of_one_gated_activation_fails(wrong_kind):
    class Wrong(Backend):
        def activate(self, kind, x, up=None):
            if kind == wrong_kind and up is not None:
                up = 2 * up - up.detach()
            return super().activate(kind, x, up)

    def passes(use):
        cpu = torch.device("cpu")
        return checks.check_operation(Wrong(), "activation", use, cpu, torch.float32).passed

    assert (passes("decoding"), passes("training")) == (True, False)


def test_mistakes_in_registering_and_selecting_are_named(select, monkeypatch):
    select(Backend())
    for name, backend, message in (
        ("mine", Backend(), "is taken"),
        ("cpu", Backend(), "is taken"),
        ("auto", Backend(), "is taken"),
        ("My kernels", Backend(), "use lower-case letters"),
        ("other", Backend, "give an instance"),
    ):
        with pytest.raises(RetroError, match=message):
            register_backend(name, backend)
    monkeypatch.setenv("RETRO_KERNELS", "yours")
    result = run_command("doctor")
    assert result.status == 2
    assert "RETRO_KERNELS is 'yours'; use one of auto, reference, triton, mine" in result.stderr


def test_without_a_compiler_it_says_so_once(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    result = doctor_in_a_new_process()
    assert set(kernels_in(result.json()).values()) == {"PyTorch"}
    assert len(result.stderr.splitlines()) == 1
    assert "Install g++" in result.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
@pytest.mark.parametrize(("flag", "feature"), [("-mno-avx512f", "avx512_f"), ("-mno-avx", "avx2")])
def test_narrower_processors_build_once_and_agree(flag, feature, monkeypatch, tmp_path):
    if not torch.cpu.get_capabilities()[feature]:
        pytest.skip("this processor's own build is that narrow")
    compiler = tmp_path / "my compiler"
    compiler.write_text(f'#!/bin/sh\necho >> "$0.log"\nexec c++ "$@" {flag}\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", f"'{compiler}'")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tests = "tests/ops/test_fused.py", "tests/ops/test_cpu_kernels.py"
    result = run_python("-m", "pytest", "-q", *tests, cwd=ROOT)
    assert result.status == 0, result.stdout
    assert (
        run_python(
            "-c", "from retro.ops.backends.cpu.build import library; assert library()"
        ).status
        == 0
    )
    assert (tmp_path / "my compiler.log").read_text() == "\n"
    assert len(list((tmp_path / "retro").iterdir())) == 1


def test_a_build_that_was_cut_short_is_made_again(monkeypatch, tmp_path):
    compiler = tmp_path / "copier"  # which is quicker than compiling
    (tmp_path / "whole.so").write_bytes(whole := Path(build._load()._name).read_bytes())
    compiler.write_text(f'#!/bin/sh\nfor last; do :; done\ncp {tmp_path}/whole.so "$last"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    build._load()
    (kept,) = (tmp_path / "retro").iterdir()
    kept.unlink()  # this process has it mapped
    kept.write_bytes(whole[: len(whole) // 2])
    build._load()
    assert kept.read_bytes() == whole

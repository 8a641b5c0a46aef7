"""The Triton kernels: their values in the interpreter or on a GPU, and their code for an H100."""

import inspect
import json
import os
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

from retro.ops.backends.cuda import windows
from retro.ops.backends.fused import Kernels
from tests.helpers import ROOT, needs_cuda, run_python

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from retro.ops.backends.cuda import kernels  # noqa: E402

KERNELS = {f"_{name}" for name in kernels.__all__} - {"_window_attention_backward"}
KERNELS |= {"_window_attention_query_backward", "_window_attention_key_backward", "_merge_splits"}
ON_CUDA = f"skipif(reason='{needs_cuda.kwargs['reason']}')"
LEAST_SHARED_MEMORY = 99 * 1024  # of any card from Ampere on
INTERPRETED_TESTS = (
    "tests/ops/test_fused.py",
    "tests/ops/test_fused_attention.py",
    "tests/model/test_devices.py::test_a_model_on_its_devices_kernels_equals_the_reference",
)

# Triton decides whether to interpret as it is imported, so the tests need a process of their own.
RUN_FUSED_TESTS = """
import json, sys
import pytest
from triton.runtime import KernelInterface

launched, outcomes, launcher = set(), set(), KernelInterface.__getitem__

def noting_launcher(kernel, grid):
    launched.add(kernel.fn.__name__)
    return launcher(kernel, grid)

class Outcomes:
    def pytest_runtest_logreport(self, report):
        outcomes.add(report.outcome)

KernelInterface.__getitem__ = noting_launcher
status = pytest.main(["-q", *sys.argv[1:]], [Outcomes()])
print(json.dumps([sorted(launched), sorted(outcomes)]))
sys.exit(status)
"""


def test_the_functions_are_those_of_the_protocol():
    methods = {name: x for name, x in vars(Kernels).items() if not name.startswith("_")}
    assert len(methods) == 7
    for name, method in methods.items():
        assert inspect.signature(getattr(kernels, name)) == inspect.signature(
            method.__get__(kernels)
        )


def test_the_kernels_equal_the_references_in_the_interpreter():
    environment = os.environ | {"RETRO_KERNELS": "triton", "TRITON_INTERPRET": "1"}
    argv = ("-c", RUN_FUSED_TESTS, *INTERPRETED_TESTS, "-m", f"not {ON_CUDA}")
    result = run_python(*argv, cwd=ROOT, env=environment)
    assert result.status == 0, result.stdout + result.stderr
    launched, outcomes = json.loads(result.stdout.splitlines()[-1])
    assert outcomes == ["passed"], result.stdout
    assert set(launched) >= KERNELS


@pytest.fixture
def compiled(monkeypatch):
    """Make each launch compile for an H100 without running, and collect the compiled kernels."""
    found = []
    h100 = SimpleNamespace(
        get_current_device=lambda: "absent",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )

    def compiler(kernel, grid):
        return lambda *args, **kwargs: found.append(kernel.warmup(*args, grid=grid, **kwargs))

    monkeypatch.setattr(triton.runtime.driver, "_active", h100)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", compiler)
    return found


def launch_every_kernel(dtype, length, masked):
    """Triton specialises on each flag, and on sizes and strides of 1 or multiples of 16."""
    x, table = torch.zeros(2, 3, 4, length, dtype=dtype), torch.zeros(1, 3, length // 4 * 2)
    mask = torch.zeros(length, dtype=torch.bool).expand(x.shape) if masked else None
    kernels.softmax(x, 0.5, mask, causal=masked)
    kernels.softmax_backward(x, x, 0.5)
    kernels.rotate(x, table, table, backward=masked)
    kernels.logsumexp(x[0, 0])
    kernels.logsumexp_backward(x[0, 0], torch.zeros(4), torch.zeros(4))
    indexes, cache = torch.zeros(3, 3, dtype=torch.int64), x[:, :, :2]
    options = (0.5, 4096, 50.0) if masked else (0.5,)
    for documents in (indexes, indexes.repeat(1, 999)):
        kernels.paged_attention(x[0], cache, cache, indexes, documents, *indexes[:2], *options)
    kernels.sample(x.flatten(1), torch.zeros(2, 3), indexes[0])
    launch_window_attention("biased" if masked else "encoder", dtype, 1 + length, length)


def launch_window_attention(kind, dtype, tokens, size):
    query, key, value = (torch.zeros(2, tokens, heads, size, dtype=dtype) for heads in (4, 2, 2))
    by_length, by_key = torch.zeros(2, tokens, 4, 9), torch.zeros(2, 4, tokens)
    mask, match = torch.ones(2, tokens).bool(), torch.zeros(2, tokens, tokens, dtype=torch.uint8)
    inputs = {
        "encoder": (query, key, value.requires_grad_(), None, None, mask, None),
        "biased": (query, key, value, by_length, None, mask, match),
        "match": (None, None, value, by_length, by_key, None, match),
    }[kind]
    windows.attention(*inputs, 0.5)[0].sum().backward()


@pytest.mark.parametrize(
    ("dtype", "length", "masked"),
    [(torch.float32, 1, True), (torch.bfloat16, 128, False), (torch.float16, 37, True)],
    ids=["fp32", "bf16", "fp16"],
)
def test_every_kernel_compiles_for_an_h100(compiled, dtype, length, masked):
    launch_every_kernel(dtype, length, masked)
    assert {kernel.name for kernel in compiled} == KERNELS
    check_code(compiled)


@pytest.mark.parametrize(("kind", "size"), [("encoder", 64), ("biased", 64), ("match", 32)])
def test_the_presets_window_attention_fits_in_the_registers(compiled, kind, size, tmp_path):
    launch_window_attention(kind, torch.bfloat16, 128, size)
    assert len(compiled) == 3
    check_code(compiled)
    for kernel in compiled:
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        argv = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
        assert re.search(r"STACK:0 .*LOCAL:0 ", subprocess.check_output(argv, text=True))


def check_code(compiled):
    for kernel in compiled:
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert ".target sm_90" in kernel.asm["ptx"]
        assert f".entry {kernel.name}(" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= LEAST_SHARED_MEMORY
        # No sum is taken in half precision, and no offset in 32 bits.
        assert not re.search(r"arith\.addf .*[ x]b?f16\b", kernel.asm["ttir"])
        assert not re.search(r"tt\.addptr .*[ x]i32\b", kernel.asm["ttir"])


def test_inputs_without_rows_launch_nothing(compiled):
    x, table = torch.zeros(0, 3, 2, 4), torch.zeros(1, 3, 4)
    assert kernels.softmax(x, 1.0, None, causal=True).shape == x.shape
    assert kernels.softmax_backward(x, x, 1.0).shape == x.shape
    assert kernels.rotate(x, table, table, backward=False).shape == x.shape
    logits, query, indexes = x[:, 0, 0], x[:, 0], torch.zeros(0, 3, dtype=torch.int64)
    assert kernels.logsumexp(logits).shape == (0,)
    kernels.logsumexp_backward(logits, logits[:, 0], logits[:, 0])
    attended = kernels.paged_attention(
        query, x, x, indexes, indexes, indexes[:, 0], indexes[:, 0], 1
    )
    assert attended.shape == query.shape
    assert compiled == []

"""The Triton kernels: their values in the interpreter or on a GPU, and their code for an H100."""

import inspect
import json
import os
import re
from types import SimpleNamespace

import pytest
import torch

from retro.ops.kernels import Kernels
from tests.helpers import ROOT, needs_cuda, run_python

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from retro.ops.backends.cuda import kernels  # noqa: E402

KERNELS = {f"_{name}" for name in kernels.__all__ if name != "NAME"}
ON_CUDA = f"skipif(reason='{needs_cuda.kwargs['reason']}')"
H100_SHARED_MEMORY = 227 * 1024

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
status = pytest.main(["tests/ops/test_fused.py", "-q", "-m", sys.argv[1]], [Outcomes()])
print(json.dumps([sorted(launched), sorted(outcomes)]))
sys.exit(status)
"""


def check_fused_tests(selection, **variables):
    environment = os.environ | {"RETRO_KERNELS": "triton"} | variables
    result = run_python("-c", RUN_FUSED_TESTS, selection, cwd=ROOT, env=environment)
    assert result.status == 0, result.stdout + result.stderr
    launched, outcomes = json.loads(result.stdout.splitlines()[-1])
    assert outcomes == ["passed"], result.stdout
    assert set(launched) >= KERNELS


def test_the_functions_are_those_of_the_protocol():
    methods = {name: x for name, x in vars(Kernels).items() if not name.startswith("_")}
    assert {*methods, "NAME"} == {*kernels.__all__}
    for name, method in methods.items():
        assert inspect.signature(getattr(kernels, name)) == inspect.signature(
            method.__get__(kernels)
        )


def test_the_kernels_equal_the_references_in_the_interpreter():
    check_fused_tests(f"not {ON_CUDA}", TRITON_INTERPRET="1")


@needs_cuda
def test_the_kernels_equal_the_references_on_cuda():
    check_fused_tests(ON_CUDA, TRITON_INTERPRET="0")


@pytest.fixture
def compiled(monkeypatch):
    """What launches would have run on an H100. They compile as usual, and stop there."""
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
    """Triton compiles apart for each flag, and for sizes and strides of 1 or multiples of 16."""
    x, table = torch.zeros(2, 3, 4, length, dtype=dtype), torch.zeros(1, 3, length // 4 * 2)
    forbidden = torch.zeros(length, dtype=torch.bool).expand(x.shape) if masked else None
    kernels.softmax(x, 0.5, forbidden, causal=masked)
    kernels.softmax_backward(x, x, 0.5)
    kernels.rotate(x, table, table, backward=masked)
    kernels.log_sum_exp(x[0, 0])
    kernels.log_sum_exp_backward(x[0, 0], torch.zeros(4), torch.zeros(4))
    indexes, cache = torch.zeros(3, 3, dtype=torch.int64), x[:, :, :2]
    kernels.paged_attention(x[0], cache, cache, indexes, indexes, indexes[0], indexes[0])


@pytest.mark.parametrize(
    ("dtype", "length", "masked"),
    [(torch.float32, 1, True), (torch.bfloat16, 128, False), (torch.float16, 37, True)],
    ids=["fp32", "bf16", "fp16"],
)
def test_every_kernel_compiles_for_an_h100(compiled, dtype, length, masked):
    launch_every_kernel(dtype, length, masked)
    assert {kernel.name for kernel in compiled} == KERNELS
    for kernel in compiled:
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert ".target sm_90" in kernel.asm["ptx"]
        assert f".entry {kernel.name}(" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= H100_SHARED_MEMORY
        # No sum is taken in half precision, and no offset in 32 bits.
        assert not re.search(r"arith\.addf .*[ x]b?f16\b", kernel.asm["ttir"])
        assert not re.search(r"tt\.addptr .*[ x]i32\b", kernel.asm["ttir"])


def test_inputs_without_rows_launch_nothing(compiled):
    x, table = torch.zeros(0, 3, 2, 4), torch.zeros(1, 3, 4)
    assert kernels.softmax(x, 1.0, None, causal=True).shape == x.shape
    assert kernels.softmax_backward(x, x, 1.0).shape == x.shape
    assert kernels.rotate(x, table, table, backward=False).shape == x.shape
    logits, query, indexes = x[:, 0, 0], x[:, 0], torch.zeros(0, 3, dtype=torch.int64)
    assert kernels.log_sum_exp(logits).shape == (0,)
    kernels.log_sum_exp_backward(logits, logits[:, 0], logits[:, 0])
    attended = kernels.paged_attention(query, x, x, indexes, indexes, indexes[:, 0], indexes[:, 0])
    assert attended.shape == query.shape
    assert compiled == []

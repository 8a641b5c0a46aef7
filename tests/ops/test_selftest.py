"""The checks on first use. The CPU plays a card that runs neither Triton nor flash attention."""

import logging
from unittest import mock

import pytest
import torch

from retro.ops import backends
from retro.ops.backends.cuda import selftest
from retro.storage import cache_folder
from tests.helpers import AIDS, awkward_inputs, gradients, lively_model, needs_cuda, run_command

CARD, DTYPE = torch.device("cpu"), torch.bfloat16
# Python runs this at start-up. The softmax ends the process, and the norm is silently wrong.
SABOTAGE = """
import os
from retro.ops.backends.cuda.backend import CudaBackend
norm = CudaBackend.norm
CudaBackend.softmax = lambda *arguments, **options: os._exit(3)
CudaBackend.norm = lambda *arguments, **options: 1.5 * norm(*arguments, **options)
"""


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Pretend that the CPU is a new card, and return the mock that gives its name."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_name", name := mock.Mock(return_value="A"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    selftest._failed.cache_clear()
    yield name
    selftest._failed.cache_clear()


@pytest.fixture
def warned(monkeypatch):
    records = []
    monkeypatch.setattr(selftest.log, "handle", records.append)
    return lambda: [x.getMessage() for x in records if x.levelno == logging.WARNING]


def step_on(backend, monkeypatch):
    monkeypatch.setattr(backends, "backend_name", lambda device_type: backend)
    model = lively_model(**AIDS, num_heads=2).to(DTYPE).train()
    loss = model(*awkward_inputs(model.config), return_logits=False).loss
    return loss, gradients(loss, model)


def test_a_step_falls_back_with_one_warning_and_the_outcome_is_remembered(
    card, warned, monkeypatch
):
    monkeypatch.setattr(selftest, "run_selftest", checks := mock.Mock(wraps=selftest.run_selftest))
    found, expected = step_on("cuda", monkeypatch), step_on("reference", monkeypatch)
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.05)
    (warning,) = warned()
    assert all(x in warning for x in ("causal attention", "masked attention", "retro doctor"))

    def checks_after_a_restart():
        selftest._failed.cache_clear()
        selftest.has_passed("rotary", CARD, DTYPE)
        return checks.call_count

    assert checks_after_a_restart() == 1
    checks.return_value = []
    card.return_value = "B"
    assert checks_after_a_restart() == 2
    card.return_value = "A"
    with mock.patch.object(torch, "__version__", "3.0"):
        assert checks_after_a_restart() == 3
    assert checks_after_a_restart() == 3
    (record,) = cache_folder().glob("gpu-*.json")
    record.write_text(record.read_text()[:50])
    assert checks_after_a_restart() == 4


def test_a_crash_or_a_wrong_result_fails_only_its_own_check(card, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.syspath_prepend(tmp_path)
    checks = {x.operation: x for x in selftest.run_selftest(CARD, DTYPE)}
    assert (checks["softmax"].passed, checks["softmax"].error) == (False, "it ended with status 3")
    assert (checks["norm"].passed, checks["norm"].error) == (False, None)
    assert checks["linear"].passed


def test_a_card_that_is_full_is_checked_again_next_time(card, monkeypatch):
    monkeypatch.setattr(
        selftest, "_run_in_subprocess", lambda *_: ([], "CUDA error: out of memory")
    )
    assert not selftest.has_passed("rotary", CARD, DTYPE)
    assert not list(cache_folder().glob("gpu-*.json"))


@pytest.mark.parametrize(
    ("error", "is_remembered"),
    [
        ("CUDA error: out of memory", False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", False),
        ("it ended with status -9", False),
        ("it ended with status -11", True),
    ],
)
def test_a_want_of_memory_is_not_held_against_a_kernel(error, is_remembered, card, monkeypatch):
    monkeypatch.setattr(selftest, "_run_in_subprocess", lambda *_: ([selftest._STARTED], error))
    assert not selftest.has_passed("rotary", CARD, DTYPE)
    assert any(cache_folder().glob("gpu-*.json")) == is_remembered


@pytest.mark.parametrize(("name", "index"), [("cpu", 0), ("cpu:1", 1)])
def test_the_card_is_chosen_by_its_index_as_cuda_demands(name, index, monkeypatch):
    monkeypatch.setattr(torch.cpu, "set_device", set_device := mock.Mock())
    selftest.report(name, str(DTYPE), first=len(selftest.CHECKED))
    set_device.assert_called_once_with(index)


@needs_cuda
@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_every_kernel_passes_on_this_gpu(precision):
    report = run_command("doctor", "--json", "--precision", precision).json()
    assert [x for x in report["operations"] if not x["passed"]] == []
    assert "Triton" in {x["kernel"] for x in report["operations"]}

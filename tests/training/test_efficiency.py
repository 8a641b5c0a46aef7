"""Batches made ahead, the choice to compile, and the figures of speed and memory."""

import threading
from functools import cache, partial
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from retro import RetroModel
from retro.config import DataConfig
from retro.datasets.packed import PackedDataset
from retro.model import compiler
from retro.model.flops import flops_per_token
from retro.ops import backends
from retro.ops.backends.base import Backend
from retro.training.compiling import repays_compiling
from retro.training.metrics import Meter, read_metrics
from tests.helpers import lively_model, needs_cuda, run_command
from tests.training.runs import assert_same_outcome, train


def test_workers_make_the_batches_and_change_nothing(database, tmp_path, monkeypatch):
    overrides = "data.neighbor_dropout=0.3", "data.micro_batch_size=1", "data.sequence_length=256"
    train(database.path, tmp_path / "alone", *overrides)
    threads, read = set(), PackedDataset.read

    def read_and_note(*arguments):
        threads.add(threading.current_thread())
        return read(*arguments)

    monkeypatch.setattr(PackedDataset, "read", read_and_note)
    train(database.path, tmp_path / "helped", *overrides, "data.num_workers=3")
    assert len(threads) > 2
    assert_same_outcome(tmp_path / "helped", tmp_path / "alone", tolerance=0)


class DecidedError(Exception):
    pass


@pytest.mark.parametrize(
    ("backend", "overrides", "compiles"),
    [
        ("unchecked cuda", ("trainer.max_steps=100000",), True),
        ("unchecked cuda", ("minutes=10",), True),
        ("unchecked cuda", ("trainer.max_steps=1000",), False),
        ("unchecked cuda", ("minutes=2",), False),
        ("unchecked cuda", ("minutes=10", "compile=false"), False),
        ("unchecked cuda", ("minutes=10", "trainer.precision=32"), False),
        ("unchecked cuda", ("minutes=10", "model.attention_dropout=0.1"), False),
        ("unchecked cuda", ("minutes=10", "model.head_size=12"), False),
        ("cpu", ("minutes=10",), False),
    ],
)
def test_only_a_long_run_on_flash_attention_compiles_by_default(
    backend, overrides, compiles, database, tmp_path, monkeypatch
):
    monkeypatch.setattr(backends, "backend_name", lambda device_type: backend)
    # The plan may run that back end.
    monkeypatch.setattr("retro.planning.plan.fit_to_memory", lambda config, **_: config)
    monkeypatch.setattr(RetroModel, "compile_layers", compile_layers := mock.Mock())
    monkeypatch.setattr(RetroModel, "forward_step", mock.Mock(side_effect=DecidedError))
    suited = "trainer.precision=bf16", "model.head_size=8", "trainer.limit_val_batches=0"
    with pytest.raises(DecidedError):
        train(database.path, tmp_path, *suited, *overrides)
    assert compile_layers.called == compiles


@pytest.fixture
def failing_compiler(monkeypatch):
    """Install a compiler that takes a forward pass, and fails on the backward one."""
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph),
        bw_compiler=mock.Mock(side_effect=OSError("no C compiler")),
    )
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(compiler, "_compiled", cache(compiler._compiled.__wrapped__))


def test_a_run_that_did_not_ask_to_be_compiled_outlives_the_compiler(
    failing_compiler, database, tmp_path, monkeypatch
):
    train(database.path, tmp_path / "plain", "compile=false")
    monkeypatch.setattr("retro.training.module.repays_compiling", lambda *_: True)
    monkeypatch.setattr(compiler.log, "warning", warning := mock.Mock())
    train(database.path, tmp_path / "auto")
    assert_same_outcome(tmp_path / "auto", tmp_path / "plain", tolerance=0)
    warning.assert_called_once()
    assert "no C compiler" in warning.call_args.args[1]
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
        train(database.path, tmp_path / "asked", "compile=true")


def test_a_model_whose_attention_has_no_fused_kernel_is_not_compiled_unasked(monkeypatch):
    monkeypatch.setattr(Backend, "compiles_well", lambda *_: True)
    options = {}, {"attention_window": 4}, {"attention_softcap": 50.0}, {"attention_dropout": 0.1}
    found = [repays_compiling(lively_model(**x), torch.bfloat16, 3600) for x in options]
    assert found == [True, True, False, False]


def test_the_step_that_compiles_is_not_training_time(monkeypatch):
    monkeypatch.setattr("retro.training.metrics.time", clock := mock.Mock())
    meter, readings = Meter(), []
    meter.exclude_next_step()
    clock.perf_counter.return_value = 0
    meter.start()
    for now in (50, 52):
        clock.perf_counter.return_value = now
        meter.add_loss(torch.zeros(()))
        meter.end_step(100)
        readings.append(tuple(meter.read().values()))
    assert readings == [(2, 0), (50, 2)]


@pytest.mark.parametrize(("batch", "expected"), [(96, (6, 2)), (128, (8, 2)), (24, (3, 1))])
def test_a_micro_batch_is_the_largest_that_divides_a_ranks_share(batch, expected):
    assert DataConfig(global_batch_size=batch, micro_batch_size=8).micro_batches(8) == expected


def test_mfu_is_the_models_arithmetic_as_a_share_of_the_peak(database, tmp_path, monkeypatch):
    monkeypatch.setattr("retro.training.module.peak_flops", lambda device, dtype: 1e11)
    monkeypatch.setattr("retro.training.module.peak_memory", lambda device: 3 * 2**29)
    train(database.path, tmp_path)
    flops = flops_per_token(RetroModel.from_pretrained(tmp_path))
    for row in read_metrics(tmp_path / "metrics.csv"):
        assert row["mfu"] == pytest.approx(row["tokens_per_second"] * flops / 1e11, rel=1e-4)
        assert row["peak_memory_gib"] == 1.5


@needs_cuda
@pytest.mark.parametrize("preset", ["small", "paper_172m"])
def test_the_plan_is_within_a_fifth_of_a_gpus_peak(preset, database, tmp_path):
    sizes = f"model={preset}", "data.global_batch_size=4", "data.micro_batch_size=2"
    words = "--db", database.path, *sizes, "trainer.devices=1", "trainer.limit_val_batches=0"
    torch.cuda.reset_peak_memory_stats()
    others = torch.cuda.memory_allocated()
    assert run_command("train", *words, "trainer.max_steps=3", "--out", tmp_path).status == 0
    used = 2**30 * read_metrics(tmp_path / "metrics.csv")[-1]["peak_memory_gib"] - others
    assert run_command("plan", "--json", *words).json()["memory"]["total"] == pytest.approx(
        used, rel=0.2
    )


def test_a_process_may_compile_any_number_of_models(monkeypatch):
    def double(x):
        return 2 * x

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    with torch._dynamo.config.patch(accumulated_recompile_limit=2):
        sums = [compiler.Compiler().run(double, torch.ones(n)).sum() for n in range(2, 7)]
    assert sums == [4, 6, 8, 10, 12]

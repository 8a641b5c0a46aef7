"""Steps of `retro train` on the CUDA back end. Without a GPU, the tensors are `meta` ones.

Those have shapes and no values, so anything that reads one back to the host raises an error.
"""

import inspect
import weakref
from collections import Counter
from functools import cache, partial
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch._dynamo.testing import CompileCounterWithBackend
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from retro.config import DatabaseConfig
from retro.corpus.corpus import Corpus
from retro.model.compiler import _compiled
from retro.ops import backends
from retro.ops.backends.cuda import selftest
from retro.retrieval.build.prepare import prepare
from retro.tokenizer import load_tokenizer
from tests.helpers import documents, needs_cuda, run_command
from tests.hugging_face import save_with_tokenizer

triton = pytest.importorskip("triton")

STEPS, ROWS, CHUNK_SIZE = 3, 2, 64
SIZES = f"data.global_batch_size={2 * ROWS}", f"data.micro_batch_size={ROWS}"
# Each has so many kinds of block. The one in which the encoder is called has two halves.
GRAPHS = {"paper_172m": 6, "small": 5, "tiny": 3, "retrofit": 3}
for_each_model = pytest.mark.parametrize("preset", GRAPHS)


class EnoughError(Exception):
    """Ends a run before it logs or saves, which do read from the device."""


class Steps(pl.Callback):
    def __init__(self, after_step):
        self.after_step, self.document_starts = after_step, set()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.config = module.config
        self.document_starts.add(str((batch.inputs["input_ids"] == self.config.eos_id).nonzero()))
        if batch_idx % 2:
            self.after_step(trainer.global_step)
        if trainer.global_step == STEPS:
            raise EnoughError


class MetaStrategy(SingleDeviceStrategy):
    """Lightning's own few tensors stay on the CPU, as it reads them before the first step."""

    def model_to_device(self):
        self.model.to("meta")

    def teardown(self):
        """Leave the weights, which have no values to move to the CPU."""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_with_tokenizer(
        tmp_path_factory.mktemp("base"), head_dim=8, max_position_embeddings=512
    )


@pytest.fixture(scope="module")
def long_chunks(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for name, text in documents(300):
        (folder / name).write_text(text)
    settings, out = DatabaseConfig(chunk_size=CHUNK_SIZE), tmp_path_factory.mktemp("built") / "db"
    return prepare(Corpus((folder,)), out, settings, load_tokenizer(base)).path


@pytest.fixture
def take_steps(preset, base, long_chunks, tmp_path, monkeypatch):
    """Run steps of two micro-batches each, and return the model's config."""

    def run(device, *overrides, backend="unchecked cuda", after_step=lambda step: None):
        steps, make_trainer = Steps(after_step), pl.Trainer.__init__

        def with_steps(trainer, **arguments):
            arguments["callbacks"].append(steps)
            if device == "meta":
                arguments |= {"accelerator": "cpu", "strategy": MetaStrategy()}
            make_trainer(trainer, **arguments)

        with_steps.__signature__ = inspect.signature(make_trainer)
        monkeypatch.setattr(pl.Trainer, "__init__", with_steps)
        if device == "meta":  # which has no autocast, and no fused optimizer
            overrides += ("trainer.precision=bf16-true",)
            monkeypatch.setattr(backends, "backend_name", lambda device_type: backend)
            adam = inspect.getmodule(torch.optim.Adam)
            monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda *x: None)
            monkeypatch.setattr("retro.training.module.peak_flops", lambda *x: 1.0)
            monkeypatch.setattr("retro.planning.plan.fit_to_memory", lambda config, **_: config)
        argv = ("retrofit", base) if preset == "retrofit" else ("train", f"model={preset}")
        with pytest.raises(EnoughError):
            print(run_command(*argv, *SIZES, *overrides, "--db", long_chunks, "--out", tmp_path))
        assert len(steps.document_starts) > STEPS
        return steps.config

    return run


@pytest.fixture
def launched(monkeypatch):
    """Count Triton's launches, in place of making them."""
    counts = Counter()

    def launcher(kernel, grid):
        return lambda *arguments, **constants: counts.update([kernel.fn.__name__])

    monkeypatch.setattr(triton.JITFunction, "__getitem__", launcher)
    return counts


class Watcher(TorchDispatchMode):
    """Notes operators, results' shapes and the device's memory, also within our own operators."""

    sees_kernels = True

    def __init__(self):
        super().__init__()
        self.calls, self.shapes = Counter(), set()
        self.storages, self.bytes, self.peak_bytes = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "retro":  # whose fake form would hide what it does
            with self:
                return OPDEFS[operator._name]._init_fn(*arguments, **options or {})
        result = operator(*arguments, **options or {})
        self.calls[operator._opname] += 1
        tensors = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta]
        self.shapes.update(x.shape for x in tensors if x.is_floating_point())
        for storage in (x.untyped_storage() for x in tensors):
            if storage not in self.storages:
                self.storages.add(storage)
                self._allocate(storage.nbytes())
                weakref.finalize(storage, self._allocate, -storage.nbytes())
        return result

    def _allocate(self, size):
        self.bytes += size
        self.peak_bytes = max(self.peak_bytes, self.bytes)

    def has_seen_scores(self, config):
        """Return whether any result had an entry for each window, head, query and key."""
        inner, keys = {config.num_heads, CHUNK_SIZE}, config.num_neighbors * 2 * CHUNK_SIZE
        windows = ROWS * config.sequence_length // CHUNK_SIZE
        shapes = (x for x in self.shapes if len(x) == 4 and x[0] >= windows - ROWS)
        return any(set(x[1:3]) == inner and x[3] == keys for x in shapes)


@for_each_model
def test_a_step_runs_on_fused_kernels_and_reads_nothing_back(take_steps, launched):
    with Watcher() as watcher:
        config = take_steps("meta", "compile=false")
    passes, encoder = 2 * STEPS, config.encoder_num_layers
    windows = len(config.cross_attention_layers) + encoder + bool(encoder)
    assert watcher.calls["_flash_attention_forward"] == passes * config.num_layers
    assert launched["_window_attention"] == passes * windows
    assert launched["_window_attention_key_backward"] == passes * windows
    assert launched["_logsumexp_backward"] == passes
    assert not [name for name in watcher.calls if "softmax" in name or "bmm" in name]
    assert not watcher.has_seen_scores(config)


@pytest.mark.parametrize("preset", ["paper_172m", "small", "tiny"])
def test_the_plan_is_within_a_fifth_of_the_tensors_of_a_step(
    take_steps, launched, preset, long_chunks, monkeypatch
):
    # On a GPU, RMSNorm is one kernel, which keeps what LayerNorm keeps. On `meta` it is several.
    monkeypatch.setattr(F, "rms_norm", lambda x, shape, weight, _: F.layer_norm(x, shape, weight))
    with Watcher() as watcher:
        take_steps("meta", "compile=false")
    settings = "trainer.accelerator=gpu", "trainer.devices=1", "trainer.precision=bf16-true"
    argv = "plan", "--json", "--db", long_chunks, f"model={preset}", *SIZES, *settings
    planned = run_command(*argv).json()["memory"]
    assert planned["total"] == pytest.approx(watcher.peak_bytes, rel=0.2)


@pytest.mark.parametrize("preset", ["small", "retrofit"])
def test_the_reference_does_make_the_scores(take_steps):
    with Watcher() as watcher:
        config = take_steps("meta", "compile=false", backend="reference")
    assert watcher.has_seen_scores(config)


@for_each_model
def test_blocks_compile_whole_and_other_batches_reuse_them(
    take_steps, launched, preset, monkeypatch
):
    torch.compiler.reset()
    compiler, counts = CompileCounterWithBackend("aot_eager"), []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compiler))
    monkeypatch.setattr("retro.model.compiler._compiled", cache(_compiled.__wrapped__))
    monkeypatch.setattr(selftest, "_failed", mock.Mock(return_value=frozenset()))

    def count(step):
        counts.append(compiler.frame_count)

    take_steps("meta", "compile=true", backend="cuda", after_step=count)
    assert counts == [GRAPHS[preset]] * STEPS
    called = {str(node.target) for graph in compiler.graphs for node in graph.graph.nodes}
    assert {"retro.flash_attention.default", "retro.window_attention.default"} <= called


@needs_cuda
@for_each_model
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_never_waits_for_the_gpu(take_steps):
    def forbid_waiting(step):  # but for the end, when Lightning moves the model to the CPU
        torch.cuda.set_sync_debug_mode("error" if step < STEPS else "default")

    try:
        take_steps("cuda", "compile=false", after_step=forbid_waiting)
    finally:
        torch.cuda.set_sync_debug_mode("default")

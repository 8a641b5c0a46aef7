"""The passes on the CUDA back end. Without a GPU, on `meta` tensors or a stand-in for flash."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retro import Engine
from retro.config.serving import EngineConfig
from retro.inference.runner import ModelRunner
from retro.inference.scheduled import ScheduledTokens
from retro.ops import backends, reference
from retro.ops.attention import AttentionParams
from retro.ops.backends.cuda import flash
from retro.ops.paged import PagedMetadata
from tests import flash_stand_in
from tests.helpers import AIDS, DEVICES, MATCHES, lively_model, needs_cuda
from tests.inference.engines import GREEDY, model_for
from tests.ops.comparing import assert_matches
from tests.options import GEMMA, OLMO


@pytest.mark.parametrize("batch_slots", [[0, 1, 3], [0, 0, 2]], ids=["by slot", "drafted"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        AIDS | {"suffix_head": True, "cross_attention_gate": True, "encoder_num_layers": 0},
        MATCHES | {"suffix_head": True, "key_offset": True},
        {"cross_attention_layers": (), "learned_positions": 2048, "positions_restart": True},
        GEMMA,
        OLMO,
    ],
)
@torch.inference_mode()
def test_a_decoding_pass_reads_nothing_back(options, batch_slots, monkeypatch):
    triton, launched = pytest.importorskip("triton"), Counter()

    def launcher(kernel, grid):
        return lambda *arguments, **constants: launched.update([kernel.fn.__name__])

    monkeypatch.setattr(triton.JITFunction, "__getitem__", launcher)
    monkeypatch.setattr(backends, "backend_name", lambda device_type: "unchecked cuda")
    model = lively_model(**options).to("meta", torch.bfloat16)
    config, ends = model.config, [0] if model.config.reads_neighbors else []
    scheduled = ScheduledTokens(
        *np.array([batch_slots, [7, 8, 9], [5, 6, 7], [0, 1, 2]]),
        reads_neighbors=config.reads_neighbors,
        chunk_ends=ends,
        neighbor_ids=np.full((len(ends), config.num_neighbors, 8), 5),
        suffix_matches=np.ones((3, 8, 7), np.int32) if config.suffix_head else None,
    )
    logits, _ = ModelRunner(model, EngineConfig()).decoding.run(scheduled)
    assert logits.shape == (4, config.vocab_size)
    assert launched["_paged_attention"] == config.num_layers


@pytest.mark.parametrize("device", DEVICES)
@given(
    texts=st.lists(st.text("aaaa_.", min_size=1, max_size=20), min_size=1, max_size=3),
    computed=st.floats(0, 0.99),
)
def test_a_prefill_on_flash_attention_equals_the_reference(device, texts, computed):
    """In `texts`, an underscore is padding, and a full stop ends a document."""
    if device == "cpu":
        flash_stand_in.install()
    documents = np.full((len(texts), 20), -1)
    for row, text in zip(documents, texts, strict=True):
        row[: len(text)] = [-1 if x == "_" else text[:n].count(".") for n, x in enumerate(text)]
    lengths = np.array([len(text) for text in texts])
    starts, tables = (computed * lengths).astype(int), np.arange(15)[::-1].reshape(3, 5)
    metadata = PagedMetadata(tables, starts, lengths, documents, 4, torch.device(device))
    options = {"dtype": torch.float16, "device": device}
    assert_matches(
        lambda *tensors: flash.paged_attention(*tensors, metadata, AttentionParams(0.3)),
        lambda *tensors: reference.paged_attention(*tensors, *metadata.indexes, 0.3),
        torch.randn((lengths - starts).sum(), 4, 8, **options),
        *torch.randn(2, 15, 4, 2, 8, **options),
        gradients=False,
    )


@needs_cuda
def test_a_gpus_cache_is_sized_from_its_free_memory(database, text, monkeypatch):
    model = model_for(database, sequence_length=2**20).cuda()
    torch.cuda.empty_cache()
    unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**28 - unused, 2**30))
    engine = Engine(model, database)
    assert engine._core.executor.runner.cache.nbytes == pytest.approx(0.7 * 2**28, rel=0.01)
    assert len(engine.generate([text[:20]], GREEDY)[0].token_ids) == 20

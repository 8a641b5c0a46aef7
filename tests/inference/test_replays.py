import random
from unittest import mock

import pytest
import torch

from retro import Engine, SamplingParams
from retro.inference import graphs, step_batch
from retro.ops.backends.cpu import kernels
from retro.ops.backends.cpu.recording import Recording
from retro.ops.backends.cuda.graph import CudaGraph
from tests.helpers import AIDS, DEVICES, MATCHES, lively_model
from tests.inference.engines import GREEDY, model_for, poisoned
from tests.options import GEMMA, OLMO

PROMPTS = ["abc def ghij abc de fgh ij a bb", "a", "fgh ij a bb cc dd ee abc def ghij abc de a"]


@pytest.fixture
def replayed(monkeypatch):
    found = []
    for kind in (Recording, CudaGraph):
        monkeypatch.setattr(kind, "replay", lambda x, real=kind.replay: found.append(1) or real(x))
    return found


@torch.inference_mode()
def test_a_replay_repeats_what_varies_and_matters():
    log, weight = torch.zeros(3), torch.randn(3, 4)

    def compute(x):
        x.cos()  # unread
        total = torch.zeros(2, 4).add_(x.T.contiguous().T).mul_(torch.arange(4) + 1)
        largest, _ = kernels.linear(total, weight, None).max(0)
        log.add_(largest)
        return largest[1:]

    x, *others = torch.randn(3, 2, 4)
    recording = Recording(lambda: compute(x))
    for other in others:
        before = log.clone()
        x.copy_(other)
        result = recording.replay()
        assert torch.equal(log[1:], before[1:] + result)
        assert torch.equal(result, compute(other))
    assert len(recording._repeats) == 8  # of ten: neither the cosine nor the range


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        AIDS,
        MATCHES | {"suffix_head": True, "key_offset": True},
        {"cross_attention_layers": (), "num_kv_heads": 2, "learned_positions": 2048},
        {"positions_restart": True, "cross_attention_gate": True},
        {"norm_placement": "normformer"},
        GEMMA,
        OLMO,
    ],
)
def test_replayed_steps_are_bit_identical(changes, dtype, device, database, replayed, monkeypatch):
    monkeypatch.setattr(step_batch, "_MIN_WIDTH", 128)
    monkeypatch.setattr(step_batch, "_MIN_REACH", 32)
    model = model_for(database, **changes).to(device, dtype)
    params = [
        SamplingParams(max_new_tokens=count, seed=count, logprobs=2, ignore_eos=True)
        for count in (270, 25, 50)  # the first outgrows the tables, and the second leaves a gap
    ]
    ours = poisoned(Engine(model, database, cache_tokens=512)).generate(PROMPTS, params)
    assert len(replayed) > 150
    replayed.clear()
    monkeypatch.setattr(graphs.GraphRunner, "run", lambda _, key, tokens, compute: compute())
    assert Engine(model, database, cache_tokens=512).generate(PROMPTS, params) == ours
    assert not replayed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("speculate", [False, None])
def test_staggered_requests_are_replayed_whichever_end_a_chunk(
    device, speculate, replayed, monkeypatch
):
    model = lively_model(chunk_size=16, vocab_size=50, **AIDS).to(device)
    core, steps = Engine(model, max_batch_size=32, speculate=speculate)._core, []
    run, decoding = graphs.GraphRunner.run, core.executor.runner.decoding
    decode, halves = decoding.run, []

    def run_half(runner, key, *arguments):
        before, result = len(replayed), run(runner, key, *arguments)
        if key[0] != "encoder":
            halves.append(len(replayed) > before)
        return result

    def decode_step(scheduled):
        result = decode(scheduled)
        steps.append((halves[-2:] == [True, True], bool(scheduled.chunk_ends)))
        return result

    monkeypatch.setattr(graphs.GraphRunner, "run", run_half)
    monkeypatch.setattr(decoding, "run", decode_step)
    random.seed(0)
    for number in range(600):
        if number % 3 == 0 and len(core.scheduler.running) < 32:
            prompt = core.input_processor.process(
                [5] * random.randint(1, 32), False, [[6, 7]], None
            )
            params = SamplingParams(max_new_tokens=90 + number % 50, seed=number, ignore_eos=True)
            core.add_requests(core.make_request(prompt, params))
        core.step()
    was_replayed, ended_chunk = zip(*steps, strict=True)
    assert sum(ended_chunk) > 0.7 * len(steps)
    assert sum(was_replayed) >= 0.95 * len(steps)


def test_a_failed_capture_costs_one_warning(database, logged, monkeypatch):
    model = model_for(database)
    expected, engine = Engine(model).generate([[5]], GREEDY), Engine(model)
    engine._core.executor.runner.decoding.graphs._device = torch.device("cuda")
    monkeypatch.setattr(graphs, "GraphPool", mock.Mock(side_effect=RuntimeError("not permitted")))
    assert engine.generate([[5]], GREEDY) == expected
    assert logged == ["Capturing a CUDA graph failed (not permitted), so decoding is slower"]


class ThroughNumpy(torch.nn.Sequential):
    def forward(self, x):
        return torch.from_numpy(-3 * super().forward(x).cpu().numpy()).to(x.device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("change", ["in place", "replaced", "hook", "setting", "wrapped"])
def test_a_model_may_be_changed_between_calls(change, device, database, replayed):
    model = model_for(database).to(device)
    engine = Engine(model, database)
    before = engine.generate(PROMPTS, GREEDY)
    assert replayed
    layer = model.layers[0].feed_forward.output
    if change == "hook":
        layer.register_forward_hook(lambda module, inputs, output: -3 * output)
    elif change == "setting":
        model.layers[0].feed_forward.activation = "squared_relu"
    elif change == "wrapped":
        model.layers[0].feed_forward.output = ThroughNumpy(layer)
    elif change == "replaced":
        layer.weight.data = -3 * layer.weight.data
    else:
        layer.weight.data *= -3
    assert (
        before
        != engine.generate(PROMPTS, GREEDY)
        == Engine(model, database).generate(PROMPTS, GREEDY)
    )

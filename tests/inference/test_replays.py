import pytest
import torch

from retro import Engine, SamplingParams
from retro.inference import graphs
from retro.ops.backends.cpu import kernels
from retro.ops.backends.cpu.recording import Recording
from tests.helpers import AIDS, MATCHES
from tests.inference.engines import GREEDY, model_for, poisoned

PROMPTS = ["abc def ghij abc de fgh ij a bb", "a", "fgh ij a bb cc dd ee abc def ghij abc de a"]


@pytest.fixture
def replayed(monkeypatch):
    found, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda *words: (found.append(1), replay(*words))[1])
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
    recording = Recording(lambda: compute(x), [x])
    for other in others:
        before = log.clone()
        result = recording.replay([other])
        assert torch.equal(log[1:], before[1:] + result)
        assert torch.equal(result, compute(other))
    assert len(recording._repeats) == 8  # of ten: neither the cosine nor the range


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
    ],
)
def test_replayed_steps_are_bit_identical(changes, dtype, database, replayed, monkeypatch):
    model = model_for(database, **changes).to(dtype)
    params = [
        SamplingParams(max_new_tokens=count, seed=count, logprobs=2, ignore_eos=True)
        for count in (270, 25, 50)  # the first outgrows a width, and the second leaves a gap
    ]
    ours = poisoned(Engine(model, database, cache_tokens=512)).generate(PROMPTS, params)
    assert len(replayed) > 150
    replayed.clear()
    monkeypatch.setattr(graphs, "_STEPS_BEFORE_RECORDING", 1000)
    assert Engine(model, database, cache_tokens=512).generate(PROMPTS, params) == ours
    assert not replayed


class ThroughNumpy(torch.nn.Sequential):
    def forward(self, x):
        return torch.from_numpy(-3 * super().forward(x).numpy())


@pytest.mark.parametrize("change", ["in place", "replaced", "hook", "setting", "wrapped"])
def test_a_model_may_be_changed_between_calls(change, database, replayed):
    model = model_for(database)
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

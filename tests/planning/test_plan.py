"""`retro plan` against counted operations and measured memory."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.memory import activation_bytes, peak_bytes, state_bytes, tensor_bytes
from retro import RetroConfig, RetroModel
from retro.config import ParallelConfig
from retro.model.flops import flops_per_token
from retro.model.retrofit import freeze_base
from retro.parallel.groups import Groups, initialize_groups
from retro.planning import activations, hardware
from tests.helpers import MATCHES, lively_model, random_inputs, run_command
from tests.ranks import on_ranks
from tests.speed import USUAL_GC_THRESHOLD
from tests.training.runs import train

LARGE = ("model=paper_7_5b", "trainer.accelerator=gpu", "trainer.devices=8", "trainer.num_nodes=8")
MEASURED = (
    *("model.hidden_size=256", "model.num_layers=2", "model.encoder_num_layers=1"),
    *("model.num_neighbors=2", "data.sequence_length=512", "data.global_batch_size=2"),
    *("data.micro_batch_size=1", "trainer.accelerator=cpu", "trainer.precision=32"),
)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"cross_attention_layers": ()},
        MATCHES | {"encoder_num_layers": 1},
        {"activation": "swiglu", "num_kv_heads": 2, "encoder_hidden_size": 8, "num_neighbors": 3},
    ],
)
def test_flops_equal_those_that_pytorch_counts(changes):
    # Dropout makes attention plain products, of which the causal mask hides half.
    model = lively_model(sequence_length=16, attention_dropout=0.1, **changes).train()
    config = model.config
    tokens, neighbors = random_inputs(config, batch=1, length=16)
    with FlopCounterMode(display=False) as counter:  # which cannot see into the fused loss
        model(tokens, neighbors).logits.sum().backward()
    hidden_by_causality = config.num_layers * 3 * 2 * 16 * config.hidden_size
    assert flops_per_token(model) == counter.get_total_flops() / 16 - hidden_by_causality


@pytest.mark.parametrize(
    ("changes", "matmul_dtype", "is_frozen"),
    [
        ({}, torch.float32, False),
        ({}, torch.bfloat16, False),
        ({}, torch.float16, False),  # in which autocast saves its copies of the weights
        ({"cross_attention_layers": ()}, torch.float32, False),
        ({"attention_dropout": 0.1, "norm_placement": "normformer"}, torch.float32, False),
        ({"num_kv_heads": 2, "activation": "swiglu", "match_bias": True}, torch.float32, True),
        ({"encoder_hidden_size": 64, "encoder_num_heads": 2}, torch.float32, False),
        ({"encoder_num_layers": 0, "match_attention": True}, torch.float32, False),
    ],
)
def test_a_probe_predicts_what_the_full_model_saves(changes, matmul_dtype, is_frozen):
    sizes = {"vocab_size": 256, "hidden_size": 128, "num_layers": 5, "encoder_num_layers": 1}
    settings = {"sequence_length": 96, "chunk_size": 8, "cross_attention_layers": (1, 3, 4)}
    config = RetroConfig(**sizes | settings | changes)
    model = RetroModel(config)
    if is_frozen:
        freeze_base(model)
    step = activations.Step(config, Groups(), 2, 1, "cpu", torch.float32, matmul_dtype)
    decoder, encoder, neighbors = activations.measured_savings(model, step)

    storages = set()
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda x: storages.add(x.untyped_storage()), lambda _: None
    )
    tokens, neighbor_ids = torch.randint(2, 256, (2, 96)), torch.randint(2, 256, (2, 12, 2, 16))
    with hooks, torch.autocast("cpu", matmul_dtype, enabled=matmul_dtype != torch.float32):
        model(tokens, neighbor_ids, return_logits=False)
    storages -= {x.untyped_storage() for x in model.parameters()}
    predicted = sum(decoder.values()) + sum(encoder) + neighbors
    assert predicted == pytest.approx(sum(x.nbytes() for x in storages), rel=0.08)


def test_training_is_refused_for_scores_that_only_a_probe_sees(database, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_host_memory", lambda: 2**30)
    sizes = "data.sequence_length=4096", "data.global_batch_size=2", "trainer.accelerator=cpu"
    assert run_command("plan", "--json", *sizes).json()["memory"]["total"] < 2**29
    words = "train", "--db", database.path, "--out", tmp_path, *sizes
    run_command(*words, "model.attention_dropout=0.1").assert_refused("cannot fit")


@pytest.mark.parametrize("size", ["model.hidden_size=1048576", "model.encoder_hidden_size=1048576"])
def test_a_model_that_cannot_be_narrowed_is_estimated(size):
    assert run_command("plan", size, "--json").json()["memory"]["activations"] > 2**30


def test_a_run_that_easily_fits_needs_no_probe(database, tmp_path):
    with mock.patch.object(activations, "_saved_by_layer") as probe:
        train(database.path, tmp_path, "trainer.max_steps=1")
    probe.assert_not_called()


def with_usual_gc(measure, *arguments):
    """Garbage counts towards a peak, so it is collected as often as in a real run."""
    gc.set_threshold(*USUAL_GC_THRESHOLD)
    return measure(*arguments)


def plan_large(*overrides):
    found = []
    words = ("plan", *LARGE, *overrides, "parallel.tensor=4", "parallel.pipeline=2", "--json")
    return peak_bytes(lambda: found.append(run_command(*words).json())), found[0]


def test_a_large_run_is_planned_without_its_memory_or_its_devices():
    ((used, plan),) = on_ranks(1, with_usual_gc, plan_large)
    assert used < 200 * 2**20
    assert round(plan["parameters"], -5) == 6_836_700_000
    assert (plan["precision"], plan["layout"]["data"]) == ("bf16-mixed", 8)
    assert sum(stage["flops_share"] for stage in plan["stages"]) == pytest.approx(1)
    for stage in plan["stages"]:
        assert stage["parameters"] == pytest.approx(plan["parameters"] / 8, rel=0.02)
        assert stage["memory"]["optimizer"] == pytest.approx(stage["parameters"], rel=0.1)


def test_a_large_run_on_cpus_is_probed_without_its_memory():
    ((used, plan),) = on_ranks(1, with_usual_gc, plan_large, "trainer.accelerator=cpu")
    assert used < 200 * 2**20 < plan["memory"]["activations"]


@pytest.mark.parametrize(
    "layout",
    [
        ("parallel.tensor=2", "parallel.sequence=true"),
        ("parallel.pipeline=2",),
        ("parallel.context=2",),
        ("parallel.shard_weights=true",),
        ("parallel.pipeline=2", "parallel.interleave=2", "model.num_layers=4"),
    ],
)
def test_planned_memory_is_within_a_fifth_of_a_real_runs(layout, database, tmp_path):
    words = ("plan", "--db", database.path, *MEASURED, *layout, "trainer.devices=2", "--json")
    used = on_ranks(
        2, with_usual_gc, tensor_bytes, str(database.path), tmp_path, *MEASURED, *layout
    )
    assert run_command(*words).json()["memory"]["total"] == pytest.approx(max(used), rel=0.2)


def test_four_ranks_with_sharded_weights_keep_little_over_a_quarter(database, tmp_path):
    words = *MEASURED, "data.sequence_length=32", "data.global_batch_size=4"
    sharded = *words, "parallel.shard_weights=true", "trainer.devices=4"
    (alone,) = on_ranks(1, state_bytes, str(database.path), tmp_path / "alone", *words)
    used = max(on_ranks(4, state_bytes, str(database.path), tmp_path / "sharded", *sharded))
    assert 0.25 <= used / alone < 0.35
    memory = run_command("plan", "--db", database.path, *sharded, "--json").json()["memory"]
    planned = memory["weights"] + memory["gradients"] + memory["optimizer"]
    assert planned == pytest.approx(used, rel=0.2)


def test_sharded_weights_alone_fit_the_largest_preset_on_one_node():
    words = "plan", *LARGE, "trainer.num_nodes=1", "model.vocab_size=128000", "--json"
    whole, sharded = (
        run_command(*words, f"parallel.shard_weights={x}").json()["memory"]["total"]
        for x in ("false", "true")
    )
    assert sharded < 0.75 * 80e9 < 80 * 2**30 < whole


def test_suggested_layouts_fit_as_they_are_spelled():
    words = "plan", "model=paper_425m", "trainer.devices=4", "parallel.context=2", "--json"
    suggestions = run_command(*words, "--gpu-memory", 6).json()["suggestions"]
    times = [round(x["relative_time"], 2) for x in suggestions]
    assert len(times) > 1
    assert times == sorted(times)
    for x in suggestions:
        plan = run_command(*words, "trainer.accelerator=gpu", *x["overrides"]).json()
        assert plan["memory"]["total"] == x["memory"] <= 0.75 * 6 * 2**30
    assert "No layout fits" in run_command(*words[:-1], "--gpu-memory", 1).stdout


def measure_long_sequence():
    dist.init_process_group("gloo")
    groups = initialize_groups(ParallelConfig(context=dist.get_world_size()))
    sizes = {"hidden_size": 64, "num_layers": 2, "num_heads": 1, "encoder_num_layers": 1}
    config = RetroConfig(vocab_size=512, cross_attention_layers=(1,), **sizes)
    return activation_bytes(config, groups, 8192)


def test_a_ring_of_four_needs_little_over_a_quarter_of_the_activations():
    alone, ring = (max(on_ranks(count, with_usual_gc, measure_long_sequence)) for count in (1, 4))
    assert 0.2 < ring / alone < 0.35

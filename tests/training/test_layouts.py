"""`retro train` under each layout, against one process. One group of ranks runs many layouts."""

import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor

from retro.config import RetroConfig
from retro.datasets.packed import PackedDataset
from retro.parallel.sharding import gather_tensors, local, shardings_of
from retro.training import RetroModule
from tests.helpers import needs_two_gpus
from tests.ranks import on_ranks
from tests.training.runs import curve, train, weights

# Cross-attention on several stages, and a vocabulary and a feed-forward that no size divides.
FIVE_STEPS = (
    "model.num_layers=4",
    "model.cross_attention_layers=[1,3]",
    "model.num_kv_heads=2",
    "model.ffn_hidden_size=45",
    "model.num_neighbors=2",
    "model.bias=true",
    "model.copy_init=false",
    "model.encoder_hidden_size=16",
    "model.learned_positions=64",
    "data.sequence_length=64",
    "data.global_batch_size=8",
    "trainer.max_steps=5",
    "trainer.limit_val_batches=1",
    "trainer.val_check_interval=3",
)
TENSOR, PIPELINE, CONTEXT = (f"parallel.{name}=2" for name in ("tensor", "pipeline", "context"))
SEQUENCE, PAIRS = "parallel.sequence=true", "data.micro_batch_size=2"
SHARDED, INTERLEAVED = "parallel.shard_weights=true", "parallel.interleave=2"
LAYOUTS = {
    2: {
        "tensor": (TENSOR,),
        "tensor_sequence": (TENSOR, SEQUENCE, PAIRS),
        "pipeline": (PIPELINE, PAIRS),
        "context": (CONTEXT,),
        "data": (PAIRS,),
        "sharded": (SHARDED, PAIRS),
        "interleaved": (PIPELINE, INTERLEAVED, PAIRS, "trainer.num_sanity_val_steps=1"),
    },
    4: {
        "tensor_pipeline": (TENSOR, PIPELINE, PAIRS),
        "tensor_sequence_pipeline": (TENSOR, SEQUENCE, PIPELINE, PAIRS),
        "tensor_context": (TENSOR, CONTEXT),
        "pipeline_data": (PIPELINE, PAIRS),
        "pipeline_context": (PIPELINE, CONTEXT, "data.micro_batch_size=8"),
        "four_stages": ("parallel.pipeline=4", PAIRS),
        "sharded_tensor": (SHARDED, TENSOR, SEQUENCE),
        "sharded_context": (SHARDED, CONTEXT, "model.activation_checkpointing=true"),
        "sharded_interleaved": (SHARDED, PIPELINE, INTERLEAVED, PAIRS),
        "ring_of_four": ("parallel.context=4", "model.activation_checkpointing=true"),
    },
}
NAMES = [name for layouts in LAYOUTS.values() for name in layouts]


def train_and_observe(db, out, *overrides):
    """Also keeps the first step's whole gradients, and returns what this rank held at the end."""
    original, seen = RetroModule.on_before_optimizer_step, {}

    def observe(module, optimizer):
        original(module, optimizer)
        model = seen["model"] = module.model
        seen["optimizer"] = optimizer
        if module.global_step == 0 and model.groups.is_first_copy:
            own = ((name, x.grad) for name, x in model.named_parameters())
            if whole := dict(gather_tensors(model, model.groups, own)):
                save_file(whole, out.with_suffix(".gradients"))

    with mock.patch.object(RetroModule, "on_before_optimizer_step", observe):
        train(db, out, *FIVE_STEPS, *overrides)
    model = seen["model"]
    return {
        "tensor_rank": model.groups.tensor.rank,
        "weights_rank": model.groups.weights.rank,
        "weights": {name: local(x).float().cpu().numpy() for name, x in model.named_parameters()},
        "sharded": set(shardings_of(model)),
        "rows_sharded": {name for name, x in model.named_parameters() if isinstance(x, DTensor)},
        "moments": sum(local(x["exp_avg"]).numel() for x in seen["optimizer"].state.values()),
        "replicas": model.groups.replicas.size // model.groups.weights.size,  # of each weight
    }


def train_layouts(db, folder, layouts):
    return {name: train_and_observe(db, folder / name, *layouts[name]) for name in layouts}


@pytest.fixture(scope="module")
def folder(database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    train_and_observe(database.path, folder / "alone")
    return folder


@pytest.fixture(scope="module")
def held(database, folder):
    """By layout, what each of its ranks held."""
    groups = [on_ranks(n, train_layouts, database.path, folder, LAYOUTS[n]) for n in LAYOUTS]
    return {name: [rank[name] for rank in ranks] for ranks in groups for name in ranks[0]}


def assert_follows_one_process(run, alone):
    torch.testing.assert_close(curve(run), curve(alone), atol=1e-4, rtol=0)
    actual, expected = weights(run), weights(alone)
    assert max((actual[name] - expected[name]).abs().mean() for name in expected) < 1e-4


def test_the_batches_are_awkward_and_clipping_is_active(folder, database):
    config = RetroConfig(**database.model_settings())
    batch = PackedDataset(database.tables.of_split("train"), 64, config).read(np.arange(8))
    assert (batch["input_ids"] == config.pad_id).any()
    assert (batch["document_ids"][:, 0] != batch["document_ids"][:, -1]).any()
    assert [row["grad_norm"] > 0.05 for row in curve(folder / "alone")] == [True] * 5


@pytest.mark.parametrize("name", NAMES)
def test_a_layout_follows_one_process(name, held, folder):
    assert_follows_one_process(folder / name, folder / "alone")
    gradients = (load_file(folder / f"{run}.gradients") for run in (name, "alone"))
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)


@needs_two_gpus
@pytest.mark.parametrize(("precision", "tolerance"), [("32", 1e-3), ("bf16", 0.05)])
@pytest.mark.parametrize("ranks", LAYOUTS)
def test_layouts_over_nccl_follow_one_process(
    ranks, precision, tolerance, folder, database, tmp_path
):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} CUDA devices")
    on_gpus = "trainer.accelerator=cuda", f"trainer.precision={precision}"
    layouts = {name: (*words, *on_gpus) for name, words in LAYOUTS[ranks].items()}
    on_ranks(ranks, train_layouts, database.path, tmp_path, layouts)
    found = {name: curve(tmp_path / name) for name in layouts}
    expected = dict.fromkeys(layouts, curve(folder / "alone"))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_copies_of_a_weight_stay_equal_to_the_bit(name, held):
    first = {}
    for rank in held[name]:
        for key, weight in rank["weights"].items():
            rows = rank["weights_rank"] * (key in rank["rows_sharded"])
            place = key, rank["tensor_rank"] * (key in rank["sharded"]), rows
            assert np.array_equal(first.setdefault(place, weight), weight), key


@pytest.mark.parametrize("name", NAMES)
def test_replicas_share_out_the_optimizers_state(name, held):
    sizes = [sum(x.size for x in rank["weights"].values()) for rank in held[name]]
    assert sum(rank["moments"] * rank["replicas"] for rank in held[name]) == sum(sizes)
    for rank, size in zip(held[name], sizes, strict=True):
        assert rank["moments"] < 1.2 * size / rank["replicas"]


def test_a_stage_holds_only_its_parts(held):
    parts = [
        {re.match(r"layers\.\d|\w+", key)[0] for key in rank["weights"]}
        for rank in held["four_stages"]
    ]
    assert parts == [
        {"embedding", "positions", "layers.0"},
        {"embedding", "positions", "layers.1", "encoder"},
        {"layers.2"},
        {"embedding", "layers.3", "norm", "copy_head", "suffix_head"},
    ]


def cut_short(run, out):
    """A copy of `run` as it was after three steps."""
    shutil.copytree(run, out, ignore=shutil.ignore_patterns("model", "step-00000005"))
    return out


@pytest.mark.parametrize(
    "name", ["tensor_context", "four_stages", "sharded_context", "interleaved"]
)
def test_one_process_resumes_from_a_layout(name, held, folder, database, tmp_path):
    run = cut_short(folder / name, tmp_path / "run")
    assert "step-00000003" in train(database.path, run, *FIVE_STEPS).stderr
    assert_follows_one_process(run, folder / "alone")


@pytest.mark.parametrize(
    ("ranks", "moves"),
    [
        (2, {"pipeline": "tensor", "tensor_sequence": "pipeline_data"}),
        (2, {"sharded": "sharded_tensor", "interleaved": "sharded_interleaved"}),
        (4, {"tensor_context": "alone", "sharded_tensor": "sharded"}),
    ],
)
def test_a_layout_resumes_from_another(ranks, moves, held, folder, database, tmp_path):
    for new, old in moves.items():
        cut_short(folder / old, tmp_path / new)
    on_ranks(ranks, train_layouts, database.path, tmp_path, {x: LAYOUTS[ranks][x] for x in moves})
    for new in moves:
        assert not (tmp_path / f"{new}.gradients").exists()  # it did not start again
        assert_follows_one_process(tmp_path / new, folder / "alone")


def test_half_precision_under_every_kind_of_split_follows_the_curve(folder, database, tmp_path):
    layouts = {
        "mixed": (TENSOR, SEQUENCE, PIPELINE, "data.micro_batch_size=4", "trainer.precision=bf16"),
        "true": (PIPELINE, CONTEXT, "data.micro_batch_size=4", "trainer.precision=bf16-true"),
        "sharded": (SHARDED, TENSOR, "trainer.precision=bf16"),
    }
    on_ranks(4, train_layouts, database.path, tmp_path, layouts)
    for name in layouts:
        torch.testing.assert_close(
            curve(tmp_path / name), curve(folder / "alone"), atol=0.05, rtol=0
        )

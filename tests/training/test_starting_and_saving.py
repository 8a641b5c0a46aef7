"""What a run holds while it starts, and what it does while it saves."""

import shutil
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.memory import peak_bytes
from retro import RetroConfig
from retro.checkpoint import training_state
from retro.config import ParallelConfig
from retro.model.drawn import Drawn
from retro.model.loading import meta_model
from retro.parallel.groups import Groups, initialize_groups
from retro.parallel.sharding import local
from retro.planning import hardware
from retro.training import RetroModule
from retro.training.building import Builder
from tests.helpers import small_config
from tests.ranks import on_ranks
from tests.training.runs import assert_same_outcome, train


def bytes_beyond_own_shards(layouts):
    """For each layout: the peak while a rank builds, less its shards, in largest tensors."""
    dist.init_process_group("gloo")
    config, found = RetroConfig(vocab_size=4096, hidden_size=512, num_layers=6), []
    largest = max(x.nbytes for x in meta_model(config, Groups()).parameters())
    for layout in layouts:

        def build(config, layout=layout):
            builder = Builder(config, False, initialize_groups(layout), layout)
            return builder.load(Drawn.of(config, 0), resumes=False)

        build(small_config(num_layers=4))  # which loads the code
        built = []
        peak = peak_bytes(lambda built=built, build=build: built.append(build(config)))
        found.append((peak - sum(local(x).nbytes for x in built[0].parameters())) / largest)
    return found


def test_a_rank_starts_with_one_whole_tensor_beside_its_shards():
    layouts = [
        ParallelConfig(**x) for x in ({"shard_weights": True}, {"tensor": 2}, {"pipeline": 2})
    ]
    for found in on_ranks(2, bytes_beyond_own_shards, layouts):
        assert max(found) < 1.5  # and a layer with cross-attention is two such tensors


def test_a_resumed_run_draws_nothing(plain, database, tmp_path):
    ignored = shutil.ignore_patterns("model", "step-00000010")
    run = shutil.copytree(plain, tmp_path / "run", ignore=ignored)
    with mock.patch.object(torch.Tensor, "normal_", side_effect=AssertionError("it draws")):
        assert "step-00000009" in train(database.path, run).stderr
        with pytest.raises(AssertionError, match="it draws"):
            train(database.path, tmp_path / "new")
    assert_same_outcome(run, plain, tolerance=0)


def test_a_checkpoint_has_its_own_steps_state_though_training_goes_on(plain, database, tmp_path):
    run, has_gone_on, seen = tmp_path / "run", threading.Event(), []
    write = training_state.write_file

    def write_late(*arguments):
        assert has_gone_on.wait(60), "training waits for the file"
        write(*arguments)

    def watch(module, *_):
        if module.global_step == 5:
            seen.extend((run / "checkpoints").iterdir())
            has_gone_on.set()

    with (
        mock.patch.object(training_state, "write_file", write_late),
        mock.patch.object(RetroModule, "on_train_batch_start", watch),
    ):
        train(database.path, run, "checkpoint.keep=9")
    assert not seen
    ignored = shutil.ignore_patterns("model", "step-*[069]")
    rewound = shutil.copytree(run, tmp_path / "rewound", ignore=ignored)
    assert "step-00000003" in train(database.path, rewound).stderr
    assert_same_outcome(rewound, plain, tolerance=0)


@pytest.mark.parametrize("is_short_of_memory", [False, True])
def test_training_can_wait_for_the_file(is_short_of_memory, database, tmp_path, monkeypatch):
    overrides = ["trainer.max_steps=4"]
    if is_short_of_memory:
        monkeypatch.setattr(hardware, "_host_memory", lambda: 2**30)
        monkeypatch.setattr("retro.planning.plan.checkpoint_bytes", lambda _: 2**30)
    else:
        overrides.append("checkpoint.background=false")
    write, threads = training_state.write_file, []

    def note_thread(*arguments):
        threads.append(threading.current_thread())
        write(*arguments)

    monkeypatch.setattr(training_state, "write_file", note_thread)
    said = train(database.path, tmp_path, *overrides).stderr
    assert threads == [threading.current_thread()] * 2
    assert ("memory is too short" in said) == is_short_of_memory

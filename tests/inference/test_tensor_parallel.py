import os

import pytest
import torch
import torch.distributed as dist

from retro import Engine, RetroError, SamplingParams
from retro.inference import executors
from retro.inference.drafter import Guess
from tests.helpers import lively_model, run_command
from tests.inference.engines import GREEDY, model_for
from tests.ranks import on_ranks

OPTIONS = {"num_heads": 6, "num_kv_heads": 3, "hidden_size": 24, "copy_head": True}
OPTIONS["suffix_head"] = True


def command(trained, database, *words):
    prompt = "--prompt=abc def ghij abc de fgh", "--seed=1", "--top-k=20", "--precision=32"
    return "generate", trained, "--db", database.path, *prompt, "--json", *words


def test_the_command_gives_the_tokens_of_one_rank(trained, database):
    expected = run_command(*command(trained, database)).json()
    assert run_command(*command(trained, database, "--tensor-parallel=2")).json() == expected
    assert expected["sources"][0]


def test_an_engine_starts_and_stops_its_own_workers(database, text):
    model, prompts = model_for(database, **OPTIONS), [text[:n] for n in (0, 9, 30)]
    with Engine(model, database, 3, 7, 70, tensor_parallel=2) as engine:
        assert engine.generate(prompts, GREEDY) == Engine(model, database).generate(prompts, GREEDY)
        processes = engine._core.executor.workers.processes
    assert [process.poll() is None for process in processes] == [False, False]
    assert not dist.is_initialized()
    with pytest.raises(RetroError, match="have been stopped"):
        engine.generate(prompts, GREEDY)


@pytest.mark.parametrize("name", ["generate", "serve"])
def test_an_unexpected_error_in_a_worker_is_one_line(trained, monkeypatch, name):
    def fail(*_):
        raise IndexError("a fault of ours")

    # `generate` meets it in a step, and `serve` while loading.
    monkeypatch.setattr(executors, "_execute_in_worker", fail)
    if name == "serve":
        monkeypatch.setattr(executors, "_load_in_worker", fail)
    option = "--port=0" if name == "serve" else "--prompt=abc"
    run_command(name, trained, option, "--tensor-parallel=2").assert_refused(
        "a tensor-parallel worker failed (a fault of ours)"
    )


def on_each_rank(model_settings, path, prompts, words):
    engine = Engine(lively_model(**model_settings, **OPTIONS), path, tensor_parallel=2)
    torch.manual_seed(int(os.environ["RANK"]))
    # The ranks' guesses differ, as they do while only one has seen an edit of the database.
    guess = Guess(0.9 * (os.environ["RANK"] == "0"), 5)
    engine._core.drafter._guesses = lambda states, _: [guess] * len(states)
    drawn = engine.generate(prompts, SamplingParams(max_new_tokens=9))
    heads = engine._core.executor.runner.cache.keys_and_values.shape[-2]
    return engine.generate(prompts, GREEDY), drawn, heads, run_command(*words).stdout


def test_under_torchrun_the_ranks_that_exist_are_used(database, text, trained):
    prompts, words = [text[:9], text[:30]], command(trained, database)
    first, second = on_ranks(
        2,
        on_each_rank,
        database.model_settings(),
        database.path,
        prompts,
        (*words, "--tensor-parallel=2"),
    )
    assert first[:3] == second[:3]
    assert first[0] == Engine(model_for(database, **OPTIONS), database).generate(prompts, GREEDY)
    assert first[2] == 2  # of the three key-value heads
    assert (first[3], second[3]) == (run_command(*words).stdout, "")

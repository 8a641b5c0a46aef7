"""How calls of different sizes share steps. No model runs, so these can have real sizes."""

import random
from unittest import mock

import pytest

from retro import SamplingParams
from retro.config.serving import ServerConfig
from retro.inference.core import EngineCore
from retro.inference.scheduled import StepOutput
from retro.inference.sizes import choose_sizes, default_prefill_tokens

PREFILL = 256
SCORES = PREFILL * 2048


class Recorder:
    is_in_lockstep = True  # so that each step waits for its searches

    def __init__(self, model, config):
        self.model, self.sizes, self.steps = model, choose_sizes(model, config), []

    def execute_model(self, step, meanwhile):
        decoded = step.decoding.positions.tolist() if step.decoding else []
        self.steps.append([(n, n + 1) for n in decoded] + [(x.start, x.end) for x in step.prefills])
        draws = len(decoded) + sum(x.samples for x in step.prefills)
        return StepOutput([5] * draws, {}, [[] for _ in step.prefills])


def core_for(model, db=None, **settings):
    config = ServerConfig(prefill_tokens=PREFILL, speculate=False, **settings)
    return EngineCore(Recorder(model, config), db, config)


def call(core, length, new, n=1, seed=0):
    tokens = random.Random(seed).choices(range(3, 400), k=length)
    prompt = core.input_processor.process(tokens, None, None, None)
    params = SamplingParams(max_new_tokens=new, temperature=0)
    core.add_requests(*(requests := [core.make_request(prompt, params) for _ in range(n)]))
    return requests


def steps_for(core, requests, meanwhile=lambda: None):
    for step in range(1, 5000):
        meanwhile()
        core.step()
        if all(request.is_finished for request in requests):
            return step
    raise AssertionError("it starves")


@pytest.mark.parametrize(
    "heavy",
    [
        [(1, 900, 288)],
        [(1, 1500, 1)] * 288,
        [(3, 4, 288)],
        [(60_000, 1, 1)] * 8,
        [(65_535, 1, 1)],
        [(2040, 8, 1)] * 64,
        [(1, 2**power, 1) for power in range(5, 15)] * 20,
    ],
    ids=["choices", "calls", "short choices", "prompts", "all blocks", "both", "every size"],
)
@pytest.mark.parametrize("max_batch_size", [1, 32])
def test_a_small_call_joins_the_next_step_behind_any_large_ones(model, heavy, max_batch_size):
    core = core_for(model, max_batch_size=max_batch_size)
    for seed, shape in enumerate(heavy):
        call(core, *shape, seed)
    for _ in range(3):
        for _ in range(4):
            core.step()
        assert steps_for(core, call(core, 7, 1)) == 1


@pytest.mark.parametrize(("blocked", "new"), [(9000, 1024), (40_000, 4096)])
def test_a_chat_does_not_wait_behind_a_prompt_that_lacks_blocks(model, blocked, new):
    core = core_for(model)
    for seed, shape in enumerate([(62_000, 3500), *[(blocked, 1)] * 10]):
        call(core, *shape, seed=seed)
        core.step()
    (chat,) = call(core, 7, new)
    core.step()
    assert len(chat.tokens) == 8


@pytest.mark.parametrize("seed", range(40))
def test_calls_of_any_sizes_all_finish_in_a_tight_cache(model, seed):
    rng = random.Random(seed)
    core, requests = core_for(model, cache_tokens=512, max_batch_size=rng.choice([2, 8])), []
    for number in range(14):
        shape = rng.choice([3, 30, 70, 300]), rng.choice([1, 20, 100]), rng.choice([1, 3])
        requests += call(core, *shape, seed=number)
        for _ in range(rng.choice([0, 1, 30])):
            core.step()
    assert steps_for(core, requests) < 4000


def test_a_small_calls_own_step_computes_no_large_prompt_unless_the_last_was_such(model):
    core = core_for(model)
    call(core, 5000, 1)
    for _ in range(4):
        call(core, 7, 1)
        core.step()
    tokens = [sum(end - start for start, end in step) for step in core.executor.steps]
    assert tokens == [7, PREFILL, 7, PREFILL]


def test_a_large_call_advances_through_a_flood_of_small_ones(model):
    core = core_for(model, cache_tokens=4096)

    def flood():
        while core.scheduler.num_waiting < 64:
            call(core, 30, random.choice([2, 3]), seed=random.random())

    random.seed(0)
    steps_for(core, call(core, 1, 10), flood)
    assert steps_for(core, call(core, 3500, 10), flood) < 3 * (3500 / (PREFILL / 2) + 10)


def test_a_step_deep_in_a_prompt_does_no_more_work_than_an_early_one(model):
    core = core_for(model)
    steps_for(core, call(core, 20_000, 4, n=32))
    steps = core.executor.steps
    assert steps[0] == [(0, PREFILL)]
    assert max(sum((end - start + 4) * end for start, end in step) for step in steps) <= SCORES
    assert sum(end - start for step in steps for start, end in step) < 20_000 + 32 * 20  # shared


def test_a_long_prompt_is_searched_for_over_many_steps(model, database):
    core = core_for(model, database)
    with mock.patch.object(database, "search_chunks", wraps=database.search_chunks) as search:
        (long,) = call(core, 4000, 0)
        assert steps_for(core, call(core, 9, 1)) == 1 < steps_for(core, [long])
    assert len(long.take_output().sources) == 4000 // 8
    assert max(len(x.args[0]) for x in search.call_args_list) == 4 * PREFILL // 8


@pytest.mark.parametrize("clients", [32, 64])
def test_a_load_test_of_mixed_lengths_fills_every_slot(model, clients):
    core, rng, requests = core_for(model), random.Random(0), []
    wanted = 0
    for _ in range(600):
        requests = [request for request in requests if not request.is_finished]
        while len(requests) < clients:
            length, new = rng.randint(16, 128), rng.randint(16, 256)
            requests += call(core, length, new, seed=rng.random())
            wanted += length + new
        core.step()
    steps = core.executor.steps
    assert sum(map(len, steps[20:])) > 0.99 * 32 * len(steps[20:])
    assert core.scheduler.num_preemptions * 16 < 0.02 * wanted  # each may cost a block


@pytest.mark.parametrize(("weights", "tokens"), [(10**6, 1024), (135 * 10**6, 256), (10**10, 64)])
def test_a_cpus_step_has_fewer_tokens_for_a_larger_model(weights, tokens):
    assert default_prefill_tokens(weights, is_on_gpu=False) == tokens

import dataclasses
import functools
import pickle
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retro import Engine, SamplingParams
from retro.config import DatabaseConfig
from retro.corpus.corpus import Corpus
from retro.inference.block_manager import BlockManager
from retro.inference.drafter import Drafter, Guess
from retro.retrieval.build.prepare import prepare
from tests.helpers import documents
from tests.inference.engines import GREEDY, force_output, is_all_free, poisoned

OPTIONS = [
    {},
    {"align": True},
    {"contexts": []},
    {"contexts": [[5, 6, 7]]},
    {"document_prefixes": "1"},
]
# Prompts are prefixes of two texts, so that many share blocks.
asks = st.tuples(
    st.sampled_from([0, 3]),
    st.integers(0, 30),
    st.integers(0, 14),
    st.sampled_from([0, 1.0]),
    st.integers(0, len(OPTIONS) - 1),
)


def request_for(core, text, offset, length, new, temperature, option):
    options = {"align": None, "contexts": None, "document_prefixes": None} | OPTIONS[option]
    prompt = core.input_processor.process(text[offset : offset + length], *options.values())
    params = SamplingParams(
        max_new_tokens=new,
        temperature=temperature,
        seed=length,
        prompt_logprobs=None if new % 3 else 0,
    )
    return core.make_request(prompt, params)


class MostlyRight(Drafter):
    """Guesses the known outputs of requests, but for every fifth token."""

    def __init__(self, core, outputs):
        super().__init__(core.model_config, 0, is_on_gpu=False, ignores_load=True)
        self.texts = {request: request.prompt.tokens + x for request, x in outputs.items()}

    def _guesses(self, states, look_ups):
        ends = [(self.texts[x.request], len(x.tokens) + len(x.draft)) for x in states]
        return [Guess(1.0, text[n] if n < len(text) and n % 5 else 9) for text, n in ends]


@pytest.fixture(scope="module")
def alone(model, database, text):
    @functools.cache
    def answer(ask):
        core = Engine(model, database, 1, 64, 64, speculate=False)._core
        core.add_requests(request := request_for(core, text, *ask))
        while not request.is_finished:
            core.step()
        return request.take_output()

    return answer


@mock.patch("retro.inference.core._MAX_SITTING_OUT", 1)
@pytest.mark.parametrize("speculate", [False, True])
@given(
    arrivals=st.lists(
        st.tuples(st.integers(0, 12), asks, st.none() | st.integers(0, 40)), min_size=2, max_size=7
    ),
    batch_size=st.integers(1, 5),
    block_size=st.sampled_from([1, 7, 16, 64]),
    blocks_to_spare=st.integers(0, 3),
    prefill_tokens=st.sampled_from([1, 5, 13, 100]),
    is_on_gpu=st.booleans(),
)
def test_every_request_gets_what_it_would_alone(
    model,
    database,
    text,
    alone,
    speculate,
    arrivals,
    batch_size,
    block_size,
    blocks_to_spare,
    prefill_tokens,
    is_on_gpu,
):
    longest = max(ask[1] // 8 * 8 + 8 + ask[2] for _, ask, _ in arrivals)
    cache_tokens = (-(-longest // block_size) + blocks_to_spare) * block_size
    options = {"prefill_tokens": prefill_tokens, "speculate": speculate}
    engine = poisoned(Engine(model, database, batch_size, block_size, cache_tokens, **options))
    core = engine._core
    core.sizes = dataclasses.replace(core.sizes, is_on_gpu=is_on_gpu)  # where searches overlap
    requests = [request_for(core, text, *ask) for _, ask, _ in arrivals]
    if speculate:
        outputs = (alone(ask).token_ids for _, ask, _ in arrivals)
        core.drafter = MostlyRight(core, dict(zip(requests, outputs, strict=True)))
    for step in range(400):
        for request, (arrival, _, patience) in zip(requests, arrivals, strict=True):
            if step == arrival:
                core.add_requests(request)
            if patience is not None and step == arrival + patience:
                core.abort_requests([request])
        core.step()
        if step > 12 and not core.scheduler.has_unfinished_requests():
            break
    assert is_all_free(engine)
    for request, (_, ask, _) in zip(requests, arrivals, strict=True):
        found, expected = request.take_output(), alone(ask)
        if request.is_aborted:
            assert found.token_ids == expected.token_ids[: len(found.token_ids)]
            continue
        unscored = (dataclasses.replace(x, prompt_logprobs=[]) for x in (found, expected))
        assert next(unscored) == next(unscored)
        scores, wanted = ([entry.logprob for entry in x.prompt_logprobs] for x in (found, expected))
        assert scores == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("block_size", [1, 7, 16])
def test_preemption_changes_no_token(model, database, text, block_size):
    prompts = [text[n : n + 9] for n in range(6)]
    params = [SamplingParams(max_new_tokens=38, seed=n, ignore_eos=True) for n in range(6)]
    engine = poisoned(Engine(model, database, 4, block_size, 84))
    assert engine.generate(prompts, params) == Engine(model, database).generate(prompts, params)
    assert engine._core.scheduler.num_preemptions > 0
    assert is_all_free(engine)


def test_a_decoding_step_carries_no_more_for_a_long_text(model, text):
    def bytes_sent(prompt_length):
        engine = Engine(model, speculate=False)
        runner = engine._core.executor.runner
        with mock.patch.object(runner, "execute_model", wraps=runner.execute_model) as execute:
            engine.generate([(text * 99)[:prompt_length]], GREEDY)
        return len(pickle.dumps(execute.call_args.args[0]))

    assert bytes_sent(8) == bytes_sent(3000)


def passes_of(module):
    """Return a list that will collect the shapes of a module's inputs, and its hook."""
    shapes = []
    return shapes, module.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))


def test_prompts_are_packed_and_long_ones_cut_up(model, database, text):
    engine = Engine(model, database, prefill_tokens=16)
    shapes, hook = passes_of(model.layers[0].attention)
    with hook:
        engine.generate(
            [text[:3], text[5:10], text[20:50]], dataclasses.replace(GREEDY, max_new_tokens=2)
        )
    assert [tuple(shape[:2]) for shape in shapes] == [(1, n) for n in (3 + 5 + 8, 2, 16, 6, 1)]


def test_a_boundary_takes_one_search_and_each_chunk_is_encoded_once(
    model, database, text, monkeypatch
):
    force_output(monkeypatch, text[:1])
    engine = Engine(model, database)
    (encoded, hook), (projected, other) = map(
        passes_of, (model.encoder, model.layers[2].cross_attention.key_value)
    )
    with (
        hook,
        other,
        mock.patch.object(database, "search_chunks", wraps=database.search_chunks) as search,
    ):
        engine.generate(
            [text[n : n + 5] for n in range(3)], dataclasses.replace(GREEDY, max_new_tokens=14)
        )
    assert [len(call.args[0]) for call in search.call_args_list] == [3, 1]  # three alike
    assert [shape[0] for shape in encoded] == [shape[0] for shape in projected] == [3, 3]


def test_a_shared_prefix_is_computed_once_even_within_a_step(model, database, text):
    prompts = [[*text[:30], last] for last in (5, 6, 7)]
    engine = poisoned(Engine(model, database, block_size=4))
    shapes, hook = passes_of(model.layers[0].attention)
    with hook:
        together = engine.generate(prompts, GREEDY)
    assert shapes[0][1] == 31 + 3 + 3
    assert together == [Engine(model, database).generate([x], GREEDY)[0] for x in prompts]


def test_an_edited_database_serves_no_stale_state(model, database, text, tmp_path):
    (tmp_path / "corpus").mkdir()
    for name, content in documents():
        (tmp_path / "corpus" / name).write_text(content.replace(" a", " j"))
    settings = DatabaseConfig(chunk_size=8)
    edited = prepare(Corpus((tmp_path / "corpus",)), tmp_path / "db", settings, database.tokenizer)
    model.save_pretrained(tmp_path / "model")
    params = dataclasses.replace(GREEDY, logprobs=0)

    def scores(engine):
        return [entry.logprob for entry in engine.generate([text[:41]], params)[0].logprobs]

    engine = Engine(tmp_path / "model", database, block_size=4, precision="32")
    before = scores(engine)
    assert scores(engine) == pytest.approx(before, abs=1e-4)
    assert engine._core.scheduler.num_cached_tokens == 40
    engine.db = edited
    after = scores(engine)
    assert after == pytest.approx(scores(Engine(model, edited)), abs=1e-4)
    assert after != pytest.approx(before, abs=1e-2)


def test_streams_share_a_batch_and_closing_one_frees_its_blocks(model, database, text):
    engine = Engine(model, database, speculate=False)
    (whole,) = engine.generate([text[:9]], GREEDY)
    kept, dropped = engine.stream(text[:9], GREEDY), engine.stream(text[20:30], GREEDY)
    parts = [next(kept)]
    next(dropped), next(dropped), next(dropped)
    dropped.close()
    assert len(engine._core.scheduler.running) == 1
    parts += kept
    assert [len(part.token_ids) for part in parts] == [1, 3] + [1] * 16
    assert [part.finish_reason for part in parts] == [None] * 17 + ["length"]
    assert "".join(part.text for part in parts) == whole.text
    assert [chunk for part in parts for chunk in part.sources] == whole.sources
    assert is_all_free(engine)


def test_an_interrupted_step_leaves_nothing_half_computed(model, database, text):
    engine = poisoned(Engine(model, database, block_size=2))
    other = engine.stream(text[40:50], GREEDY)
    tokens = next(other).token_ids
    with (
        mock.patch.object(model.layers[1].attention, "forward", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        engine.generate([text[:20]], GREEDY)
    again, rest = Engine(model, database).generate([text[:20], text[40:50]], GREEDY)
    assert engine.generate([text[:20]], GREEDY) == [again]
    assert tokens + [token for part in other for token in part.token_ids] == rest.token_ids
    assert is_all_free(engine)


def test_old_prefixes_take_memory_in_proportion_to_what_requests_need():
    block_manager, written = BlockManager(1000, always_cached=5), set()
    for request in range(200):
        written.update(blocks := block_manager.allocate(3))
        for block in blocks:
            block_manager.cache_block(block, bytes([request, block]))
        block_manager.free(blocks)
    assert (len(written), block_manager.num_free_blocks) == (2 * 3 + 5, 1000)
    assert len(set(block_manager.allocate(1000))) == 1000

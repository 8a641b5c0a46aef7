import dataclasses
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retro import Engine, RetroError, SamplingParams
from retro.inference import runner
from retro.inference.sampler import Draws, Sampler, apply_penalties
from retro.ops.sampling import sampling_weights
from tests.helpers import DEVICES
from tests.hugging_face import log_p, tiny_model
from tests.inference.engines import assert_follows, force_output, model_for


def draws_from(logits, params, seeds, positions):
    """Draw from one row of `logits` for each pair of a seed and a position."""
    sampler = Sampler(seeds)
    for seed in range(seeds):
        sampler.admit(seed, params, seed, 0)
    slots, columns = np.indices((seeds, positions)).reshape(2, -1)
    draws = Draws(np.arange(len(slots)), slots, columns)
    tokens, _ = sampler.sample(logits.expand(len(slots), -1), draws, None)
    return np.reshape(tokens, (seeds, positions))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 9, 1), (2, 0, 0.6), (0.7, 20, 0.9)]
)
def test_draws_follow_the_distribution(temperature, top_k, top_p, device):
    logits = 1.5 * torch.randn(300)
    params = SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p)
    tokens = draws_from(logits.to(device), params, 200, 200)
    weights = sampling_weights(logits[None], torch.tensor([[temperature, top_k, top_p]]))[0]
    assert_follows(Counter(tokens.ravel().tolist()), dict(enumerate(weights.tolist())))


def test_neighbouring_seeds_and_positions_draw_independently():
    tokens = draws_from(torch.zeros(6), SamplingParams(), 150, 150)
    uniform = dict.fromkeys(range(36), 1)
    for first, second in (
        (tokens[::2], tokens[1::2]),
        (tokens[:, ::2], tokens[:, 1::2]),
        (tokens[1::2, :-1], tokens[::2, 1:]),  # whose seed plus position is the same
    ):
        assert_follows(Counter((6 * first + second).ravel().tolist()), uniform)


def test_extreme_temperatures_draw_as_their_limits_do():
    logits = torch.tensor([0.0, 1.0, -torch.inf])
    assert set(draws_from(logits, SamplingParams(temperature=1e-300), 9, 9).flat) == {1}
    assert set(draws_from(logits, SamplingParams(temperature=1e300), 9, 9).flat) == {0, 1}


@pytest.mark.parametrize(
    ("top_k", "top_p", "penalty"),
    [(0, 1, 1.3), (5, 1, 1), (0, 0.3, 0.8), (0, 0.99, 1), (40, 0.8, 2), (0, 0, 1), (9999, 1, 1)],
)
def test_the_distribution_is_that_of_transformers(top_k, top_p, penalty):
    from transformers import generation

    logits, seen = 2 * torch.randn(1, 5000), torch.randint(5000, (1, 900))
    steps = [
        generation.RepetitionPenaltyLogitsProcessor(float(penalty)),
        generation.TemperatureLogitsWarper(0.7),
        generation.TopKLogitsWarper(top_k or 5000),
        generation.TopPLogitsWarper(top_p),
    ]
    expected = generation.LogitsProcessorList(steps)(seen, logits.double()).softmax(-1)
    padded = torch.cat([torch.tensor([[-1]]), seen], dim=1)
    is_output = torch.arange(901)[None] >= 400
    penalized = apply_penalties(logits, torch.tensor([[penalty, 0, 0]]), padded, is_output)
    weights = sampling_weights(penalized, torch.tensor([[0.7, top_k, top_p]])).double()
    torch.testing.assert_close(weights / weights.sum(), expected, atol=1e-12, rtol=1e-4)


def test_presence_and_frequency_count_only_the_output():
    penalties, texts = torch.tensor([[1, 0.5, 2]]), torch.tensor([[0, 1, 2, 2]])
    penalized = apply_penalties(torch.zeros(1, 4), penalties, texts, torch.arange(4)[None] >= 1)
    assert penalized.tolist() == [[0, -2.5, -4.5, 0]]


@pytest.mark.parametrize("device", DEVICES)
def test_penalties_count_each_requests_own_tokens(database, text, device):
    model = model_for(database, cross_attention_layers=()).to(device)
    penalties = [(1.3, 0, 0), (1, 0, 0), (1, -0.5, 0.2), (0.7, 0, -0.1)]
    names = "repetition_penalty", "presence_penalty", "frequency_penalty"
    greedy = SamplingParams(max_new_tokens=30, temperature=0, ignore_eos=True)
    params = [dataclasses.replace(greedy, **dict(zip(names, x, strict=True))) for x in penalties]
    prompts = [text[n : 3 * n + 4] for n in range(4)]
    completions = Engine(model, speculate=True).generate(prompts, params)
    for prompt, own, completion in zip(prompts, penalties, completions, strict=True):
        (repetition, presence, frequency), output = own, completion.token_ids
        rows = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].tolist()
        for count, logits in enumerate(rows):
            for token in {*prompt, *output[:count]}:
                logits[token] *= 1 / repetition if logits[token] > 0 else repetition
                times = output[:count].count(token)
                logits[token] -= presence * bool(times) + frequency * times
            assert output[count] == np.argmax(logits)


def test_a_draw_depends_on_the_seed_and_the_position_alone(model):
    params = SamplingParams(max_new_tokens=12, seed=7, ignore_eos=True)
    whole = Engine(model).generate([[5]], params)[0].token_ids
    rest = Engine(model).generate([[6, 7], [5, *whole[:4]]], params)[1].token_ids
    assert rest[:8] == whole[4:]


def test_log_probabilities_are_those_of_transformers(monkeypatch):
    monkeypatch.setattr(runner, "_SCORED_AT_ONCE", 3)
    theirs, prompt = tiny_model(), list(range(5, 25))
    params = SamplingParams(
        max_new_tokens=6, temperature=2, top_k=9, logprobs=3, prompt_logprobs=3, ignore_eos=True
    )
    first, second = Engine(theirs, block_size=2, prefill_tokens=7).generate([prompt] * 2, params)
    assert first.token_ids != second.token_ids
    for completion in (first, second):
        tokens = prompt + completion.token_ids
        start, *entries = completion.prompt_logprobs + completion.logprobs
        assert (start.token_id, start.logprob) == (5, None)
        for entry, token, row in zip(
            entries, tokens[1:], log_p(theirs, torch.tensor([tokens]))[0, :-1], strict=True
        ):
            assert (entry.token_id, entry.logprob) == (
                token,
                pytest.approx(row[token].item(), abs=1e-5),
            )
            values, ids = (x.tolist() for x in row.topk(3))
            assert entry.top == pytest.approx(dict(zip(ids, values, strict=True)), abs=1e-5)


@given(
    said=st.text("ab é☃𝄞\n", min_size=1, max_size=14),
    stops=st.lists(st.text("ab é☃", min_size=1, max_size=3), max_size=2),
    kind=st.sampled_from([0, 1]),
)
def test_streamed_text_is_whole_characters_up_to_the_first_stop(
    database, llama_database, said, stops, kind
):
    engine = Engine(model_for(chosen := llama_database if kind else database), chosen)
    planned = engine.tokenizer.encode(said)
    expected = said
    for count in range(len(planned) + 1):
        so_far = engine.tokenizer.decode(planned[:count])
        stop_starts = [so_far.find(stop) for stop in stops if stop in so_far]
        if stop_starts and not so_far.endswith("\ufffd"):
            expected = so_far[: min(stop_starts)]
            break
    params = SamplingParams(max_new_tokens=len(planned), stop=stops)
    with pytest.MonkeyPatch.context() as patch:
        force_output(patch, planned)
        parts, (whole,) = list(engine.stream("a ☃", params)), engine.generate(["a ☃"], params)
    assert "".join(part.text for part in parts) == whole.text == expected
    assert whole.finish_reason == ("length" if expected == said else "stop")


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 1.1},
        {"top_k": -1},
        {"stop": [""]},
        {"stop": [3]},
        {"repetition_penalty": 0},
        {"logprobs": -1},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(RetroError, match=f"^`{next(iter(options))}` is"):
        SamplingParams(**options)

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retro import Engine, RetroError, SamplingParams
from retro.inference import runner
from retro.inference.sampler import apply_penalties, sample
from tests.hugging_face import log_p, tiny_model
from tests.inference.engines import model_for


def test_temperature_scales_the_logits():
    logits = torch.tensor([0.25, 0.75]).log()
    draws = [sample(logits, SamplingParams(temperature=0.5), None) for _ in range(2000)]
    assert sum(draws) / 2000 == pytest.approx(0.9, abs=0.03)
    assert sample(logits, SamplingParams(temperature=1e-300), None) == 1


@pytest.mark.parametrize(
    ("top_k", "top_p", "penalty"),
    [(0, 1, 1.3), (5, 1, 1), (0, 0.3, 0.8), (0, 0.99, 1), (40, 0.8, 2), (0, 0, 1), (9999, 1, 1)],
)
def test_the_distribution_is_that_of_transformers(top_k, top_p, penalty, monkeypatch):
    from transformers import generation

    logits, seen = 2 * torch.randn(5000), torch.randint(5000, (1, 900))
    steps = [
        generation.RepetitionPenaltyLogitsProcessor(float(penalty)),
        generation.TemperatureLogitsWarper(0.7),
        generation.TopKLogitsWarper(top_k or 5000),
        generation.TopPLogitsWarper(top_p),
    ]
    expected = generation.LogitsProcessorList(steps)(seen, logits[None].double())[0].softmax(-1)
    drawn_from = []
    monkeypatch.setattr(torch, "multinomial", lambda p, *_, **__: drawn_from.append(p) or 0)
    params = SamplingParams(temperature=0.7, top_k=top_k, top_p=top_p, repetition_penalty=penalty)
    sample(apply_penalties(logits, params, [-1, *seen[0].tolist()], 400), params, None)
    torch.testing.assert_close(drawn_from[0] / drawn_from[0].sum(), expected, atol=1e-12, rtol=1e-4)


def test_presence_and_frequency_count_only_the_output():
    params = SamplingParams(presence_penalty=0.5, frequency_penalty=2)
    assert apply_penalties(torch.zeros(4), params, [0, 1, 2, 2], 1).tolist() == [0, -2.5, -4.5, 0]


def test_a_seed_gives_the_draws_of_one_generator(model):
    params = SamplingParams(max_new_tokens=12, seed=7, ignore_eos=True)
    tokens, generator = [5], torch.Generator().manual_seed(7)
    for _ in range(12):
        p = model(torch.tensor([tokens])).logits[0, -1].double().softmax(-1)
        tokens.append(int(torch.multinomial(p, 1, generator=generator)))
    assert Engine(model).generate([[5]], params)[0].token_ids == tokens[1:]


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
        remaining = iter(planned[:count] * 2)
        patch.setattr(runner, "sample", lambda *_: next(remaining))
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

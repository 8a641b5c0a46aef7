import os
from unittest import mock

import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM

from retro import Engine, RetroError, SamplingParams
from retro.evaluation.harness import RetroLM
from tests.helpers import ROOT, documents

TEXTS = [text for _, text in documents(5)]


def ask(model, kind, arguments):
    requests = [Instance(kind, {}, own, number) for number, own in enumerate(arguments)]
    return getattr(model, kind)(requests, disable_tqdm=True)


def test_without_retrieval_it_is_lm_evals_own_back_end(llama):
    options = f"pretrained={llama},max_length=48,precision=32"
    ours = get_model("retro").create_from_arg_string(options, {"batch_size": 3, "device": "cpu"})
    theirs = HFLM(str(llama), max_length=48, device="cpu")
    texts = [(text,) for text in TEXTS]
    expected = ask(theirs, "loglikelihood_rolling", texts)
    assert ask(ours, "loglikelihood_rolling", texts) == pytest.approx(expected, rel=1e-5)

    prompts = [(text[:150], {"until": ["a"], "max_gen_toks": 6}) for text in TEXTS]
    answers = ask(theirs, "generate_until", prompts)
    assert ask(ours, "generate_until", prompts) == answers

    pairs = [(text[:cut], text[cut : cut + 20]) for text in TEXTS for cut in (0, 9, 75)]
    pairs += [(x[0], answer[:1]) for x, answer in zip(prompts, answers, strict=True) if answer]
    found, expected = (ask(model, "loglikelihood", pairs) for model in (ours, theirs))
    assert found == [(pytest.approx(total, abs=1e-3), is_greedy) for total, is_greedy in expected]


@pytest.mark.parametrize("align", [False, True])
def test_a_position_reads_what_generation_would_have_found_by_then(trained, database, align):
    model = RetroLM(trained, database, max_length=64, align=align, precision=32, batch_size=2)
    engine, greedy = Engine(trained, database, precision="32"), SamplingParams(temperature=0)
    context = database.tokenizer.encode(TEXTS[0])[:13]
    params = SamplingParams(max_new_tokens=24, temperature=0, ignore_eos=True, logprobs=0)
    (completion,) = engine.generate([context], params, align=align)
    requests = [(None, context, completion.token_ids[:count]) for count in (1, 7, 24)]
    for (*_, tokens), found in zip(requests, model._loglikelihood_tokens(requests), strict=True):
        expected = sum(x.logprob for x in completion.logprobs[: len(tokens)])
        assert found == (pytest.approx(expected, abs=1e-3), True)

    (text,) = ask(model, "generate_until", [(TEXTS[0][:30], {"max_gen_toks": 16})])
    assert text
    assert engine.generate([TEXTS[0][:30]], greedy, align=align)[0].text.startswith(text)


def test_the_database_helps_and_what_cannot_be_done_is_refused(trained, database):
    reading, alone = RetroLM(trained, database, stride=16), RetroLM(trained, stride=16)
    found, off = (ask(x, "loglikelihood_rolling", [(TEXTS[0],)])[0] for x in (reading, alone))
    assert found > off + 10
    for options, reason in (({"num_beams": 2}, "num_beams"), ({"max_gen_toks": 32}, "no room")):
        with pytest.raises(RetroError, match=reason):
            ask(reading, "generate_until", [("abc", options)])
    for name, value in (("stride", 12), ("stride", 0), ("max_length", "a"), ("batch_size", -1)):
        with pytest.raises(RetroError, match=f"{name} is"):
            RetroLM(trained, database, **{name: value})


def test_a_whole_text_is_read_in_the_chunks_of_training(trained, database):
    model, tokens = RetroLM(trained, database), database.tokenizer.encode(TEXTS[0])
    with mock.patch.object(database, "search_chunks", wraps=database.search_chunks) as search:
        ask(model, "loglikelihood_rolling", [(TEXTS[0],)])
    assert tokens[:8] in [row for call in search.call_args_list for row in call.args[0].tolist()]


def test_a_continuation_that_merges_with_its_context_is_still_scored(llama):
    model = RetroLM(llama)
    word = next(
        x for x in TEXTS[0].split() if len(model.tok_encode(x)) <= len(model.tok_encode(x[:-1]))
    )
    assert ask(model, "loglikelihood", [(word[:-1], word[-1])])[0][0] < 0


@pytest.mark.skipif(not os.environ.get("RETRO_DOWNLOAD"), reason="set RETRO_DOWNLOAD=1")
def test_distilgpt2_scores_as_in_lm_eval():
    name, texts = "distilbert/distilgpt2", [((ROOT / "LICENSE").read_text(),)]
    models = RetroLM(name, precision=32), HFLM(name, device="cpu")
    ours, theirs = (ask(model, "loglikelihood_rolling", texts)[0] for model in models)
    print(f"{name}: {abs(ours / theirs - 1):.1e}")
    assert ours == pytest.approx(theirs, rel=1e-3)

"""Speculative decoding. `test_batching.py` has it under every schedule."""

import dataclasses
import itertools
import shutil
from collections import Counter

import pytest
import torch

from retro import Database, Engine, RetroModel, SamplingParams
from retro.inference.drafter import MAX_DRAFT, Drafter, Guess
from tests.helpers import AIDS, DEVICES, ROOT, lively_model, run_command
from tests.inference.engines import (
    GREEDY,
    assert_follows,
    force_draws,
    force_output,
    is_all_free,
    model_for,
    poisoned,
)
from tests.retrieval.databases import prose


def drafted_and_accepted(engine):
    return engine._core.scheduler.num_drafted_tokens, engine._core.scheduler.num_accepted_tokens


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"document_prefixes": "1"}, {"contexts": [["abc"]] * 6}])
def test_a_trained_model_writes_the_same_with_drafts(trained, database, text, options, device):
    model = RetroModel.from_pretrained(trained).to(device)
    prompts = [text[17 * n : 20 * n + 3] for n in range(6)]
    params = [
        SamplingParams(max_new_tokens=50, temperature=0.4 * (n % 3), seed=n, logprobs=1, stop="jj")
        for n in range(6)
    ]
    engine = poisoned(Engine(model, database, 4, 3, 300, speculate=True))
    ours = engine.generate(prompts, params, **options)
    plain = Engine(model, database, speculate=False).generate(prompts, params, **options)
    for found, expected in zip(ours, plain, strict=True):
        assert dataclasses.replace(found, logprobs=[]) == dataclasses.replace(expected, logprobs=[])
        scores, wanted = ([entry.logprob for entry in x.logprobs] for x in (found, expected))
        assert scores == pytest.approx(wanted, abs=1e-4)
    drafted, accepted = drafted_and_accepted(engine)
    assert drafted > accepted > 10
    assert is_all_free(engine)


def test_sampling_keeps_its_distribution():
    model = lively_model(vocab_size=5, cross_attention_layers=(), eos_separates_documents=False)
    prompt, outputs = [2, 3, 4] * 4, list(itertools.product(range(5), repeat=3))
    texts = torch.tensor([[*prompt, *output] for output in outputs])
    log_p = model(texts).logits[:, -4:-1].log_softmax(-1).gather(-1, texts[:, -3:, None])
    weights = dict(zip(outputs, log_p.sum((1, 2)).exp().tolist(), strict=True))
    engine = Engine(model, max_batch_size=32, speculate=True)
    params = [SamplingParams(max_new_tokens=4, seed=n, ignore_eos=True) for n in range(3000)]
    completions = engine.generate([prompt] * 3000, params)
    assert_follows(Counter(tuple(x.token_ids[:3]) for x in completions), weights)
    drafted, accepted = drafted_and_accepted(engine)
    assert drafted > 2 * accepted > 400


@pytest.fixture
def plain(database):
    return model_for(database, cross_attention_layers=())


def share_drafted(engine, tokens, prompt_length, monkeypatch, **options):
    """Have the engine write `tokens`, and return the share of them that it had drafted."""
    force_draws(monkeypatch, lambda logits, position: tokens[position])
    new, before = len(tokens) - prompt_length, drafted_and_accepted(engine)[1]
    params = dataclasses.replace(GREEDY, max_new_tokens=new)
    (completion,) = engine.generate([tokens[:prompt_length]], params, align=False, **options)
    assert completion.token_ids == tokens[prompt_length:]
    return (drafted_and_accepted(engine)[1] - before) / new


def test_drafts_come_from_the_text_and_the_passages(plain, database, monkeypatch):
    tokens = list(range(50, 110))
    assert share_drafted(Engine(plain), tokens, 5, monkeypatch) == 0
    assert share_drafted(Engine(plain), tokens * 2, 62, monkeypatch) > 0.7
    reader = Engine(model_for(database, num_neighbors=4, **AIDS))
    assert share_drafted(reader, tokens, 8, monkeypatch, contexts=[[tokens]]) > 0.4


def test_a_plain_model_drafts_from_what_it_may_search(plain, database, tmp_path, monkeypatch):
    copy = Database.open(shutil.copytree(database.path, tmp_path / "db"))
    engine, tokens = Engine(plain, copy), copy.tokenizer.encode(prose(7))[:60]
    assert share_drafted(engine, tokens, 5, monkeypatch) < 0.2
    copy.add({"private/secret": prose(7)})
    assert share_drafted(engine, tokens, 5, monkeypatch) > 0.7
    assert share_drafted(engine, tokens, 5, monkeypatch, contexts=[[]]) < 0.2

    # Or the speed of an answer would tell a client what the other documents hold.
    for engine in (Engine(plain, copy), Engine(model_for(database), copy)):
        assert share_drafted(engine, tokens, 5, monkeypatch, document_prefixes="private/") > 0.6
        assert share_drafted(engine, tokens, 5, monkeypatch, document_prefixes="1") < 0.2

    stream = Engine(plain, copy).stream(tokens[:5], GREEDY)
    shutil.rmtree(copy.path)  # which costs it only its drafts
    assert [token for part in stream for token in part.token_ids] == tokens[5:25]


def test_drafts_do_not_upgrade_a_database(tmp_path):
    stored = ROOT / "tests/stored/0.1.0"
    db = Database.open(shutil.copytree(stored / "llama-db", tmp_path / "db"))
    Engine(stored / "llama", db, speculate=True).generate([[5, 6, 7]], GREEDY)
    assert not db.has_suffix_index


def test_a_request_whose_drafts_fail_drafts_less(plain, monkeypatch):
    force_output(monkeypatch, [5])
    monkeypatch.setattr(Drafter, "_guesses", lambda _, states, __: [Guess(0.9, 6)] * len(states))
    engine = Engine(plain)
    engine.generate([[5]], dataclasses.replace(GREEDY, max_new_tokens=300))
    drafted, accepted = drafted_and_accepted(engine)
    assert accepted == 0
    assert MAX_DRAFT <= drafted < 60  # of 2,000, if it kept trusting its guesses


@pytest.mark.parametrize(
    ("speculate", "batch_size", "drafts"),
    [(None, 1, True), (None, 32, False), (True, 32, True), (False, 1, False)],
)
def test_drafting_follows_the_load(plain, monkeypatch, speculate, batch_size, drafts):
    force_output(monkeypatch, [5])
    engine = Engine(plain, max_batch_size=32, speculate=speculate)
    engine.generate([[5] * 30] * batch_size, GREEDY)
    assert (drafted_and_accepted(engine)[1] > 0) == drafts


def test_a_stop_within_a_draft_drops_the_rest(plain, monkeypatch):
    tokens = list(range(50, 80)) * 2
    force_draws(monkeypatch, lambda logits, position: tokens[position])
    engine, params = Engine(plain), SamplingParams(max_new_tokens=9, stop_ids=[72])
    (completion,) = engine.generate([tokens[:49]], params)
    assert (completion.token_ids, completion.finish_reason) == ([69, 70, 71, 72], "stop")
    assert drafted_and_accepted(engine)[0] > 3


def test_the_command_takes_both_flags(trained, database, monkeypatch):
    asked, initialize = [], Engine.__init__
    monkeypatch.setattr(
        Engine, "__init__", lambda *x, **y: asked.append(y["speculate"]) or initialize(*x, **y)
    )
    words = "generate", trained, "--db", database.path, "--prompt=abc def", "--seed=1", "--json"
    flags = [], ["--speculate"], ["--no-speculate"]
    first, *others = (run_command(*words, "--precision=32", *flag).json() for flag in flags)
    assert (others, asked) == ([first, first], [None, True, False])

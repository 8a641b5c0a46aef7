"""What a suffix head reads in generation, and what the sources say of it."""

import shutil

import pytest
import torch

from retro import Database, Engine, RetroError, RetroModel, SamplingParams
from retro.evaluation.likelihood import TokenWindow, likelihoods
from retro.retrieval.prompts import suffixes_for
from retro.retrieval.suffixes.index import SuffixIndex
from tests.helpers import AIDS, small_config
from tests.inference.engines import GREEDY, model_for
from tests.retrieval.databases import prose

SECRET = prose(7)


@pytest.fixture(scope="module")
def copier(database):
    """An untrained model that follows its longest match."""
    settings = database.model_settings() | {"cross_attention_layers": (), "suffix_head": True}
    model = RetroModel(small_config(**settings)).eval()
    model.suffix_head.direct.data[1] += 3
    return model


@pytest.fixture
def copy(database, tmp_path):
    return Database.open(shutil.copytree(database.path, tmp_path / "db"))


def recites(engine, **options):
    tokens = engine.tokenizer.encode(SECRET)
    (completion,) = engine.generate([tokens[:12]], GREEDY, **options)
    named = {x.document for passages in completion.sources for x in passages if x.score >= 8}
    return completion.token_ids == tokens[12:32], named


def test_edits_and_filters_apply_and_the_document_is_named(copier, copy):
    engine = Engine(copier, copy)
    assert not recites(engine)[0]
    copy.add({"private/secret": SECRET})
    assert recites(engine) == recites(engine, document_prefixes=["private/"])
    assert recites(engine) == (True, {"private/secret"})
    is_recited, named = recites(engine, document_prefixes=["0"])
    assert (is_recited, "private/secret" in named) == (False, False)
    copy.remove("private/secret")
    assert not recites(engine)[0]


def test_contexts_are_read_whole_and_alone(copier, copy):
    copy.add({"secret": SECRET})
    engine, filler = Engine(copier, copy), prose(8, words=300)
    assert recites(engine, contexts=[[filler, SECRET]])[0]
    assert not recites(engine, contexts=[[filler]])[0]
    assert not recites(engine, contexts=[[]])[0]


def test_a_stream_names_the_same_sources(copier, database, text):
    engine = Engine(copier, database)
    (whole,) = engine.generate([text[:13]], GREEDY)
    assert [x for part in engine.stream(text[:13], GREEDY) for x in part.sources] == whole.sources
    assert len(whole.sources) == 33 // 8
    for (match,) in filter(None, whole.sources):
        assert match.text in database.text(match.document)
    assert any(whole.sources)


def test_a_lost_database_fails_the_request(copier, copy, text):
    stream = Engine(copier, copy).stream(text[:9], GREEDY)
    next(stream)
    shutil.rmtree(copy.path)
    with pytest.raises(RetroError, match="db"):
        list(stream)


def test_a_batch_of_different_sources_gives_each_its_own_logits(database, text):
    model = model_for(database, suffix_head=True, cross_attention_layers=())
    params = SamplingParams(max_new_tokens=9, temperature=0, ignore_eos=True, logprobs=0)
    contexts = [None, [text[5:60]], [], None]
    prompts = [text[start : start + 11] for start in (0, 20, 40, 60)]
    completions = Engine(model, database).generate(prompts, params, contexts=contexts)
    for prompt, given, completion in zip(prompts, contexts, completions, strict=True):
        index = database.suffix_index() if given is None else SuffixIndex.of_texts(given, 401)
        tokens = torch.tensor([prompt + completion.token_ids])
        matches = index.look_up(suffixes_for(model.config, tokens.numpy())).matches
        losses = model(tokens, None, tokens.roll(-1), suffix_matches=torch.tensor(matches))
        found = [-x.logprob for x in completion.logprobs]
        assert found == pytest.approx(losses.token_losses[0, 10:-1].tolist(), abs=1e-4)


def test_lm_eval_gives_the_engines_likelihood(database, text):
    model = model_for(database, suffix_head=True, **AIDS)
    params = SamplingParams(max_new_tokens=0, prompt_logprobs=0)
    (scored,) = Engine(model, database).generate([text[:45]], params)
    found, _ = likelihoods(model, database, [TokenWindow(text[:45], 9), TokenWindow(text[:7], 0)])
    expected = sum(x.logprob for x in scored.prompt_logprobs[10:])
    assert found.log_probability == pytest.approx(expected, abs=1e-3)
    assert found.passages[-1][0].score == 32

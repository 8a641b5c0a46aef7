import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from retro import Engine, RetroError, SamplingParams
from retro.inference import engine as engine_module
from retro.inference.sampling import sample
from tests.helpers import AIDS, EOS, PAD, documents, lively_model, needs_cuda

GREEDY = SamplingParams(max_new_tokens=20, temperature=0, ignore_eos=True)


def model_for(database, **changes):
    return lively_model(**database.model_settings(), **changes)


@pytest.fixture(scope="module")
def text(database):
    return database.tokenizer.encode("".join(document.text for document in documents(5)))


@pytest.fixture(scope="module")
def model(database):
    return model_for(database, **AIDS)


def full_logits(model, tokens, sources):
    """An ordinary pass over `tokens`, with the passages that the engine says it read."""
    ids = torch.full((1, len(tokens) // 8, model.config.num_neighbors, 16), PAD)
    for chunk, passages in enumerate(sources):
        for rank, passage in enumerate(passages):
            ids[0, chunk, rank, : len(passage.token_ids)] = torch.tensor(passage.token_ids)
    return model(torch.tensor([tokens], device=model.device), ids.to(model.device)).logits[0].cpu()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("prompt_length", [1, 7, 8, 9, 21])
@pytest.mark.parametrize(
    "options",
    [
        {},
        AIDS | {"num_kv_heads": 2, "encoder_hidden_size": 8, "num_neighbors": 3},
        AIDS | {"encoder_num_layers": 0, "eos_separates_documents": False},
        {"cross_attention_bias_everywhere": True, "align_continuation": False},
        {"cross_attention_layers": ()},
        AIDS | {"parallel_residual": True, "cross_attention_gate": True, "neighbor_ranks": 1},
        {"learned_positions": 2048, "positions_restart": True, "tied_head": False},
        {"norm_placement": "post", "rotary_size": 0, "learned_positions": 2048},
        {"norm_placement": "normformer", "ffn_norm_groups": 2, "attention_dropout": 0.5},
    ],
)
def test_cached_logits_equal_a_full_pass(
    database, text, monkeypatch, options, prompt_length, device
):
    model = model_for(database, **options).to(device)
    tokens = text[:60]
    tokens[18], tokens[35], tokens[36] = EOS, PAD, PAD
    seen = []

    def follow_the_text(logits, temperature, generator):
        seen.append(logits)
        return tokens[prompt_length + len(seen) - 1]

    monkeypatch.setattr(engine_module, "sample", follow_the_text)
    engine = Engine(model, database, block_size=7, cache_tokens=100)
    engine._runner.cache.keys_and_values.fill_(torch.nan)
    params = SamplingParams(max_new_tokens=60 - prompt_length, ignore_eos=True)
    (completion,) = engine.generate([tokens[:prompt_length]], params)
    wanted = [model.config.num_neighbors * model.config.retrieves] * 7
    if model.config.eos_separates_documents:
        wanted[2] = 0
    assert [len(passages) for passages in completion.sources] == wanted
    expected = full_logits(model, tokens, completion.sources)[prompt_length - 1 : -1]
    torch.testing.assert_close(torch.stack(seen), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def alone(model, database, text):
    engine = Engine(model, database)
    return [engine.generate([text[n : 2 * n]], GREEDY)[0] for n in range(20)]


@given(
    lengths=st.lists(st.integers(0, 19), min_size=1, max_size=5),
    block_size=st.sampled_from([1, 7, 16, 64]),
    batch_size=st.integers(1, 4),
    cache_tokens=st.integers(64, 160),
)
def test_batches_and_cache_layouts_change_no_token(
    model, database, text, alone, lengths, block_size, batch_size, cache_tokens
):
    engine = Engine(model, database, batch_size, block_size, cache_tokens)
    engine._runner.cache.keys_and_values.fill_(torch.nan)
    assert engine.generate([text[n : 2 * n] for n in lengths], GREEDY) == [
        alone[n] for n in lengths
    ]
    assert len(engine._allocator.free_blocks) == cache_tokens // block_size


def test_without_a_database_retrieval_is_off(model, text):
    (completion,) = Engine(model, None).generate([text[:10]], GREEDY)
    logits = model(torch.tensor([text[:10] + completion.token_ids])).logits[0]
    assert completion.token_ids == logits[9:-1].argmax(-1).tolist()
    assert (completion.sources, completion.finish_reason) == ([[], [], []], "length")


def test_end_of_text_stops_generation(model, database, monkeypatch):
    planned = [*database.tokenizer.encode(" naïve"), EOS]
    remaining = iter(planned)
    monkeypatch.setattr(engine_module, "sample", lambda *arguments: next(remaining))
    (completion,) = Engine(model, database).generate(["a"])
    assert (completion.text, completion.token_ids) == (" naïve", planned)
    assert completion.finish_reason == "stop"


def test_generation_ends_with_the_learned_positions(database, text):
    engine = Engine(model_for(database, learned_positions=16, sequence_length=16), database)
    (completion,) = engine.generate([text[:10]], GREEDY)
    assert (len(completion.token_ids), completion.finish_reason) == (7, "length")
    with pytest.raises(RetroError, match="17 tokens, and the model has learned 16 positions"):
        engine.generate([text[:17]], GREEDY)


def test_a_seed_repeats_a_sample_in_any_batch(model, database):
    def tokens(prompts, seed):
        params = SamplingParams(max_new_tokens=9, seed=seed)
        return Engine(model, database).generate(prompts, params)[-1].token_ids

    assert tokens(["abc"], 1) == tokens(["other", "abc"], 1) != tokens(["abc"], 2)


def test_temperature_scales_the_logits():
    logits = torch.tensor([0.25, 0.75]).log()
    assert sum(sample(logits, 0.5, None) for _ in range(2000)) / 2000 == pytest.approx(
        0.9, abs=0.03
    )
    assert sample(logits, 1e-300, None) == 1


def test_dropout_is_off_while_generating_and_the_mode_is_kept(database, text):
    model = model_for(database, dropout=0.5).train()
    first, second = Engine(model, database).generate([text[:9]] * 2, GREEDY)
    assert first == second
    assert model.training


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([[5] * 60], "does not fit the cache of 64"),
        ([[401]], "outside the vocabulary"),
        ([5, 6], "list of prompts"),
        (["text"], "no tokenizer"),
    ],
)
def test_a_bad_request_is_refused_at_once(model, prompts, message):
    with pytest.raises(RetroError, match=message):
        Engine(model, None, cache_tokens=64).generate(prompts, GREEDY)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chunk_size": 4}, r"chunk size 4, and .* has 8"),
        ({"vocab_size": 400}, "vocab_size is 400"),
        ({"pad_id": 5}, "pad_id is 5"),
        ({"eos_id": 5}, "eos_id is 5"),
    ],
)
def test_a_model_that_would_misread_the_database_is_refused(database, change, message):
    with pytest.raises(RetroError, match=message):
        Engine(lively_model(**database.model_settings() | change), database)

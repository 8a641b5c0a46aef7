import pytest
import torch

from retro import Engine, RetroError, SamplingParams
from retro.retrieval.prompts import suffixes_for
from tests.helpers import AIDS, EOS, MATCHES, PAD, lively_model, needs_cuda
from tests.inference.engines import GREEDY, force_draws, force_output, model_for, poisoned
from tests.options import GEMMA, MUP, OLMO


def full_logits(model, tokens, sources, database=None):
    """Run an ordinary pass over `tokens`, with the passages that the engine says it read."""
    ids = torch.full((1, len(tokens) // 8, model.config.num_neighbors, 16), PAD)
    for chunk, passages in enumerate(sources):
        for rank, passage in enumerate(passages[: model.config.num_neighbors]):
            ids[0, chunk, rank, : len(passage.token_ids)] = torch.tensor(passage.token_ids)
    tokens, matches = torch.tensor([tokens]), None
    if database:
        found = database.suffix_index().look_up(suffixes_for(model.config, tokens.numpy()))
        matches = torch.from_numpy(found.matches)
    return model(tokens, ids, suffix_matches=matches).logits[0].cpu()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(
    ("prompt_length", "prefill_tokens"), [(1, 9), (7, 3), (8, 8), (9, 99), (21, 99), (45, 11)]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        AIDS | {"num_kv_heads": 2, "encoder_hidden_size": 8, "num_neighbors": 3},
        AIDS | {"encoder_num_layers": 0, "eos_separates_documents": False, "suffix_head": True},
        {"cross_attention_bias_everywhere": True, "align_continuation": False},
        {"cross_attention_layers": ()},
        {"key_offset": True},
        MATCHES | {"num_kv_heads": 2, "num_neighbors": 10, "suffix_head": True, "key_offset": True},
        AIDS | {"parallel_residual": True, "cross_attention_gate": True, "neighbor_ranks": 1},
        {"learned_positions": 2048, "positions_restart": True, "tied_head": False},
        {"norm_placement": "post", "rotary_size": 0, "learned_positions": 2048},
        {"norm_placement": "normformer", "ffn_norm_groups": 2, "attention_dropout": 0.5},
        GEMMA | {"cross_attention_gate": True, "layers_without_rotary": (2,)},
        OLMO | {"rotary_short_length": 60, "lora_rank": 16},
        MUP | {"encoder_num_layers": 1},
    ],
)
def test_cached_logits_equal_a_full_pass(
    database, text, monkeypatch, options, prompt_length, prefill_tokens, device
):
    model = model_for(database, **options).to(device)
    tokens = text[:60]
    tokens[18], tokens[35], tokens[36] = EOS, PAD, PAD
    seen = {}

    def follow_the_text(logits, position):
        seen[position] = logits  # in place of any that followed a wrong draft
        return tokens[position]

    force_draws(monkeypatch, follow_the_text)
    engine = poisoned(Engine(model, database, 2, 7, 100, prefill_tokens=prefill_tokens))
    params = SamplingParams(max_new_tokens=60 - prompt_length, ignore_eos=True, prompt_logprobs=1)
    (completion,) = engine.generate([tokens[:prompt_length]], params)
    wanted = [model.config.num_neighbors * model.config.retrieves] * 7
    if model.config.eos_separates_documents:
        wanted[2] = 0
    sources = [x[:count] for x, count in zip(completion.sources, wanted, strict=True)]
    assert list(map(len, sources)) == wanted
    assert model.config.suffix_head or sources == completion.sources
    expected = full_logits(model, tokens, sources, database)
    torch.testing.assert_close(
        torch.stack(list(seen.values())), expected[prompt_length - 1 : -1], atol=1e-4, rtol=0
    )
    log_p = expected.log_softmax(-1).tolist()
    assert [entry.logprob for entry in completion.prompt_logprobs] == [
        None
        if not n or PAD in tokens[n - 1 : n + 1]
        else pytest.approx(log_p[n - 1][token], abs=1e-4)
        for n, token in enumerate(tokens[:prompt_length])
    ]


def test_without_a_database_retrieval_is_off(model, text):
    (completion,) = Engine(model, None).generate([text[:10]], GREEDY)
    logits = model(torch.tensor([text[:10] + completion.token_ids])).logits[0]
    assert completion.token_ids == logits[9:-1].argmax(-1).tolist()
    assert (completion.sources, completion.finish_reason) == ([[], [], []], "length")


def test_end_of_text_stops_generation(model, database, monkeypatch):
    planned = [*database.tokenizer.encode(" naïve"), EOS]
    force_output(monkeypatch, planned)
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


@pytest.mark.parametrize("by_name", [False, True])
def test_a_model_that_was_trained_meanwhile_shares_no_old_prefix(database, text, tmp_path, by_name):
    (model := model_for(database)).save_pretrained(tmp_path)
    engine = Engine(tmp_path if by_name else model, database, block_size=2)
    before = engine.generate([text[:20]], GREEDY)
    model = engine.model if by_name else model
    model.layers[0].attention.query_key_value.weight.data.mul_(-3)
    assert (
        engine.generate([text[:20]], GREEDY)
        == Engine(model, database).generate([text[:20]], GREEDY)
        != before
    )


def test_document_prefixes_limit_the_sources(model, database, text):
    def found(prefixes):
        (completion,) = Engine(model, database).generate(
            [text[:40]], GREEDY, document_prefixes=prefixes
        )
        return {passage.document[0] for chunk in completion.sources for passage in chunk}

    assert found(iter(["1", "3"])) == {"1", "3"} != found(None)
    with pytest.raises(RetroError, match=r"no document's id starts with \['x'\]"):
        found("x")
    with pytest.raises(RetroError, match="needs a database"):
        Engine(model).generate([[5]], document_prefixes="1")


def test_an_output_that_is_not_finite_is_an_error(database):
    model = model_for(database)
    model.norm.weight.data[0] = torch.nan
    with pytest.raises(RetroError, match="not finite"):
        Engine(model).generate([[5]], GREEDY)

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from retro import RetroError
from retro.compat.colossalai import (
    PagedAttention,
    ShardConfig,
    TPInferEngine,
    convert_kvcache,
    copy_to_cache,
)
from tests.hugging_face import VOCAB_SIZE, tiny_model
from tests.ranks import on_ranks

ragged = st.lists(st.integers(1, 70), min_size=1, max_size=5)
block_sizes = st.sampled_from([1, 7, 16, 64])
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
]


def shuffled(lengths, block_size, heads, size):
    """Tables with -1 where they are unused, and two caches of NaN."""
    counts = [-(-length // block_size) for length in lengths]
    order = torch.randperm(sum(counts) + 2, dtype=torch.int32)[2:].split(counts)
    caches = torch.full((2, sum(counts) + 2, heads, size, block_size), torch.nan)
    return pad_sequence(order, batch_first=True, padding_value=-1), caches


@given(lengths=ragged, block_size=block_sizes)
def test_tokens_go_to_their_slots_and_come_back(lengths, block_size):
    tables, (cache, _) = shuffled(lengths, block_size, 2, 3)
    whole = pad_sequence([torch.randn(n, 2, 3) for n in lengths], batch_first=True)
    lengths = torch.tensor(lengths)
    last = whole[torch.arange(len(lengths)), lengths - 1, None]
    assert copy_to_cache(whole, cache, lengths, tables) is cache
    assert int(cache.isfinite().sum()) == 6 * lengths.sum()
    copy_to_cache(-last, cache, lengths, tables, type="decoding")
    for row, length in enumerate(lengths.tolist()):
        stored = [cache[tables[row, n // block_size], :, :, n % block_size] for n in range(length)]
        assert torch.equal(torch.stack(stored), torch.cat([whole[row, : length - 1], -last[row]]))
    assert torch.equal(convert_kvcache(last, cache, lengths, tables), whole)


@pytest.fixture(scope="module")
def llamas():
    return {
        n: tiny_model(num_key_value_heads=n, num_hidden_layers=1, attn_implementation="eager").model
        for n in (2, 6)
    }


@given(lengths=ragged, block_size=block_sizes, kv_heads=st.sampled_from([2, 6]))
@torch.no_grad()
def test_paged_attention_is_llamas(llamas, lengths, block_size, kv_heads):
    llama, ours = llamas[kv_heads], PagedAttention(6, 8)
    theirs = llama.layers[0].self_attn
    x = torch.randn(len(lengths), max(lengths) + 2, 48)
    positions = torch.arange(x.shape[1])
    mask = torch.full((len(positions),) * 2, -torch.inf).triu(1)
    expected, _ = theirs(x, llama.rotary_emb(x, positions[None]), mask)
    qkv = [f(x).unflatten(-1, (-1, 8)) for f in (theirs.q_proj, theirs.k_proj, theirs.v_proj)]
    tables, blank = shuffled([n + 2 for n in lengths], block_size, kv_heads, 8)
    lengths, rows = torch.tensor(lengths), torch.arange(len(lengths))
    real = positions < lengths[:, None]

    def check(attended, wanted):
        torch.testing.assert_close(theirs.o_proj(attended), wanted, atol=1e-5, rtol=0)

    packed, padded = blank.clone(), blank.clone()
    check(
        ours.nopad_context_forward(*(y[real] for y in qkv), *packed, lengths, tables),
        expected[real],
    )
    check(ours.pad_context_forward(*qkv, *padded, lengths, tables), expected * real[..., None])
    for caches in (packed, padded):
        for at in (lengths, lengths + 1):
            step = ours.pad_decoding_forward(
                *(y[rows, at, None] for y in qkv), *caches, at + 1, tables
            )
            check(step, expected[rows, at, None])


@pytest.mark.parametrize(
    ("lengths", "table", "message"),
    [
        ([5], [0, -1], "cache's 2 blocks"),
        ([9], [0, 1], "cache's 2 blocks"),
        ([0], [0], "at least 1"),
        ([7], [0, 1], "1 rows of 7"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(lengths, table, message):
    with pytest.raises(RetroError, match=message):
        copy_to_cache(
            torch.ones(1, 6, 1, 1),
            torch.ones(2, 1, 1, 4),
            torch.tensor(lengths),
            torch.tensor([table]),
        )


def prompts():
    ids = torch.randint(2, VOCAB_SIZE, (8, 12), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(12) >= torch.tensor([0, 0, 0, 0, 0, 1, 5, 11])[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def llama_with(scaling):
    return tiny_model(num_hidden_layers=2, rope_parameters={"rope_theta": 100.0, **scaling})


def generate_on_each_rank():
    dist.init_process_group("gloo")
    sharding = ShardConfig(enable_tensor_parallelism=True, inference_only=True)
    engines = [TPInferEngine(llama_with(scaling), sharding, 8, 12, 100) for scaling in SCALINGS]
    assert engines[0]._engine.model.groups.tensor.size == 2
    return [engine.generate(prompts(), do_sample=False).tolist() for engine in engines]


def test_two_ranks_give_the_greedy_tokens_of_transformers():
    expected = [
        llama_with(x).generate(**prompts(), max_new_tokens=100, do_sample=False).tolist()
        for x in SCALINGS
    ]
    assert len(expected[0][0]) == 112
    assert expected[0] != expected[1] != expected[2] != expected[0]
    assert on_ranks(2, generate_on_each_rank) == [expected, expected]


def test_options_mean_what_they_do_in_transformers():
    model, ids = tiny_model(), prompts()["input_ids"][:5]
    engine = TPInferEngine(model, ShardConfig(), 2, 12, 20)
    ends = engine.generate(ids)[[0, 1], [14, 17]].tolist()
    for options in (
        {"max_new_tokens": 9, "eos_token_id": ends, "pad_token_id": 1},
        {"max_length": 30, "repetition_penalty": 1.5, "temperature": None, "top_p": None},
        {"max_new_tokens": 9, "do_sample": True, "top_k": 1, "temperature": 5.0},
    ):
        assert torch.equal(engine.generate(ids.tolist(), **options), model.generate(ids, **options))
    assert not torch.equal(engine.generate(ids, do_sample=True), engine.generate(ids))
    for options in ({"num_beams": 2}, {"max_new_tokens": 21}, {"min_length": 3}):
        with pytest.raises(RetroError, match=r"num_beams|max_output_len|min_length"):
            engine.generate(ids, **options)
    model.generation_config.no_repeat_ngram_size = 2
    with pytest.raises(RetroError, match="no_repeat_ngram_size=2"):
        engine.generate(ids)

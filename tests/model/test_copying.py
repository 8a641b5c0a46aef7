"""The aids to copying, against their definitions."""

import itertools
import math

import pytest
import torch

from retro import RetroConfig, RetroError, RetroModel
from retro.attention.local import LocalChunkLayout, LocalContext
from retro.model.encoder import neighbor_states
from retro.model.inputs import build_neighbors
from retro.ops import reference
from retro.ops.attention import AttentionMetadata
from tests.helpers import (
    AIDS,
    MATCHES,
    PAD,
    awkward_inputs,
    gradients,
    lively_model,
    random_inputs,
    small_config,
)


def match_length(text, neighbor, index):
    pairs = zip(reversed(text), reversed(neighbor[:index]), strict=False)
    return min(8, len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))))


def context_of(config, tokens, ids):
    documents = torch.zeros_like(tokens)
    context = LocalContext(config, AttentionMetadata.of(documents, documents.device))
    layout = LocalChunkLayout(config.chunk_size, tokens, documents)
    context.neighbors = build_neighbors(config, layout, ids)
    return context


def setting(**options):
    model = lively_model(**options)
    tokens, ids = random_inputs(model.config, batch=1, high=4)
    return model, tokens, ids, context_of(model.config, tokens, ids)


def test_the_copy_head_mixes_as_defined():
    model, tokens, ids, context = setting(copy_head=True)
    head, actual = model.copy_head, model(tokens, ids).logits[0].softmax(-1)
    states, _ = model.run_layers(model.embed(tokens, context.positions), context)
    for position, hidden in enumerate(model.norm(states)[0]):
        own = (model.embedding.weight @ hidden).softmax(-1)
        mixed, text = own.clone(), tokens[0, : position + 1].tolist()
        for neighbor in ids[0, (position + 1) // 4 - 1].tolist() if position >= 3 else []:
            for index, token in enumerate(neighbor):
                n = match_length(text, neighbor, index)
                score = head.weight[n] @ hidden + head.bias[n] + head.trust[n] * own[token].log()
                mixed[token] += score.exp()
        torch.testing.assert_close(actual[position], mixed / mixed.sum())


def test_cross_attention_shifts_keys_and_adds_the_match_bias():
    model, tokens, ids, context = setting(match_bias=True, shifted_keys=True)
    layer = model.layers[1].cross_attention
    x, encoded = torch.randn(1, 14, 16), torch.randn(3, 2, 8, 16)
    actual = layer(x, context, neighbor_states(model.config, context.neighbors.new_ids, encoded))[0]
    assert not actual[:3].any()
    for position in range(3, 14):
        chunk, slot = divmod(position - 3, 4)
        query = layer.query(x[:, position]).view(1, 1, 4, 4)
        key, value = layer.key_value(encoded[chunk]).view(2, 8, 4, 2, 4).unbind(3)
        gate = layer.key_gate.sigmoid()
        key = gate * torch.cat([0 * key[:, :1], key[:, :-1]], dim=1) + (1 - gate) * key
        text = tokens[0, : position + 1].tolist()
        lengths = [match_length(text, row, j) for row in ids[0, chunk].tolist() for j in range(8)]
        attended = reference.attention(
            reference.rotate(query, torch.tensor([3 + slot]), 4, 1e4),
            reference.rotate(key, torch.arange(8), 4, 1e4).view(1, 16, 4, 4),
            value.reshape(1, 16, 4, 4),
            torch.ones(1, 1, 16, dtype=torch.bool),
            layer.match_bias[None, :, None, lengths],
        )
        torch.testing.assert_close(actual[position], layer.output(attended.flatten()))


@pytest.mark.parametrize("is_table", [True, False])
def test_match_attention_reads_as_defined(is_table):
    model = lively_model(**MATCHES, num_kv_heads=2)
    tokens, ids = random_inputs(model.config, batch=1, high=5)
    ids[0, 1, 1, 5:] = PAD
    context, layer = context_of(model.config, tokens, ids), model.layers[1].cross_attention
    x, table = torch.randn(14, 16, requires_grad=True), torch.randn(23, 16, requires_grad=True)

    def read(position):
        chunk, text = (position - 3) // 4, tokens[0, : position + 1].tolist()
        pairs = list(itertools.pairwise(text[4 * chunk : 4 * chunk + 4]))
        by_length = layer.query(x[position]).view(4, 8) + layer.length_bias
        scores, values = [torch.zeros(4)], [torch.zeros(4, 4)]
        for row in ids[0, chunk].tolist():
            overlap = sum(pair in set(itertools.pairwise(row)) for pair in pairs)
            for index, token in enumerate(row):
                if (n := match_length(text, row, index)) and token != PAD:
                    scores.append(by_length[:, n - 1] + layer.overlap_bias[:, overlap])
                    values.append(layer.value(table[token]).view(2, 4).repeat_interleave(2, 0))
        weights = torch.stack(scores).softmax(0)[..., None]
        return layer.output((weights * torch.stack(values)).sum(0).flatten())

    def with_gradients(y):
        return y, torch.autograd.grad(y.sin().sum(), [x, table, *layer.parameters()])

    states = table if is_table else table[ids[0]]
    encoded = neighbor_states(model.config, context.neighbors.new_ids, states, is_table)
    actual = layer(x[None], context, encoded)[0]
    expected = torch.stack([*torch.zeros(3, 16), *map(read, range(3, 14))])
    torch.testing.assert_close(with_gradients(actual), with_gradients(expected))


@pytest.mark.parametrize("name", ["match_bias", "shifted_keys", "cross_attention_bias_everywhere"])
def test_match_attention_refuses_what_it_would_ignore(name):
    with pytest.raises(RetroError, match=f"set model.{name}=false, or model.match_attention=false"):
        small_config(**MATCHES, **{name: True})


def test_the_aids_start_as_described():
    model = RetroModel(small_config(**AIDS))
    layer = model.layers[1].cross_attention
    key, value = layer.key_value.weight.view(4, 2, 4, 16).unbind(1)
    torch.testing.assert_close(layer.query.weight, key.reshape(16, 16))
    torch.testing.assert_close(layer.output.weight, 0.1 * value.reshape(16, 16).T)
    assert layer.match_bias[2].tolist() == pytest.approx([3 * math.sqrt(n) for n in range(9)])
    x, is_token = torch.randn(2, 2, 8, 16), torch.ones(2, 2, 8, dtype=torch.bool)
    encoded = model.encoder(x, is_token, torch.randn(2, 4, 16), is_token[:, 0, :4])
    torch.testing.assert_close(encoded, model.encoder.norm(x))


@pytest.mark.parametrize(
    "options",
    [
        {},
        AIDS | {"neighbor_ranks": 0},
        {"shifted_keys": True, "num_kv_heads": 2, "encoder_hidden_size": 8},
        {"shifted_keys": True, "learned_positions": 18, "sequence_length": 16},
        {"neighbor_ranks": 2},
        MATCHES | {"num_kv_heads": 2, "encoder_hidden_size": 8},
    ],
)
def test_a_table_of_the_vocabulary_gives_what_encoding_each_token_does(options, monkeypatch):
    model, rows = lively_model(**options | {"encoder_num_layers": 0}), []
    model.encoder.register_forward_hook(lambda _, __, x: rows.append(x.shape[:-1].numel()))
    inputs = awkward_inputs(model.config)

    def run():
        output = model(*inputs)
        return output.logits, gradients(output.loss, model)

    found = run()
    monkeypatch.setattr(RetroConfig, "encodes_tokens_alone", False)
    torch.testing.assert_close(found, run(), atol=1e-5, rtol=1e-4)
    varies = options.get("learned_positions") or options.get("neighbor_ranks")
    assert rows == [inputs[1].numel() if varies else model.config.vocab_size, inputs[1].numel()]

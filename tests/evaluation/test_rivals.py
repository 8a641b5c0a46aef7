"""The baseline with suffix counts, and with the best passage, against plain loops."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
import torch

import retro
from retro import RetroModel
from retro.corpus.corpus import Document
from retro.evaluation import rivals
from retro.evaluation.scores import score
from tests.helpers import documents, run_command
from tests.inference.engines import model_for


def test_suffix_counts_are_mixed_in_with_the_other_halfs_weights(database, monkeypatch):
    monkeypatch.setattr(rivals, "_TOKENS_PER_PASS", 100)
    table = database.tables.of_split("validation")
    scores = score(model_for(database, cross_attention_layers=(), sequence_length=32), table)
    followed, stands = Counter(), Counter()
    for text in (tuple(table.source.document(n)[2].tolist()) for n in table.source.present):
        for end in range(1, len(text)):
            followed.update(text[start : end + 1] for start in range(max(0, end - 16), end))
            stands.update(text[start:end] for start in range(max(0, end - 16), end))
    rows = []
    for number in table.text.present:
        text = tuple(table.text.document(number)[2].tolist())
        for end in range(1, len(text)):
            seen = (text[start:end] for start in range(max(0, end - 16), end))
            suffix = next((x for x in seen if stands[x]), ())
            share = followed[*suffix, text[end]] / max(1, stands[suffix])
            rows.append((2 * len(suffix) + (stands[suffix] == 1), number % 2, share))
    kinds, halves, shares = np.transpose(rows)
    own = np.exp(-scores.losses["retrieval"][scores.is_scored].astype(float))
    weights = np.linspace(0, 0.98, 50)[:, None]
    mixed = np.log((1 - weights) * own + weights * shares)
    expected = [
        -mixed[mixed[:, (kinds == kind) & (halves != half)].sum(1).argmax(), token]
        for token, (kind, half, _) in enumerate(rows)
    ]
    assert rivals.with_suffix_counts(scores)[scores.is_scored] == pytest.approx(expected)


def test_a_lone_document_is_fitted_in_halves(database, tmp_path):
    table = database.tables.for_documents([Document("new", documents(60)[59].text * 3)], tmp_path)
    scores = score(model_for(database, cross_attention_layers=()), table)
    assert rivals.with_suffix_counts(scores).sum() < scores.losses["retrieval"].sum() / 2


@torch.no_grad()
def test_the_best_other_passage_goes_before_the_same_context(llama, llama_database, tmp_path):
    model, db = RetroModel.from_pretrained(llama), llama_database.without_validation()
    model.config = dataclasses.replace(model.config, sequence_length=32, context_length=4096)
    name = min(db.ids(), key=lambda name: len(db.text(name)))
    scores = score(model, db.tables.for_documents([Document(name, db.text(name))], tmp_path))
    tokens, loss = scores.table.text.document(0)[2].tolist(), 0
    for offset in range(0, len(tokens) - 1, 8):
        query = db.tokenizer.decode_excerpt(tokens[max(0, offset - 31) : offset + 1])
        best = next((x for x in db.search(query, 32) if x.document != name), None)
        passage = db.tokenizer.encode(best.text + "\n\n") if best else []
        ids = torch.tensor([passage + tokens[scores.context_starts[offset // 8] : offset + 9]])
        losses = model(ids[:, :-1], targets=ids[:, 1:]).token_losses
        loss += losses[0, -len(tokens[offset + 1 : offset + 9]) :].sum().item()
    found = rivals.with_best_passage(model, scores, db.passage_index())
    assert (found["tokens"], found["margin"]) == (len(tokens) - 1, 0)
    change = (loss - scores.losses["retrieval"].sum()) / found["tokens"]
    assert found["change"] == pytest.approx(change, abs=1e-4)
    assert abs(change) > 1e-3


def test_eval_shows_the_rivals_and_names_the_strongest(trained, database, llama, llama_database):
    plain = model_for(database, cross_attention_layers=(), sequence_length=32)
    found = retro.evaluate(trained, database, baseline=plain)
    assert found.baseline_with_suffixes.loss < found.baseline.loss
    assert found.to_dict()["baseline_with_suffixes"].keys() == found.to_dict()["baseline"].keys()
    assert found.baseline_with_passage is None
    assert "In windows of 32 tokens" in str(found)
    assert "strongest rival, the baseline with suffix counts" in str(found)
    words = "eval", llama, "--db", llama_database.path, "--baseline", llama, "--json"
    sampled = run_command(*words).json()["baseline_with_passage"]
    low, high = sampled["perplexity_interval"]
    assert low < sampled["perplexity"] < high

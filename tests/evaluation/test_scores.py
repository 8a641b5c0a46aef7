import dataclasses
import difflib
import math
import os
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from retro import RetroModel
from retro.corpus.corpus import Document
from retro.evaluation import scores as scores_module
from retro.evaluation.overlap import longest_shared_runs
from retro.evaluation.report import (
    ShownChunk,
    ShownPassage,
    TokenSpan,
    extreme_passages,
    render_report,
    write_report,
)
from retro.evaluation.scores import CONDITIONS, score, sliding_windows
from retro.evaluation.summary import summarize
from tests.helpers import documents, run_command, run_python
from tests.ranks import on_ranks
from tests.retrieval.databases import random_neighbors


@pytest.fixture
def model(trained):
    """The trained model without its suffix head, whose scores have a test of their own."""
    model = RetroModel.from_pretrained(trained)
    model.config, model.suffix_head = dataclasses.replace(model.config, suffix_head=False), None
    return model


def test_a_suffix_head_is_scored_as_forward_computes(trained, database, tmp_path):
    model, text = RetroModel.from_pretrained(trained), documents(50)[49].text[:90]
    model.config = dataclasses.replace(model.config, sequence_length=4096)
    scores = score(model, database.tables.for_documents([Document("one", text)], tmp_path))
    given = database.model_inputs(text, model.config)
    targets = torch.cat([given.input_ids[:, 1:], torch.tensor([[model.config.eos_id]])], dim=1)
    output = model(
        given.input_ids, given.neighbor_ids, targets, suffix_matches=given.suffix_matches
    )
    found = scores.losses["retrieval"][scores.is_scored]
    assert found == pytest.approx(output.token_losses[0].tolist(), abs=1e-4)
    assert output.loss < model(given.input_ids, given.neighbor_ids, targets).loss / 1.5


def test_scores_equal_a_direct_calculation(model, database, tmp_path):
    text = documents()[0].text + "é😀"
    table = database.tables.for_documents([Document("one", text)], tmp_path)
    windowed = summarize(score(model, table))
    model.config = dataclasses.replace(model.config, sequence_length=4096)
    summary = summarize(score(model, table))
    assert summary["off"] != windowed["off"]

    tokens = torch.tensor([[*database.tokenizer.encode(text), 1]])
    chunks = np.arange((tokens.shape[1] - 1) // 8)
    size = len(database.tokenizer.decode(tokens[0, 1:].tolist()).encode())
    count = model.config.num_neighbors
    for condition, ids in [
        ("retrieval", torch.tensor(table.neighbors(chunks, count)).clamp(min=0)[None]),
        ("random", torch.tensor(random_neighbors(table, chunks, count)).clamp(min=0)[None]),
        ("off", None),
    ]:
        logits = model(tokens[:, :-1], ids).logits[0]
        loss = cross_entropy(logits, tokens[0, 1:]).item()
        assert summary[condition] == pytest.approx(
            {
                "loss": loss,
                "perplexity": math.exp(loss),
                "bits_per_byte": loss * len(logits) / math.log(2) / size,
            },
            rel=1e-5,
        )
        last = summary["by_overlap"][-1]
        assert last[condition] == pytest.approx(summary[condition]["bits_per_byte"])


@given(
    st.integers(0, 40), st.integers(0, 40), st.integers(1, 4), st.integers(1, 4), st.integers(0, 3)
)
def test_windows_score_every_position_once_with_context(first, count, unit, steps, spare):
    stride, length = unit * steps, unit * (steps + spare)
    windows = list(sliding_windows(first, first + count, length, stride, unit))
    assert [x for w in windows for x in range(w.scored, w.end)] == [*range(first, first + count)]
    for start, scored, end in windows:
        assert (start % unit, end - start <= length) == (0, True)
        assert scored - start >= min(scored, length - stride)


@pytest.mark.parametrize("stride", [8, 16, 32])
def test_each_token_has_the_loss_of_its_window(model, database, stride):
    table = database.tables.of_split("validation")
    scores, store = score(model, table, stride), table.text
    for document in range(store.num_documents):
        first, last = store.first_chunk[document : document + 2]
        tokens, expected = torch.tensor(store.document(document)[2].astype(int)), []
        for start, scored, end in sliding_windows(0, len(tokens) - 1, 32, stride, 8):
            chunks = first + np.arange(start // 8, end // 8)
            ids = torch.tensor(table.neighbors(chunks, model.config.num_neighbors)).clamp(min=0)
            logits = model(tokens[None, start:end], ids[None]).logits[0, scored - start :]
            expected += cross_entropy(
                logits, tokens[scored + 1 : end + 1], reduction="none"
            ).tolist()
        found = scores.losses["retrieval"][first:last][scores.is_scored[first:last]]
        assert found == pytest.approx(expected, abs=1e-4)
    assert not scores.losses["retrieval"][~scores.is_scored].any()


def test_scores_do_not_depend_on_the_batch_size(model, database, monkeypatch):
    table = database.tables.of_split("validation")
    together = score(model, table).losses
    monkeypatch.setattr(scores_module, "_TOKENS_PER_BATCH", 1)
    torch.testing.assert_close(score(model, table).losses, together, atol=1e-4, rtol=0)


def test_the_trained_model_uses_its_neighbors(model, database):
    summary = summarize(score(model, database.tables.of_split("validation")))
    assert summary["retrieval"]["loss"] < min(summary[x]["loss"] for x in ("random", "off")) - 0.1
    fractions = [row["chunk_fraction"] for row in summary["by_overlap"]]
    assert fractions == sorted(fractions)
    assert fractions[0] < fractions[-1] == 1


@given(st.integers(0, 10**6))
def test_the_longest_run_equals_a_string_search(seed):
    rng = np.random.default_rng(seed)
    chunk, neighbors = rng.integers(-1, 2, 8), rng.integers(-1, 2, (3, 16))
    unmatchable = np.where(chunk == -1, 9, chunk).tolist()
    matchers = [difflib.SequenceMatcher(None, unmatchable, row) for row in neighbors.tolist()]
    expected = max(matcher.find_longest_match().size for matcher in matchers)
    assert longest_shared_runs(chunk[None], neighbors[None]).tolist() == [expected]


def test_the_passages_shown_are_those_helped_most(model, database):
    scores = score(model, database.tables.of_split("validation"))
    gains, best = (scores.losses["off"] - scores.losses["retrieval"]).sum(axis=1), []
    for document in set(scores.documents):
        own = gains[scores.documents == document]
        best.append(max(own[start : start + 8].sum() for start in range(len(own))))
    helped, hurt = extreme_passages(scores)
    assert [x.gain for x in helped] == pytest.approx(sorted(best)[:-4:-1], abs=1e-3)
    assert all(x.gain < 0 for x in hurt)


def test_the_report_shows_users_text_as_text(model, database, tmp_path):
    text = "<script>é😀</script>{{ 6 * 7 }}"
    scores = score(model, database.tables.for_documents([Document("<img src=x>", text)], tmp_path))
    shown = [passage for side in extreme_passages(scores) for passage in side]
    assert shown
    for passage in shown:
        pieces = [piece for chunk in passage.chunks for piece in chunk.spans]
        assert sum(piece.value for piece in pieces) == pytest.approx(passage.gain, abs=1e-4)
        assert text.endswith("".join(piece.text for piece in pieces).lstrip("\ufffd"))

    metrics = {"retro": [{"step": 1, "train_loss": 5.0}, {"step": 2, "val_loss": 4.0}]}
    write_report(tmp_path / "page.html", render_report(summarize(scores), scores, metrics))
    page = (tmp_path / "page.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert "<polyline" in page
    assert not [mark for mark in ("<script", "<img", "<link", "http") if mark in page]


def test_the_report_escapes_passages_and_their_neighbours(model, database, tmp_path):
    pieces = [TokenSpan("<script>", 0), TokenSpan("<img>", 1)]
    shown = ShownPassage("<link>", 1.0, [ShownChunk(pieces, [("<link>", pieces)])])
    scores = score(model, database.tables.of_split("validation"))
    with mock.patch("retro.evaluation.report.extreme_passages", return_value=([shown], [])):
        write_report(tmp_path / "page.html", render_report(summarize(scores), scores, {}))
    page = (tmp_path / "page.html").read_text()
    assert [page.count(f"&lt;{name}&gt;") for name in ("script", "img", "link")] == [2, 2, 2]


def evaluate_in_small_batches(*words):
    with mock.patch("retro.evaluation.scores._TOKENS_PER_BATCH", 96):
        return run_command(*words)


def test_several_devices_give_the_same_scores_once(trained, database, corpus, tmp_path):
    words = ("eval", trained, "--db", database.path, "--precision", 32, "--json")
    words += ("--data", corpus / "00.txt", "--data", corpus / "01.txt")
    options = ("--tensor-parallel", 2, "--report", tmp_path / "report.html")
    first, *others = on_ranks(4, evaluate_in_small_batches, *words, *options)
    alone = run_command(*words, "--sweep").json()
    for name in (*CONDITIONS, "by_neighbors", "by_database", "tokens"):
        torch.testing.assert_close(first.json()[name], alone[name], atol=0, rtol=1e-5)
    assert [(result.status, result.stdout) for result in others] == [(0, "")] * 3
    assert f"{first.json()['off']['perplexity']:.2f}" in (tmp_path / "report.html").read_text()


def test_a_command_that_a_rank_starts_is_no_rank():
    ask = "from retro.parallel.launch import is_torchrun_rank as ask; print(ask(), flush=True)"
    script = f"import subprocess, sys; {ask}; subprocess.run([sys.executable, '-c', {ask!r}])"
    environment = os.environ | {"TORCHELASTIC_RUN_ID": "test", "LOCAL_RANK": "0"}
    assert run_python("-c", script, env=environment).stdout.split() == ["True", "False"]

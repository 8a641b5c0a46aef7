"""Fine-tuning on questions, and scoring the answers."""

import json

import numpy as np
import pytest
import torch

import retro
from retro import Engine, RetroModel
from retro.answering.form import assistant, user
from retro.config import IGNORED
from retro.corpus.inputs import open_material
from retro.datasets.questions import QuestionDataset
from retro.evaluation import questions as scoring
from retro.inference.answers import Answer
from tests.helpers import gradients, lively_model, random_inputs, run_command
from tests.hugging_face import save_with_tokenizer
from tests.inference.engines import model_for

FACTS = {name: (f"{name}a", f"{name}b") for name in ("abc", "def", "ghi", "jab")}
TEXTS = {name: f"{name} {name} ba {x} da {y}." for name, (x, y) in FACTS.items()}
RECORDS = [
    {"question": f"{name} {kind}?", "answers": [x, "other"]}
    for name, values in FACTS.items()
    for kind, x in zip(("ba", "da"), values, strict=True)
]


@pytest.fixture(scope="module")
def db(database, tmp_path_factory):
    return retro.prepare(TEXTS, tmp_path_factory.mktemp("facts") / "db", database.path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("base"), max_position_embeddings=512)


def dataset(records, model, db):
    return QuestionDataset(open_material(records), model.config, model.tokenizer, db)


@pytest.mark.parametrize("is_chat", [True, False])
def test_a_model_is_trained_on_the_prompts_that_it_is_asked_with(base, db, is_chat, monkeypatch):
    model = RetroModel.from_pretrained(base) if is_chat else model_for(db, sequence_length=512)
    engine, data, requests = Engine(model, db), dataset(RECORDS, model, db), []
    monkeypatch.setattr(engine, "_complete", lambda asked: requests.extend(asked) or 1 / 0)
    first, second = (user(x["question"]) for x in RECORDS[:2])
    with pytest.raises(ZeroDivisionError):
        engine.chat_batch([[first], [first, assistant("abca"), second]])

    tokens, is_target, neighbors = data.example(0)
    starts = np.flatnonzero(np.diff(is_target, prepend=False) & is_target)
    turns = 2 if is_chat else 1  # as plain text does not keep the token that ended a reply
    assert len(data) == len(RECORDS) // turns
    assert [tokens[:start].tolist() for start in starts] == [
        x.prompt.tokens for x in requests[:turns]
    ]
    assert [x.token_ids for x in neighbors] == [x.token_ids for x in requests[0].prompt.contexts]
    assert engine.tokenizer.decode(tokens[is_target]).replace(" ", "") == "abcaabcb"[: 4 * turns]
    assert tokens[-1] == model.config.eos_id


def test_a_question_s_own_passage_stands_among_retrieved_distractors(base, db):
    model = RetroModel.from_pretrained(base)
    records = [{"question": "abc ba?", "answer": f"e{n}", "context": f"e{n} fa"} for n in range(8)]
    data = dataset([*records, {"question": "abc fa?", "answers": []}], model, db)
    texts = [model.tokenizer.decode(data.example(n).tokens) for n in range(len(data))]
    assert [f"e{n} fa" in text for n, text in enumerate(texts)] == [True] * 8 + [False]
    assert [TEXTS["abc"] in text for text in texts] == [False] * 7 + [True] * 2
    assert texts[-1].endswith("I don't know.")


def test_fine_tuning_teaches_the_answers_under_another_tokenizer(base, db, tmp_path):
    (path := tmp_path / "questions.json").write_text(json.dumps(RECORDS))
    words = "train", "--init", base, "--db", db.path, "--data", path, "--out", tmp_path / "run"
    settings = "optimizer.lr=5e-3", "data.micro_batch_size=4", "trainer.precision=32"
    assert "as 8 questions" in run_command(*words, *settings, "trainer.max_steps=5").stderr
    assert "Resuming" in run_command(*words, *settings, "trainer.max_steps=60").stderr
    firsts = RECORDS[::2]  # which it met with no turn before them
    scores = retro.evaluate(tmp_path / "run", db, firsts)
    assert (scores.ask.exact_match, scores.recall, scores.neighbors) == (1, 1, None)
    path.write_text(json.dumps(RECORDS[1:]))
    run_command(*words, *settings).assert_refused("--data holds other text")


def test_a_retro_trains_from_scratch_and_is_scored_with_neighbors_alone(db, tmp_path):
    overrides = {"trainer.max_steps": 2, "model.hidden_size": 16, "data.global_batch_size": 2}
    run = retro.train(db, tmp_path / "run", overrides=overrides, data=RECORDS)
    (path := tmp_path / "questions.json").write_text(json.dumps(RECORDS[:2]))
    scores = run_command("eval", run.path, "--db", db.path, "--data", path, "--json").json()
    assert {"ask", "off", "neighbors", "recall"} <= scores.keys()
    run_command("eval", run.path, "--db", db.path, "-k", 2).assert_refused("for questions")


def test_a_conversation_that_is_too_long_is_refused_by_its_place(base, db, tmp_path):
    records = [{"messages": [user("abc?"), assistant("zq " * 999)]}]
    with pytest.raises(retro.RetroError, match=r"record 0 takes \d+ tokens"):
        retro.train(db, tmp_path / "run", init=base, data=records)
    assert not (tmp_path / "run").exists()


def test_each_figure_is_counted_from_the_replies(base, db, monkeypatch):
    replies = ["The ABCA.", "it is abcb", "wrong", "I don't know"]
    records = [
        *RECORDS[:2],
        {"question": "abc?", "answer": "none"},
        {"question": "q", "answers": []},
    ]

    def chat_batch(engine, conversations, **_):
        texts = replies if engine.db else [""] * 4
        return [Answer(text, db.search("abc", 1), [], "stop") for text in texts]

    monkeypatch.setattr(scoring.Engine, "chat_batch", chat_batch)
    scores = retro.evaluate(base, db, records)
    assert (scores.ask.exact_match, scores.ask.f1, scores.ask.contained) == (0.5, 0.625, 0.75)
    assert (scores.off.f1, scores.recall) == (0, pytest.approx(2 / 3))
    assert scores.ask.intervals["contained"] == pytest.approx([0.3006, 0.9544], abs=1e-4)
    assert scores.off.intervals["contained"] == pytest.approx([0, 0.4899], abs=1e-4)
    assert "75.0% (30% to 95%)" in str(scores)


def test_skipping_the_rows_of_a_prompt_changes_neither_loss_nor_gradients():
    model = lively_model(copy_head=True)
    tokens, neighbors = random_inputs(model.config, length=16)
    targets = tokens.roll(-1, 1).where(torch.arange(16) >= 13, IGNORED)
    (fast,) = model.forward_step(input_ids=tokens, targets=targets, neighbor_ids=neighbors)
    plain = model(tokens, neighbors, targets).token_losses.sum()
    torch.testing.assert_close((fast, gradients(fast, model)), (plain, gradients(plain, model)))

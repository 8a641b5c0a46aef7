"""Models whose tokenizer puts a token before every text, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from lm_eval.api.instance import Instance
from transformers import AutoTokenizer

from retro import Engine, RetroModel, SamplingParams
from retro.checkpoint.run_folder import read_metrics
from retro.config import IGNORED, DatabaseConfig
from retro.corpus.corpus import Document
from retro.corpus.pairs import Pair
from retro.datasets.packed import PackedDataset
from retro.datasets.pairs import PairDataset
from retro.evaluation.answers import score_answers
from retro.evaluation.harness import RetroLM
from retro.evaluation.scores import score
from retro.evaluation.summary import summarize
from retro.retrieval.build.prepare import prepare
from retro.tokenizer import load_tokenizer
from tests.helpers import AIDS, SMALL_RUN, documents, lively_model, run_command
from tests.hugging_face import log_p, save_tokenizer, tiny_model

EOS, BOS, SIZE = 0, 1, 8
TEXTS = [text for _, text in documents()]


def save_base(folder, family="llama"):
    tiny_model(family).save_pretrained(folder)
    save_tokenizer(folder, adds_bos=True)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def db(base, tmp_path_factory):
    settings = DatabaseConfig(chunk_size=SIZE, validation_fraction=0.15)
    return prepare(
        documents(), tmp_path_factory.mktemp("db") / "db", settings, load_tokenizer(base)
    )


@pytest.fixture
def reader(db):
    """A model that retrieves, and expects the first token."""
    settings = {**db.model_settings(), "bos_id": BOS, "eos_separates_documents": False}
    return lively_model(**settings, **AIDS, sequence_length=128)


def their_losses(tokens, family="llama"):
    """Of each token but the first."""
    ids = torch.tensor([tokens])
    return (-log_p(tiny_model(family), ids[:, :-1])[0].gather(1, ids[0, 1:, None])[:, 0]).tolist()


def text_of(db, tokens):
    """A text that has this many, with its end-of-text token."""
    return db.tokenizer.decode(db.tokenizer.encode("".join(TEXTS))[: tokens - 1])


@pytest.mark.parametrize(("family", "longest"), [("llama", 128), ("mistral", 128), ("gpt2", 121)])
def test_a_document_that_fits_scores_as_in_transformers(db, tmp_path, family, longest):
    texts = [text_of(db, tokens) for tokens in (2, 8, 9, 10, 50, longest)]
    table = db.tables.for_documents(
        [Document(str(n), x) for n, x in enumerate(texts)], tmp_path / "text"
    )
    scores = score(RetroModel.from_pretrained(save_base(tmp_path / "base", family)), table)
    each = ([BOS, *table.text.document(n)[2].tolist()] for n in range(len(texts)))
    expected = [loss for tokens in each for loss in their_losses(tokens, family)]
    assert scores.losses["off"][scores.is_scored] == pytest.approx(expected, abs=1e-4)
    summary = summarize(scores)
    assert (summary["tokens"], summary["bytes"]) == (len(expected), len("".join(texts)))


@pytest.mark.parametrize("stride", [16, 32])
def test_every_window_of_a_long_document_begins_with_it(base, db, tmp_path, stride):
    table = db.tables.for_documents([Document("long", text_of(db, 89))], tmp_path)
    model = RetroModel.from_pretrained(base)
    model.config = replace(model.config, sequence_length=32)
    scores, tokens = score(model, table, stride), table.text.document(0)[2].tolist()
    expected = their_losses([BOS, *tokens[:25]])
    for end in range(25 + stride, 90, stride):
        expected += their_losses([BOS, *tokens[end - 32 : end]])[-stride:]
    assert scores.losses["off"][scores.is_scored] == pytest.approx(expected, abs=1e-4)


def test_training_predicts_each_token_once_from_the_first_token_on(db, reader):
    table, pad = db.tables.of_split("validation"), reader.config.pad_id
    sequences = PackedDataset(table, 32, reader.config)
    numbers = np.arange(len(sequences) + 1)
    batch = sequences.read(numbers)
    inputs, targets, owners = (batch[x] for x in ("input_ids", "targets", "document_ids"))
    stored = [table.text.document(n)[2] for n in range(table.text.num_documents)]
    assert targets[targets != IGNORED].tolist() == np.concatenate(stored).tolist()
    assert sequences.count_targets(numbers) == table.text.num_tokens
    for row, owner in zip(inputs, owners, strict=True):
        for document in set(owner[row != pad]):
            first, *rest = row[(owner == document) & (row != pad)]
            assert (first, BOS in rest) == (BOS, False)

    chunks, neighbors = inputs.reshape(-1, SIZE), batch["neighbor_ids"].reshape(-1, 2, 2 * SIZE)
    is_text = chunks[:, 0] != pad
    every = np.arange(table.text.num_chunks)
    assert np.array_equal(neighbors[is_text], table.neighbors(every, 2))
    own = table.text.read(table.text.places(every), SIZE)
    assert np.array_equal(chunks[is_text][:, 1:], own[:, 1:])
    assert (neighbors[~is_text] == pad).all()


def test_scoring_reads_what_generation_reads_by_then(db, reader, tmp_path):
    words = " ".join(TEXTS[3].split()[2:30] + TEXTS[5].split()[2:30])
    tokens = db.tokenizer.encode(words)[:40]
    scores = score(
        reader, db.tables.for_documents([Document("new", db.tokenizer.decode(tokens))], tmp_path)
    )
    engine = Engine(reader, db.without_validation())
    params = SamplingParams(max_new_tokens=0, prompt_logprobs=0)
    (completion,) = engine.generate([db.tokenizer.decode(tokens)], params, align=True)
    expected = [-x.logprob for x in completion.prompt_logprobs]
    found, off = (scores.losses[x][scores.is_scored][:-1] for x in ("retrieval", "off"))
    assert found == pytest.approx(expected, abs=1e-4)
    assert np.array_equal(found[:SIZE], off[:SIZE])  # no chunk is complete before these
    assert (found[SIZE:] != off[SIZE:]).all()


def test_a_retrofit_starts_from_the_loss_of_transformers(base, db, tmp_path):
    (tmp_path / "text.txt").write_text(text := text_of(db, 50))
    words = "--db", db.path, "--data", tmp_path / "text.txt"
    settings = "trainer.max_steps=1", "trainer.precision=32", "trainer.accelerator=cpu"
    settings += ("model.copy_head=false", "model.suffix_head=false", "trainer.limit_val_batches=0")
    result = run_command("retrofit", base, *words, "--out", tmp_path / "run", *settings)
    assert result.status == 0, result.stderr
    expected = np.mean(their_losses([BOS, *db.tokenizer.encode(text), EOS]))
    (row,) = read_metrics(tmp_path / "run/metrics.csv")
    found = run_command("eval", tmp_path / "run", *words, "--precision", 32, "--json").json()
    assert [row["train_loss"], found["off"]["loss"]] == pytest.approx([expected] * 2, abs=1e-4)


def test_a_model_from_scratch_gets_none_and_is_compared_on_the_same_tokens(base, db, tmp_path):
    words = "train", "--db", db.path, "--out", tmp_path, *SMALL_RUN, "trainer.max_steps=1"
    assert run_command(*words).status == 0
    own, table = RetroModel.from_pretrained(tmp_path), db.tables.of_split("validation")
    assert BOS not in PackedDataset(table, 32, own.config).read(np.arange(4))["input_ids"]
    without, begun = score(own, table), score(RetroModel.from_pretrained(base), table)
    alone = summarize(without)
    assert alone["tokens"] == table.text.num_tokens - table.text.num_documents
    expected = begun.losses["off"][without.is_scored].mean()
    assert summarize(without, begun)["baseline"]["loss"] == pytest.approx(expected)
    assert summarize(begun, without)["baseline"] == alone["retrieval"]


def test_pairs_score_as_in_transformers(base, db):
    model, pair = RetroModel.from_pretrained(base), Pair("here", "abc def", " ghi", None)
    found = score_answers(model, PairDataset([pair], model.config, model.tokenizer, None))
    tokens = [BOS, *db.tokenizer.encode("abc def ghi"), EOS]
    assert found["off"]["loss"] == pytest.approx(np.mean(their_losses(tokens)[-found["tokens"] :]))


def test_pairs_and_lm_eval_read_special_tokens_as_a_prompt_does(base, db, reader):
    text = "abc</s><s>def"
    expected = AutoTokenizer.from_pretrained(base).encode(text)
    (pair,) = PairDataset([Pair("here", text, " a", (text,))], reader.config, None, db).encoded
    assert pair.tokens[: pair.prompt_length][-len(expected) :].tolist() == expected
    assert pair.contexts[0].token_ids == db.tokenizer.encode(text)
    model = RetroLM(base)
    assert model.tok_encode(text) == model.tok_encode("<s>" + text) == expected


def test_lm_eval_begins_every_window_and_cut_prompt_with_it(base, db):
    def ask(kind, *arguments, **options):
        model = RetroLM(base, max_length=16, precision=32, **options)
        return getattr(model, kind)([Instance(kind, {}, arguments, 0)], disable_tqdm=True)[0]

    text = text_of(db, 33)
    tokens = db.tokenizer.encode(text)
    windows = their_losses([BOS, *tokens[:16]]) + their_losses([BOS, *tokens[16:]])
    assert ask("loglikelihood_rolling", text) == pytest.approx(-sum(windows), abs=1e-3)

    *context, last = db.tokenizer.encode(text + "\n")
    assert context == tokens
    request = [(None, [BOS, *context], [last])]
    ((found, _),) = RetroLM(base, max_length=16, precision=32)._loglikelihood_tokens(request)
    assert found == pytest.approx(-their_losses([BOS, *context[-15:], last])[-1], abs=1e-4)

    for first, adds in (([BOS], None), (tokens[-10:-9], False)):
        prompt = torch.tensor([first + tokens[-9:]])
        new = tiny_model().generate(prompt, max_new_tokens=6, do_sample=False)[0, 10:]
        found = ask("generate_until", text, {"max_gen_toks": 6}, add_bos_token=adds)
        assert found == db.tokenizer.decode(new.tolist())

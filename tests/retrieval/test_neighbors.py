"""Neighbours other than the ten stored ones: more of them, the caller's own, and a text's."""

import dataclasses
import pickle
import shutil

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import retro
from retro import Database, RetroConfig, RetroError, RetroModel
from retro.datasets.packed import PackedDataset
from retro.retrieval.build import builder
from retro.training import DataConfig, RetroDataModule, RetroModule
from tests.helpers import SMALL_RUN, documents, run_command, small_config
from tests.retrieval.databases import SPLITS, neighbors_by_name, prose, texts_in

MORE = "model.num_neighbors=12"


def train(db, out, steps, *overrides, **options):
    words = [*SMALL_RUN, f"trainer.max_steps={steps}", "optimizer.decay=constant", *overrides]
    return retro.train(db, out, overrides=words, **options)


def losses(run):
    return [row["train_loss"] for row in run.metrics if "train_loss" in row]


def fit(db, steps, config, checkpoint=None, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = pl.Trainer(accelerator="cpu", max_steps=steps, **quiet | options)
    data = RetroDataModule(db, DataConfig(sequence_length=32, global_batch_size=4))
    trainer.fit(RetroModule(config), data, ckpt_path=checkpoint)
    return trainer


def assert_same_weights(*trainers):
    first, second = (trainer.lightning_module.state_dict() for trainer in trainers)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.fixture(scope="module")
def wide(database, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("wide") / "db"
    options = "--chunk-size", 8, "--validation-fraction", 0.15, "--tokenizer", database.path
    result = run_command("prepare", corpus, "--out", out, *options, "--num-neighbors", 12, "--json")
    assert result.json()["num_neighbors"] == 12
    return Database.open(out)


@pytest.fixture(scope="module")
def wide_run(wide, tmp_path_factory):
    return train(wide, tmp_path_factory.mktemp("wide") / "run", 4, MORE)


def test_more_can_be_stored_and_edits_keep_that_many(wide, database, tmp_path):
    assert {chunk: x[:10] for chunk, x in neighbors_by_name(wide).items()} == neighbors_by_name(
        database
    )
    db = Database.open(shutil.copytree(wide.path, tmp_path / "db"))
    for edit in (lambda: db.add({"new": prose(0)}), db.compact):
        edit()
        assert len(neighbors_by_name(db)["new", 0]) == 12


def test_a_run_searches_once_for_more_and_resumes_exactly(
    database, wide_run, tmp_path, monkeypatch
):
    db = Database.open(shutil.copytree(database.path, tmp_path / "db"))
    assert retro.plan(db, overrides=[MORE]).model.num_neighbors == 12
    train(db, tmp_path / "run", 2, MORE)
    db.add({"new": documents()[1].text + prose(0)})
    db.remove("02.txt")
    with monkeypatch.context() as patch:
        patch.delattr(builder, "find_neighbors")
        assert losses(train(db, tmp_path / "run", 4, MORE)) == losses(wide_run)
    train(db, tmp_path / "run", 5, MORE, use_current_db=True)
    (tables,) = (tmp_path / "run/neighbors").iterdir()
    rows = np.load(tables / "train-12/neighbors/places.npy")
    assert len(rows) == db.tables.of_split("train").text.stored.num_chunks


def test_several_ranks_read_more_as_one_does(database, wide_run, tmp_path):
    run = train(database, tmp_path / "run", 4, MORE, "trainer.devices=2")
    assert losses(run) == pytest.approx(losses(wide_run), abs=1e-5)


def test_scoring_searches_for_more(database, wide, wide_run):
    text = {"new": documents()[3].text[::2] + documents()[4].text[:90]}
    for options in ({"sweep": True}, {"data": text}):
        found, expected = (retro.evaluate(wide_run, x, **options) for x in (database, wide))
        assert found.to_dict() | {"names": None} == expected.to_dict() | {"names": None}


def test_other_text_and_a_plain_trainer_get_more(database, wide, tmp_path):
    text = dict(documents(6))
    runs = [train(x, tmp_path / x.fingerprint, 1, MORE, data=text) for x in (database, wide)]
    assert losses(runs[0]) == losses(runs[1])
    config = small_config(**database.model_settings(), num_neighbors=12)
    assert_same_weights(fit(database, 2, config), fit(wide, 2, config))


def test_copies_do_not_read_themselves_in_a_new_search(database, tmp_path):
    corpus = {"a": prose(0), "b": prose(0), "c": prose(1)}
    options = {"validation_fraction": 0, "near_duplicates": "ignore"}
    db = retro.prepare(corpus, tmp_path / "db", database.tokenizer, 8, **options)
    table = db.tables.for_model("train", 12, tmp_path / "more")
    assert np.array_equal(table.places[:, :10], db.tables.of_split("train").places)


def numbers_in(db):
    tables = {split: db.tables.of_split(split) for split in SPLITS}
    return {split: table.source.chunks_at(table.places) for split, table in tables.items()}


def test_chunks_are_numbered_as_the_arrays_are(database, tmp_path):
    db = Database.open(shutil.copytree(database.path, tmp_path / "db"))
    db.remove(db.chunks().documents[40])
    for split in SPLITS:
        chunks, joined = db.chunks(split), {}
        for name, text in zip(chunks.documents, chunks.texts, strict=True):
            joined[name] = joined.get(name, "") + text
        assert joined == texts_in(db.tables.of_split(split).text)
    numbers = np.arange(len(db.chunks()))[::-1, None]
    found = db.with_neighbors(numbers).tables.of_split("train").neighbors(np.arange(99), 1)
    assert np.array_equal(found[:, 0, :8], db.chunks().token_ids[::-1][:99])


def test_given_neighbors_lose_their_own_document_and_copies(database, logged):
    own = np.arange(len(database.chunks()))
    last = np.full_like(own, own[-1])
    table = database.with_neighbors(np.stack([own, last, last, 0 * own - 1], 1)).tables.of_split(
        "train"
    )
    is_last = np.array(database.chunks().documents) == database.chunks().documents[-1]
    expected = [[-1 if x else own[-1], -1, -1, -1] for x in is_last]
    assert table.source.chunks_at(table.places).tolist() == expected
    assert f"Dropped {2 * len(own) + is_last.sum():,} of" in logged[-1]


def test_given_neighbors_train_and_score_and_must_not_change(database, wide, wide_run, tmp_path):
    arrays = numbers_in(wide)
    db = database.with_neighbors(**arrays)
    train(db, tmp_path / "run", 2, MORE)
    misplaced = database.with_neighbors(arrays["train"][::-1], arrays["validation"][::-1])
    for other in (misplaced, database):
        with pytest.raises(RetroError, match="began with other neighbours"):
            train(other, tmp_path / "run", 4, MORE)
    run = train(database.with_neighbors(**arrays), tmp_path / "run", 4, MORE)
    assert losses(run) == losses(wide_run)
    scores = [retro.evaluate(run, x, sweep=True).retrieval for x in (db, wide, misplaced)]
    assert scores[0] == scores[1] != scores[2]
    sent_to_a_worker = pickle.loads(pickle.dumps(misplaced))
    assert retro.evaluate(run, sent_to_a_worker).retrieval == scores[2]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_a_plain_trainer_takes_them_and_notices_a_change(database, wide, tmp_path):
    config = small_config(**database.model_settings(), num_neighbors=12)
    db = database.with_neighbors(**numbers_in(wide))
    fit(db, 1, config).save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(RetroError, match="began with other neighbours"):
        fit(database, 2, config, tmp_path / "last.ckpt")
    assert fit(db, 2, config, tmp_path / "last.ckpt").global_step == 2
    assert_same_weights(fit(db, 2, config), fit(wide, 2, config))


def test_wrong_arrays_are_refused(database, trained, tmp_path):
    arrays = numbers_in(database)
    for wrong, message in (
        (arrays["train"][1:], "has the shape"),
        (arrays["train"][:, 0], "has the shape"),
        (arrays["train"] + 0.0, "must be integers"),
        (arrays["train"] + 9999, "must be from 0 to"),
    ):
        with pytest.raises(RetroError, match=f"^`train` .*{message}"):
            database.with_neighbors(wrong)
    with pytest.raises(RetroError, match="the validation split has no neighbours"):
        train(database.with_neighbors(arrays["train"]), tmp_path / "run", 1)
    with pytest.raises(RetroError, match=r"has only 10: .* wider ones"):
        train(database.with_neighbors(**arrays), tmp_path / "run", 1, MORE)
    with pytest.raises(RetroError, match="no rows for other text"):
        retro.evaluate(trained, database.with_neighbors(**arrays), {"new": prose(0)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("bos_id", [None, 2])
@pytest.mark.parametrize("split", SPLITS)
def test_a_texts_inputs_are_those_of_training(database, split, bos_id):
    table = database.tables.of_split(split)
    config = RetroConfig(**database.model_settings(), num_neighbors=3, bos_id=bos_id)
    name, text = next(iter(texts_in(table.text).items()))
    inputs = database.model_inputs(text, config)
    length = inputs.input_ids.shape[1]
    expected = PackedDataset(table, 1024, config).read(np.array([0]))
    assert inputs.input_ids.tolist() == expected["input_ids"][:, :length].tolist()
    assert inputs.neighbor_ids.tolist() == expected["neighbor_ids"][:, : length // 8].tolist()
    passages = [passage for chunk in inputs.passages for passage in chunk]
    rows = [row[row != config.pad_id].tolist() for row in inputs.neighbor_ids.view(-1, 16)]
    assert [passage.token_ids for passage in passages] == [row for row in rows if row]
    assert name not in {passage.document for passage in passages}


def test_a_model_takes_a_texts_inputs(database, trained):
    model = RetroModel.from_pretrained(trained)
    for text in ("a", prose(0, 12)):
        inputs = database.model_inputs(text, model.config)
        logits = model(inputs.input_ids, inputs.neighbor_ids).logits
        assert logits.shape[:2] == inputs.input_ids.shape
    with pytest.raises(RetroError, match="chunk size 4"):
        database.model_inputs("a", dataclasses.replace(model.config, chunk_size=4))

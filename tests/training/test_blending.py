"""Training on a blend of corpora."""

import csv
import itertools
import json
import shutil

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import yaml

import retro
from retro import RetroError, RetroModel
from retro.checkpoint.run_folder import read_metrics
from retro.config import IGNORED
from retro.datasets.blend import passes
from retro.datasets.packed import PackedDataset
from retro.parallel.groups import Group
from retro.training import DataConfig, RetroDataModule, RetroModule
from retro.training.batches import TrainingBatches
from tests.helpers import documents, files_in, run_command, small_config, succeed
from tests.ranks import on_ranks
from tests.training.runs import RUN, assert_same_outcome, curve, train, train_words, weights
from tests.training.test_lightning import quiet_trainer

ODD = '=a,"b".txt'
SETTINGS = ("data.neighbor_dropout=0.3", "model.suffix_head=true", "trainer.val_check_interval=5")


def blend_of(*pairs):
    return "data.blend=[" + ",".join(f"{{data:'{x}',weight:{w}}}" for x, w in pairs) + "]"


@pytest.fixture(scope="module")
def corpora(database, tmp_path_factory):
    """The database, records of which a few are in it too, and one short document."""
    folder, texts = tmp_path_factory.mktemp("corpora"), documents(60)
    records = (json.dumps({"text": x.text}) + "\n" for x in texts[25:])
    (folder / "news.jsonl").write_text("".join(records))
    (folder / ODD).write_text(texts[0].text[::-1][:150])
    return database.path, folder / "news.jsonl", folder / ODD


@pytest.fixture(scope="module")
def blend(corpora):
    return blend_of(*zip(corpora, (70, 20, 10), strict=True))


@pytest.fixture(scope="module")
def blended(database, blend, tmp_path_factory):
    """A finished run, and what it has printed."""
    out = tmp_path_factory.mktemp("blended") / "run"
    return out, train(database.path, out, blend, *SETTINGS, "checkpoint.keep=9").stderr


def data_of(run, database, corpora):
    entries = [{"data": x, "weight": w} for x, w in zip(corpora, (70, 20, 10), strict=True)]
    config = DataConfig(sequence_length=32, global_batch_size=4, blend=entries)
    data = RetroDataModule(database, config)
    data.joined_text = run / "text"
    return data


def rewound(run, folder):
    """A copy of `run` as it was when it had saved its sixth step."""
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("model", "step-*9", "step-*10"))
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"model_step": None}))
    return folder


def losses(run):
    rows = read_metrics(run / "metrics.csv")
    return [{key: x for key, x in row.items() if "loss" in key} for row in rows]


def texts_of(run, database, name):
    return set(database.tables.open_documents(run / "text" / name).text.digests.tolist())


def test_batches_hold_the_shares_and_each_pass_has_a_new_order(blended, database, corpora):
    data, model = data_of(blended[0], database, corpora), small_config(**database.model_settings())
    sequences = data.training_sequences(model)
    known = {}
    for number, corpus in enumerate(sequences.corpora):
        rows = corpus.read(np.arange(len(corpus)))
        for row in range(len(corpus)):
            known[b"".join(x[row].tobytes() for x in rows.values())] = number, row
    config = DataConfig(sequence_length=32, global_batch_size=1000, micro_batch_size=250)
    batches = list(TrainingBatches(sequences, config, Group(), 0, lambda: 0, torch.device("cpu")))
    rows = (zip(*(x.numpy() for x in batch.inputs.values()), strict=True) for batch in batches)
    stream = [known[b"".join(x.tobytes() for x in row)] for row in itertools.chain(*rows)]
    assert np.bincount([number for number, _ in stream]).tolist() == [700, 200, 100]
    assert batches[0].step_targets == sum((x.inputs["targets"] != IGNORED).sum() for x in batches)
    size, own = len(sequences.corpora[0]), [row for number, row in stream if number == 0]
    assert own[:size] != own[size : 2 * size]
    assert len(set(own[:size])) == len(set(own[size : 2 * size])) == size


def test_no_document_is_leaked_or_retrieves_itself(blended, database):
    run, stores = blended[0], database.tables.snapshot.stores
    trained, held_out = (set(stores[x].digests.tolist()) for x in ("train", "validation"))
    own_trained, own_held_out = (texts_of(run, database, x) for x in ("1-train", "1-validation"))
    assert own_trained & trained
    assert own_held_out & held_out
    assert own_held_out - held_out
    assert not (trained | own_trained) & (held_out | own_held_out)
    table = database.tables.open_documents(run / "text/1-train")
    owners = table.text.places(np.arange(table.text.num_chunks))[:, :1]
    found = table.places[..., 0]
    assert not ((table.source.digests[found] == table.text.digests[owners]) & (found >= 0)).any()


def test_each_corpus_has_its_validation_loss(blended, database):
    run, printed = blended
    with (run / "metrics.csv").open() as file:
        header = next(csv.reader(file))
    assert header[-6::2] == ["val_loss/db", "val_loss/news.jsonl", f"val_loss/{ODD}"]
    last = losses(run)[-1]
    for key in ("val_loss", "val_loss_random"):
        expected = (7 * last[f"{key}/db"] + 2 * last[f"{key}/news.jsonl"]) / 9
        assert last[key] == pytest.approx(expected)
    assert f"val_loss/{ODD}" not in last
    assert f"{ODD} has no validation loss" in printed

    model = RetroModel.from_pretrained(run)
    held_out = PackedDataset(
        database.tables.open_documents(run / "text/1-validation"), 32, model.config
    )
    batch = held_out.read(np.random.default_rng([0, 0]).permutation(len(held_out))[:8])
    loss = model(**{key: torch.from_numpy(x) for key, x in batch.items()}).loss.item()
    assert last["val_loss/news.jsonl"] == pytest.approx(loss, abs=1e-5)


def test_a_run_and_its_plan_say_the_passes(blended, database, corpora, blend, monkeypatch):
    def said(printed):
        return [line for line in printed.splitlines() if "of the blend" in line]

    def planned(*words):
        return said(succeed("plan", "--db", database.path, *RUN, blend, *words).stdout)

    model = small_config(**database.model_settings())
    sizes = list(map(len, data_of(blended[0], database, corpora).training_sequences(model).corpora))
    expected = [
        f"{name}: {share}% of the blend, {drawn / size:.3g} passes over its {size} sequences"
        for name, share, drawn, size in zip(
            ("db", "news.jsonl", ODD), (70, 20, 10), (28, 8, 4), sizes, strict=True
        )
    ]
    assert said(blended[1]) == planned() == expected
    assert planned("minutes=5")[2].endswith(f"sequences every {sizes[2] / 0.4:.3g} steps")
    in_an_epoch = "trainer.max_steps=-1", "trainer.max_epochs=1"
    assert planned(*in_an_epoch) == planned(f"trainer.max_steps={-(-sum(sizes) // 4)}")
    monkeypatch.setattr(passes, "_MOST_BYTES_TO_COUNT", 1000)
    first, large, last = planned()
    assert [first, last] == expected[::2]
    assert "8 sequences; training counts the passes" in large


def test_the_model_names_no_corpus(blended):
    published = b"".join(files_in(blended[0] / "model").values())
    assert b"shares: [0.7, 0.2, 0.1]" in published
    assert b"news" not in published


def test_a_blend_of_the_database_alone_is_the_plain_run(plain, database, tmp_path):
    overrides = dict(x.split("=") for x in RUN)
    overrides = {key: yaml.safe_load(x) for key, x in overrides.items()} | {"optimizer.lr": 3e-3}
    blend = [{"data": database.path, "weight": 3}]
    retro.train(database, tmp_path, overrides=overrides | {"data.blend": blend})
    assert_same_outcome(tmp_path, plain, tolerance=0)


def test_it_resumes_exactly_from_its_own_file_and_moved_text(blended, corpora, tmp_path):
    run = rewound(blended[0], tmp_path / "run")
    settings = yaml.safe_load((run / "config.yaml").read_text())
    settings["data"]["blend"][1]["data"] = str(shutil.copy(corpora[1], tmp_path))
    for entry in settings["data"]["blend"]:
        entry["weight"] /= 100
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(settings))
    result = succeed("train", "--out", run, "--config-dir", tmp_path, "--config-name", "mine")
    assert "step-00000006" in result.stderr
    assert losses(run) == losses(blended[0])
    torch.testing.assert_close(weights(run), weights(blended[0]), atol=0, rtol=0)


def test_a_resume_names_what_has_changed(blended, database, corpora, corpus, tmp_path):
    run, (db, news, odd) = rewound(blended[0], tmp_path / "run"), corpora
    before = files_in(run)
    for blend, cause in {
        blend_of((db, 60), (news, 30), (odd, 10)): "70%, 20%, 10% and now give 60%, 30%, 10%",
        blend_of((db, 70), (corpus, 20), (odd, 10)): f"{corpus} in data.blend holds other text",
        blend_of((news, 20), (db, 70), (odd, 10)): "another order",
        blend_of((db, 70), (news, 30)): "was 3 and is now 2",
        "data.blend=null": "began with a data.blend",
    }.items():
        run_command(*train_words(db, run, blend, *SETTINGS)).assert_refused("cannot resume", cause)
    assert files_in(run) == before


def test_the_current_database_moves_no_document_across_the_split(
    blended, database, corpora, tmp_path
):
    run, db = (
        rewound(blended[0], tmp_path / "run"),
        shutil.copytree(database.path, tmp_path / "new"),
    )
    edited = retro.Database.open(db)
    edited.add(documents(60)[40:])
    blend = blend_of(*zip((db, *corpora[1:]), (70, 20, 10), strict=True))
    train(db, run, blend, *SETTINGS, "trainer.max_steps=7", "--use-current-db")
    assert texts_of(run, edited, "1-train") == texts_of(blended[0], database, "1-train")
    now, earlier = (texts_of(x, edited, "1-validation") for x in (run, blended[0]))
    assert now == earlier - set(edited.tables.snapshot.stores["train"].digests.tolist()) != earlier
    assert "val_loss/db" in losses(run)[4]
    assert "val_loss/new" in losses(run)[6]


def fit_on_own_trainer(path, entries, checkpoint=None, **options):
    config = DataConfig(sequence_length=32, global_batch_size=4, blend=entries)
    data = RetroDataModule(path, config)
    module = RetroModule(small_config(**data.database.model_settings()))
    trainer = quiet_trainer(max_steps=4, limit_val_batches=1, num_sanity_val_steps=0, **options)
    trainer.fit(module, data, ckpt_path=checkpoint)
    return trainer.validate(module, data, verbose=False)[0]


def train_in_both_ways(path, out, words, entries):
    train(path, out, *words)
    return fit_on_own_trainer(path, entries, devices=2, strategy="ddp")


def test_two_ranks_and_a_plain_trainer(blended, database, corpora, blend, tmp_path):
    entries = [{"data": corpora[1], "weight": 2}, {"data": database.path, "weight": 1}]
    words = blend, *SETTINGS, "data.micro_batch_size=1"
    on_two = on_ranks(2, train_in_both_ways, database.path, tmp_path / "run", words, entries)
    assert_same_outcome(tmp_path / "run", blended[0])
    torch.testing.assert_close(losses(tmp_path / "run"), losses(blended[0]), atol=1e-4, rtol=0)

    saved = tmp_path / "saved/step=2.ckpt"
    saver = pl.callbacks.ModelCheckpoint(
        saved.parent, "{step}", save_top_k=-1, every_n_train_steps=2
    )
    whole = fit_on_own_trainer(database.path, entries, enable_checkpointing=True, callbacks=[saver])
    assert {"val_loss", "val_loss/db", "val_loss_random/news.jsonl"} < whole.keys()
    assert on_two == [pytest.approx(whole, abs=1e-4)] * 2
    assert fit_on_own_trainer(database.path, entries, saved) == whole
    with pytest.raises(RetroError, match=r"cannot resume: .* another order"):
        fit_on_own_trainer(database.path, entries[::-1], saved)
    edited = retro.Database.open(shutil.copytree(database.path, tmp_path / "db"))
    edited.add(documents(60)[40:])
    with pytest.raises(RetroError, match=r"cannot resume: .* what data.blend holds out"):
        fit_on_own_trainer(edited, [entries[0], {"data": edited.path, "weight": 1}], saved)


def test_a_retrofit_reads_a_blend_with_the_options(llama, llama_database, corpus, tmp_path):
    records = (json.dumps({"body": x.text}) + "\n" for x in documents(50)[40:])
    (tmp_path / "news.jsonl").write_text("".join(records))
    words = [blend_of((corpus / "0*.txt", 1), (tmp_path / "news.jsonl", 1)), "--text-field", "body"]
    words += [x for x in RUN if not x.startswith("model.")] + ["trainer.max_steps=2"]
    succeed("retrofit", llama, "--db", llama_database.path, "--out", tmp_path / "run", *words)
    assert {f"val_loss/{corpus.name}/0*.txt", "val_loss/news.jsonl"} < {
        *losses(tmp_path / "run")[1]
    }
    assert len(curve(tmp_path / "run")) == 2


@pytest.mark.parametrize("command", ["train", "plan"])
def test_what_cannot_be_blended_is_refused(command, database, llama_database, corpus, tmp_path):
    db, pairs, empty, held_out = database.path, *(tmp_path / x for x in ("p.jsonl", "e", "h.txt"))
    pairs.write_text('{"prompt": "a", "completion": "b"}\n')
    empty.mkdir()
    held_out.write_text(database.text(next(database.tables.snapshot.stores["validation"].ids())))
    for words, cause in [
        ([blend_of((tmp_path / "absent", 1))], "absent does not exist"),
        ([blend_of((db, 1), (empty, 1))], f"no utf-8 text in {empty}"),
        ([blend_of((pairs, 1))], "holds pairs or questions"),
        ([blend_of((corpus, 1), (f"{corpus}/.", 1))], "twice"),
        ([blend_of((llama_database.path, 1))], "another database than --db"),
        ([blend_of((held_out, 1))], "holds out all of its documents"),
        ([blend_of((db, 1)), "--data", corpus], "--data and data.blend"),
        ([blend_of((db, 1)), "--encoding", "cp1252"], "--encoding is one of the options"),
    ]:
        result = run_command(command, *train_words(db, tmp_path / "run", *words)[1:])
        result.assert_refused(cause)
        assert not (tmp_path / "run").exists()


def test_the_quickstart_refuses_a_blend(corpus, tmp_path):
    with pytest.raises(RetroError, match=r"for data.blend, use `retro.train`"):
        retro.quickstart(corpus, tmp_path / "out", [blend_of((corpus, 1))])
    assert not (tmp_path / "out").exists()

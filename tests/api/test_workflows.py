"""The Python API, called as a script or a notebook would."""

import ast
import os
import re
import signal
import subprocess
import threading

import datasets
import hydra
import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf

import retro
from retro import RetroError
from retro.api.configuration import Composition, override_words
from retro.cli.output import in_command_words
from tests.helpers import ROOT, SMALL_RUN, documents, files_in, run_command
from tests.training.runs import curve, wait_until

SHORT = [*SMALL_RUN, "trainer.max_steps=4"]
SMALL_DATABASE = {"vocab_size": 401, "chunk_size": 8, "validation_fraction": 0.15}
RECORDS = [{"id": name, "text": text} for name, text in documents()]
PAIRS = [{"prompt": "abc def", "completion": " ghi", "contexts": ["abc def ghi"]}] * 4
UNREAD_PAIRS = [{"prompt": "abc def", "completion": " ghi"}]


@pytest.fixture
def no_subprocess(monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda *a, **k: pytest.fail(f"started {a}"))


@pytest.mark.parametrize(
    "form",
    [
        lambda: dict(map(tuple, documents())),
        lambda: RECORDS,
        lambda: iter(RECORDS),
        lambda: [{"ID": x["id"], "Text": x["text"].replace("\n", "\r\n")} for x in RECORDS],
        lambda: [*RECORDS, {"id": "blank", "text": None}, {}],
        lambda: pd.DataFrame(RECORDS),
        lambda: datasets.Dataset.from_list(RECORDS),
        lambda: datasets.Dataset.from_list(RECORDS)[:],
        lambda: datasets.Dataset.from_list(RECORDS).data.table,
        lambda: datasets.Dataset.from_list(RECORDS).to_iterable_dataset(),
        lambda: datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)),
    ],
)
def test_text_in_memory_makes_the_same_database_as_files(form, database, tmp_path):
    made = retro.prepare(form(), tmp_path / "db", database.tokenizer, 8, validation_fraction=0.15)
    for split in ("train", "validation"):
        ours, theirs = made.tables.of_split(split), database.tables.of_split(split)
        assert list(ours.text.ids()) == list(theirs.text.ids())
        np.testing.assert_array_equal(ours.places, theirs.places)


@pytest.mark.parametrize(
    ("corpus", "options", "words"),
    [
        ([{"body": "a"}], {}, "['body'] with `text_field`"),
        ([{"id": 1, "text": "a"}] * 2, {}, "`id_field=''`"),
        ([{"text": "a"}, "b"], {}, "record 1 is a str"),
        ({"a": 1}, {}, "both be strings"),
        (7, {}, "holds no text"),
        ([], {}, "no text"),
        (RECORDS, {"encoding": "utf-16"}, "`encoding` is for files"),
        (RECORDS, {"text_feld": "a"}, "did you mean text_field"),
        (RECORDS, {"chunksize": 2}, "did you mean chunk_size"),
        (RECORDS, {"exclude": {"a": "b"}, "exclude_field": "c"}, "`exclude_field` is for files"),
        (RECORDS, {"chunk_size": 1}, "`chunk_size` is 1"),
        (RECORDS, {"tokenizer": "a", "vocab_size": 500}, "`vocab_size` is for"),
    ],
)
def test_prepare_refuses_in_the_words_of_its_arguments(corpus, options, words, tmp_path):
    with pytest.raises(RetroError, match=re.escape(words)):
        retro.prepare(corpus, tmp_path / "db", **options)
    assert not (tmp_path / "db").exists()


def test_a_test_split_is_never_taken_in_silently(tmp_path):
    splits = datasets.Dataset.from_list(RECORDS).train_test_split(0.2, seed=0)
    with pytest.raises(RetroError, match="choose one of the splits"):
        retro.prepare(splits, tmp_path / "db")
    db = retro.prepare(RECORDS, tmp_path / "db", exclude=splits["test"], **SMALL_DATABASE)
    kept = {x for split in ("train", "validation") for x in db.tables.of_split(split).text.ids()}
    assert kept
    assert kept.isdisjoint(splits["test"]["id"])


def test_runs_in_one_process_equal_the_commands(database, tmp_path, no_subprocess):
    handlers = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]
    first = retro.train(database, tmp_path / "first", "tiny", SHORT)
    retro.train(database, tmp_path / "other", overrides=[*SHORT, "seed=1"])
    again = retro.train(database.path, tmp_path / "again", overrides=SHORT)
    run_command("train", "--db", database.path, "--out", tmp_path / "command", *SHORT)
    assert files_in(first.model_path) == files_in(again.model_path)
    assert files_in(first.model_path) == files_in(tmp_path / "command/model")
    assert files_in(first.model_path) != files_in(tmp_path / "other/model")
    assert [row["step"] for row in first.metrics] == [1, 2, 3, 4]
    assert handlers == [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]

    scores = retro.evaluate(first, database, baseline=again)
    words = "eval", first.path, "--db", database.path, "--baseline", again.path
    assert scores.to_dict() == run_command(*words, "--json").json()
    assert f"{scores}\n" == run_command(*words).stdout
    assert scores.baseline == scores.retrieval != scores.off
    model = retro.RetroModel.from_pretrained(first)
    assert retro.evaluate(model, database).retrieval == scores.retrieval
    assert retro.Engine(first, database).generate(["abc"])


def test_data_may_be_records(database, trained, corpus, tmp_path):
    from_records = retro.evaluate(trained, database, RECORDS)
    assert from_records.retrieval == retro.evaluate(trained, database, corpus).retrieval
    run = retro.train(database, tmp_path / "text", overrides=SHORT, data=iter(RECORDS))
    same = retro.train(database, tmp_path / "files", overrides=SHORT, data=corpus)
    assert curve(run.path) == curve(same.path)
    pairs = datasets.Dataset.from_list(PAIRS)
    steps = {"trainer.max_steps": 2, "data.global_batch_size": 4}
    tuned = retro.train(out=tmp_path / "pairs", overrides=steps, init=trained, data=pairs)
    assert retro.evaluate(tuned, data=pairs).retrieval.f1 is not None


def test_records_without_ids_are_not_taken_for_the_databases_rows(database, trained, tmp_path):
    rows = [{"text": x["text"]} for x in RECORDS]
    db = retro.prepare(rows, tmp_path / "db", database.tokenizer, 8, validation_fraction=0)
    quotations = [{"text": x["text"][:120]} for x in rows]
    named = [{"id": f"quotation {number}", **x} for number, x in enumerate(quotations)]
    scores = [retro.evaluate(trained, db, data).retrieval for data in (quotations, named)]
    assert scores[0] == scores[1]


def test_a_run_outlives_a_change_of_folder(database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = OmegaConf.create({"trainer.max_steps": 1, "model.cross_attention_layers": [0]})
    run = retro.train(database, "run", overrides=settings)
    here = retro.evaluate(run, database, sequence_length=np.int64(64), devices=np.int64(1))
    assert here.to_dict()["names"]["model"] == "run"
    monkeypatch.chdir(database.path)
    assert retro.evaluate(run, database, sequence_length=64).retrieval == here.retrieval


def arrays_for(db):
    splits = ("train", "validation")
    return db.with_neighbors(*(np.zeros((len(db.chunks(x)), 2), int) for x in splits))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda db, run: retro.train(db, "a", max_steps=3), "settings go in `overrides`"),
        (lambda db, run: retro.train(db, "a", {"seed": 1}), "`preset` is a dict"),
        (lambda db, run: retro.train(db, run / "run.json/a"), "is inside the file"),
        (lambda db, run: retro.prepare(RECORDS, run / "run.json/a"), "is inside the file"),
        (lambda db, run: retro.prepare(RECORDS, None), "`out` is a NoneType"),
        (lambda db, run: retro.plan(db, overrides={"logger": None}), "leave logger out"),
        (lambda db, run: retro.plan(db, overrides={"logger._target_": "a.b"}), "cannot use logger"),
        (lambda db, run: retro.plan(db, data=[{"prompt": "a " * 999, "completion": "b"}]), "takes"),
        (lambda db, run: retro.plan(arrays_for(db), data=RECORDS), "no rows for other text"),
        (lambda db, run: retro.evaluate(run, arrays_for(db), UNREAD_PAIRS), "no rows for other"),
        (lambda db, run: retro.evaluate(None, db), "`model` is a NoneType"),
        (lambda db, run: retro.evaluate(run, {"a": "b"}), "`db` is a dict"),
        (lambda db, run: retro.evaluate(run, db, report=True), "`report` is a bool"),
        (lambda db, run: retro.evaluate(run, db, stride=8.0), "give a whole number"),
        (lambda db, run: db.search(["a"]), "give one string"),
        (lambda db, run: db.search("a", k=2.0), "give a whole number"),
        (lambda db, run: db.remove(3), "'3'"),
    ],
)
def test_a_mistaken_call_is_told_why(call, words, database, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RetroError, match=re.escape(words)):
        call(database, trained)


def test_a_retrofit_adds_retrieval(llama, llama_database, tmp_path):
    steps = {"trainer": {"max_steps": 1}, "data.sequence_length": 32}
    run = retro.retrofit(llama, llama_database, tmp_path / "run", steps, unfreeze=True)
    assert retro.RetroModel.from_pretrained(run.model_path).config.retrieves
    with pytest.raises(RetroError, match="retrieves already"):
        retro.retrofit(run, llama_database, tmp_path / "again")


def test_workers_give_the_results_of_one_device(database, tmp_path, logged):
    options = {"overrides": SHORT, "data": iter(RECORDS)}
    alone = retro.train(database, tmp_path / "alone", **options)
    options = {"overrides": [*SHORT, "trainer.devices=2"], "data": iter(RECORDS)}
    both = retro.train(database, tmp_path / "both", **options)
    torch.testing.assert_close(curve(both.path), curve(alone.path), atol=1e-4, rtol=0)
    assert len(list(both.path.glob("checkpoints/*/rank-*"))) == 2
    assert f"Saved {both.model_path} after 4 steps" in logged
    shared = retro.evaluate(both, database, RECORDS, report=tmp_path / "report.html", devices=2)
    expected = retro.evaluate(both, database, RECORDS)
    assert shared.retrieval.loss == pytest.approx(expected.retrieval.loss, rel=1e-5)
    assert "With random neighbours" in (tmp_path / "report.html").read_text()
    assert not torch.distributed.is_initialized()


def test_ctrl_c_saves_and_then_raises_as_usual(database, tmp_path):
    def press():
        wait_until((tmp_path / "checkpoints/step-00000002").exists)
        os.kill(os.getpid(), signal.SIGINT)

    endless = [*SMALL_RUN, "trainer.max_steps=100000", "checkpoint.every_n_steps=2"]
    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        retro.train(database, tmp_path, overrides=[*endless, "checkpoint.keep=1000"])
    assert (tmp_path / f"checkpoints/step-{int(curve(tmp_path)[-1]['step']):08d}").exists()


def test_a_plan_is_the_commands():
    plan = retro.plan(preset="paper_1_5b", overrides={"trainer.devices": 8})
    words = "plan", "model=paper_1_5b", "trainer.devices=8"
    assert plan.to_dict() == run_command(*words, "--json").json()
    assert plan.devices == plan.layout["data"] == 8


@pytest.mark.parametrize(
    "value",
    [None, True, -3, 1e-5, "1e-5", "a,b 'c' ${d} \\", [], [1, [2]], {"hours": 1}, np.float32(0.5)],
)
def test_an_override_keeps_its_value(value):
    composed = Composition({}, override_words({"trainer.max_time": value})).compose()
    assert composed.settings["trainer"]["max_time"] == value


def test_a_callers_own_hydra_is_left_alone(tmp_path):
    (tmp_path / "theirs.yaml").write_text("a: 1")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert retro.plan(preset="tiny").parameters
        assert hydra.compose("theirs") == {"a": 1}


def test_only_the_commands_spell_flags():
    theirs = {"--model_args", "--apply_chat_template", "--no-build-isolation"}  # lm-eval's, pip's
    stored = {"--data", "--init", "--neighbors"}  # keys of run.json
    for path in (ROOT / "retro").rglob("*.py"):
        tree = ast.parse(path.read_text())
        docstrings = {x.value for x in ast.walk(tree) if isinstance(x, ast.Expr)}
        for node in ast.walk(tree):
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
            if is_text and node not in docstrings and node.value not in stored:
                flags = set(re.findall(r"(?<![\w-])--[a-z][\w-]+", node.value))
                shows_commands = path.parent.name == "cli" or path.name == "model_card.py"
                assert shows_commands or flags <= theirs, path


@pytest.mark.parametrize(
    ("python", "command"),
    [
        ("give `text_field` or `replace=True`", "give --text-field or --replace"),
        ("`id_field=''`, `Database.compact`", "--id-field '', retro db compact"),
        ("`retro.prepare(CORPUS, tokenizer='a b')`", "retro prepare CORPUS --tokenizer 'a b'"),
        *((text, text) for text in ("`other`", "`a.b`", "`out=f(1)`", "`f(`", "`out={[]}`")),
    ],
)
def test_the_commands_respell_arguments(python, command):
    assert in_command_words(python) == command

"""A stopped run resumes whatever has changed around it, and its checkpoints are models."""

import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import yaml

from retro import Database, Engine, RetroModel
from retro.api import configuration
from retro.tokenizer import load_tokenizer
from retro.training import DataConfig, RetroDataModule, RetroModule
from tests.helpers import SMALL_RUN, edit_json, run_command, small_config
from tests.retrieval.databases import prose
from tests.training.runs import assert_same_outcome, curve, train, train_words, weights


class Killed(BaseException):
    pass


@contextmanager
def killed_at(step):
    def die(module, *arguments):
        if module.global_step == step:
            raise Killed

    with mock.patch.object(RetroModule, "on_train_batch_start", die), pytest.raises(Killed):
        yield


@pytest.fixture(scope="module")
def stopped(database, tmp_path_factory):
    """Return a run that has the checkpoints of steps 3 and 6."""
    out = tmp_path_factory.mktemp("stopped") / "run"
    with killed_at(7):
        train(database.path, out)
    return out


@pytest.fixture
def run(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


@pytest.fixture
def db(database, tmp_path):
    return Database.open(shutil.copytree(database.path, tmp_path / "db"))


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), atol=0, rtol=0)


def test_a_run_goes_on_with_the_database_as_it_began(run, db, plain):
    db.add({"new": prose(0), "01.txt": prose(1)})
    db.remove(["02.txt", "03.txt"])
    db.add({"newer": prose(2)})
    assert "goes on without the edits" in train(db.path, run).stderr
    assert_same_outcome(run, plain, tolerance=0)


def test_an_edit_that_is_undone_and_compacted_changes_nothing(run, db, plain):
    db.add({"new": prose(0)})
    db.remove("new")
    db.compact()
    train(db.path, run)
    assert_same_outcome(run, plain, tolerance=0)


@pytest.mark.parametrize("has_text", [False, True])
def test_a_compacted_database_is_taken_only_by_choice(db, corpus, tmp_path, has_text):
    words = db.path, tmp_path / "run", *(["--data", corpus / "00.txt"] * has_text)
    with killed_at(4):
        train(*words)
    db.remove(["02.txt", "03.txt"])
    db.compact()
    run_command(*train_words(*words)).assert_refused("cannot resume", "--use-current-db")
    assert "Resuming from" in train(*words, "--use-current-db", "trainer.max_steps=5").stderr
    train(*words, "trainer.max_steps=6")
    assert [row["step"] for row in curve(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("names_out_in_a_file", [False, True])
def test_a_run_keeps_its_presets(run, database, plain, tmp_path, monkeypatch, names_out_in_a_file):
    later = configuration.current_presets()
    later["model/tiny.yaml"] = later["model/tiny.yaml"].replace("beta2: 0.99", "beta2: 0.5")
    monkeypatch.setattr(configuration, "current_presets", lambda: later)
    words = list(train_words(database.path, run))
    if names_out_in_a_file:
        mine = {"defaults": ["train", "_self_"], "out": str(run)}
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump(mine))
        words[3:5] = "--config-dir", tmp_path, "--config-name", "mine"
    run_command(*words, "model=small").assert_refused("cannot resume")
    assert run_command(*words).status == 0
    assert_same_outcome(run, plain, tolerance=0)


@pytest.mark.parametrize(
    "text", ["hydra: {callbacks: {a: {x: 1}}}", '"\\x68ydra": {}', "logger: {_target_: this.Zen}"]
)
def test_a_runs_presets_cannot_name_code(run, database, text):
    edit_json(run / "run.json", presets=configuration.current_presets() | {"model/tiny.yaml": text})
    run_command(*train_words(database.path, run)).assert_refused("is not one of our presets")


def test_every_command_takes_an_unfinished_run_or_a_checkpoint(run, database, tmp_path):
    train(database.path, tmp_path / "six", "optimizer.decay=constant", "trainer.max_steps=6")
    assert_same_weights(tmp_path / "six/checkpoints/step-00000006", tmp_path / "six/model")
    alone = shutil.copytree(run / "checkpoints/step-00000006", tmp_path / "alone")
    for number, source in enumerate((run, alone)):
        assert run_command("convert", source, "--out", tmp_path / f"{number}").status == 0
        assert_same_weights(tmp_path / f"{number}", run / "checkpoints/step-00000006")
        assert load_tokenizer(source).fingerprint == database.tokenizer.fingerprint
    for name, *words in (("eval",), ("generate", "--prompt", "a", "--seed", 0)):
        sources = run, alone, tmp_path / "0"
        results = [run_command(name, x, "--db", database.path, *words, "--json") for x in sources]
        found = [{k: v for k, v in x.json().items() if k != "names"} for x in results]
        assert found[0] == found[1] == found[2]
        assert "step-00000006" in results[0].stderr
    assert Engine(run, database).generate(["a"])


def test_a_damaged_checkpoint_is_no_model(run):
    (file,) = (run / "checkpoints/step-00000006").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    run_command("generate", file.parent, "--prompt", "a").assert_refused("is damaged")
    assert_same_weights(run, run / "checkpoints/step-00000003")


def test_an_extended_run_gives_its_newest_weights(plain, database, tmp_path):
    run = shutil.copytree(plain, tmp_path / "run")
    with killed_at(13):
        train(database.path, run, "trainer.max_steps=20")
    assert_same_weights(run, run / "checkpoints/step-00000012")
    assert_same_weights(run / "model", plain)


def test_an_abandoned_extension_does_not_replace_the_finished_model(plain, database, tmp_path):
    run = shutil.copytree(plain, tmp_path / "run")
    with killed_at(14):
        train(database.path, run, "trainer.max_steps=100")
    run_command(*train_words(database.path, run)).assert_refused("gone on to step 12")
    assert_same_weights(run / "model", plain)


def test_a_run_resumes_after_the_run_that_it_began_from_has_gone_on(plain, database, tmp_path):
    parent = shutil.copytree(plain, tmp_path / "parent")
    words = database.path, tmp_path / "child", "--init", parent
    with killed_at(4):
        train(*words)
    train(database.path, parent, "trainer.max_steps=12")
    assert "Resuming from" in train(*words[:-1], f"{parent}/").stderr


def test_diverged_weights_make_no_checkpoint(database, tmp_path):
    wild = "optimizer.lr=1e20", "optimizer.warmup_steps=0", "checkpoint.every_n_steps=1"
    run_command(*train_words(database.path, tmp_path, *wild)).assert_refused("lower optimizer.lr")
    assert not list(tmp_path.glob("checkpoints/step-*"))


def test_a_run_from_a_checkpoint_outlives_that_checkpoint(run, database, tmp_path):
    child = tmp_path / "child"
    words = "train", "--init", run, "--db", database.path, "--out", child, *SMALL_RUN[6:]
    words += "trainer.max_steps=2", "optimizer.base_lr=0", "checkpoint.every_n_steps=1"
    start = weights(run)
    with killed_at(1):
        run_command(*words)
    train(database.path, run)  # which deletes the checkpoint of step 6
    assert torch.equal(weights(child)["embedding.weight"], start["embedding.weight"])
    assert "Resuming from" in run_command(*words).stderr
    assert torch.equal(weights(child / "model")["embedding.weight"], start["embedding.weight"])


def test_an_unfinished_retrofit_finds_its_frozen_base(llama, llama_database, tmp_path):
    base, run = shutil.copytree(llama, tmp_path / "base"), tmp_path / "run"
    words = "retrofit", base, "--db", llama_database.path, "--out", run, "trainer.max_steps=2"
    assert run_command(*words, "data.sequence_length=32", "trainer.precision=32").status == 0
    model = (run / "model").rename(tmp_path / "model")
    assert_same_weights(run, model)
    assert RetroModel.from_pretrained(run).config == RetroModel.from_pretrained(model).config
    shutil.rmtree(base)
    run_command("generate", run, "--prompt", "a").assert_refused("frozen weights", base)


def test_a_checkpoint_of_a_plain_trainer_is_a_model(database, tmp_path):
    module, path = RetroModule(small_config(**database.model_settings())), tmp_path / "last.ckpt"
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = pl.Trainer(accelerator="cpu", max_steps=1, limit_val_batches=0, **quiet)
    trainer.fit(module, RetroDataModule(database, DataConfig(sequence_length=32)))
    trainer.save_checkpoint(path)
    torch.testing.assert_close(weights(path), dict(module.model.state_dict()), atol=0, rtol=0)
    assert run_command("generate", path, "--db", database.path, "--prompt", "a").status == 0
    assert run_command("convert", path, "--out", tmp_path / "model").status == 0
    torch.save({"state_dict": mock.sentinel.code}, path)
    run_command("generate", path, "--prompt", "a").assert_refused("it holds code")

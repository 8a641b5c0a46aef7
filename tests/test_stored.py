"""What a release stored must open whole. `stored/make.py` wrote the folders, once and for all."""

import dataclasses
import errno
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from retro import Database, RetroModel
from retro.api import configuration
from retro.checkpoint.run_folder import read_metrics
from retro.config import RunConfig
from retro.retrieval.build import edits
from retro.retrieval.manifest import Manifest
from retro.retrieval.suffixes.index import suffixes_of
from retro.training import DataConfig, OptimizerConfig, RetroDataModule, RetroModule
from tests.helpers import edit_json, packed_losses, run_command
from tests.retrieval.databases import chunks_like, contents, documents_read_by, prose
from tests.retrieval.suffixes import assert_counts, texts_of

RELEASE = Path(__file__).parent / "stored/0.1.0"
RECORDED = json.loads((RELEASE / "recorded.json").read_text())


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A copy, in which commands are run as they first were."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def resume(name, *words):
    return run_command(*RECORDED["runs"][name]["command"].split(), *words)


def assert_losses(model, name):
    database = Database.open(RELEASE / ("llama-db" if "retrofit" in name else "db"))
    found = packed_losses(RetroModel.from_pretrained(model), database)
    assert found == pytest.approx(RECORDED["runs"][name]["losses"], abs=1e-4)


@pytest.mark.parametrize("name", RECORDED["databases"])
def test_a_database_is_whole_and_can_be_edited(release, name):
    expected, database = RECORDED["databases"][name], Database.open(name)
    database.verify()
    chunks = chunks_like(database, expected["query"], k=3)
    assert [[document, text] for document, text, _ in chunks] == expected["passages"]
    fingerprint = database.fingerprint
    assert database.search(expected["query"])  # which upgrades it
    assert {name: database.text(name) for name in database.ids()}.items() >= expected[
        "texts"
    ].items()
    assert json.loads(Path(name, "database.json").read_text())["version"] == 3
    assert Database.open(name).fingerprint == fingerprint
    database.verify()
    assert {name: sorted(x) for name, x in documents_read_by(database).items()} == expected["read"]
    database.add({"another": prose(7)})
    assert contents(database) == expected["texts"] | {"another": prose(7)}
    database.compact()
    database.verify()
    assert contents(database) == expected["texts"] | {"another": prose(7)}


def test_a_database_keeps_what_it_excludes_and_knows_its_inputs(release):
    assert Database.open("edited-db").add({"test": RECORDED["excluded"]})["excluded"] == 1
    words = (
        "prepare corpus.jsonl --out db --vocab-size 300 --chunk-size 8 --validation-fraction 0.2"
    )
    assert "is up to date" in run_command(*words.split()).stderr
    assert run_command("db", "upgrade", "db").status == 0
    assert "is up to date" in run_command(*words.split()).stderr


def test_a_run_resumes_after_its_database_is_upgraded(release):
    Database.open("db").search("anything")
    assert "Resuming from" in resume("run").stderr
    assert_losses("run", "run")


def test_a_read_only_database_is_searched_and_says_how_to_gain_the_index(release, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    before = sorted(Path("db").rglob("*"))
    with monkeypatch.context() as patch:
        patch.setattr(edits, "locked", refuse)  # as root may write whatever the permissions say
        result = run_command("db", "search", "db", RECORDED["databases"]["db"]["query"], "--json")
    assert "retro db upgrade" in result.stderr
    assert sorted(Path("db").rglob("*")) == before
    upgraded = Database.open("db").search(RECORDED["databases"]["db"]["query"])
    assert result.json() == [passage.to_dict() for passage in upgraded] != []


@pytest.mark.parametrize("is_writable", [True, False])
@pytest.mark.parametrize("name", RECORDED["databases"])
def test_a_database_gains_its_suffix_index(release, monkeypatch, name, is_writable):
    database = Database.open(name)
    fingerprint, texts = database.fingerprint, texts_of(database._live_index().store)
    with monkeypatch.context() as patch:
        if not is_writable:
            patch.setattr(edits, "locked", Mock(side_effect=OSError(errno.EROFS, "Read-only")))
        tokens = texts[0][:20] + texts[-1][:20]
        matches, _ = database.suffix_index().look_up(suffixes_of(np.array(tokens)))
    assert_counts(matches, texts, tokens)
    assert (Path(name, "suffixes").exists(), Path(name, "passages").exists()) == (
        is_writable,
        False,
    )
    database.upgrade()
    database.verify()
    assert (database.fingerprint, Path(name, "passages").exists()) == (fingerprint, True)


def test_a_preset_leaves_a_stored_model_without_a_suffix_head(release):
    initial = RetroModel.from_pretrained("model").config
    settings = configuration.Composition({"init": "model"}, []).compose().settings
    settings["model"]["suffix_head"] = "auto"
    assert not RunConfig.continuing(settings, initial).model.suffix_head


def test_an_upgrade_that_fails_leaves_the_database_as_it_was(release, monkeypatch):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    manifest = Path("db/database.json").read_text()
    with monkeypatch.context() as patch:
        patch.setattr(Manifest, "commit", fill_disk)
        run_command("db", "upgrade", "db").assert_refused("No space left")
    assert (Path("db/database.json").read_text(), list(Path("db").glob("passages/*"))) == (
        manifest,
        [],
    )


def test_syncing_gives_upgraded_documents_their_details_and_keeps_their_neighbors(release):
    database = Database.open("db")
    state, records = database.state, map(json.loads, Path("corpus.jsonl").read_text().splitlines())
    Path("corpus.jsonl").write_text("".join(json.dumps(x | {"url": "u"}) + "\n" for x in records))
    counts = database.sync("corpus.jsonl")
    assert (counts["unchanged"], database.state) == (len(database.ids()), state)
    assert database.search(RECORDED["databases"]["db"]["query"])[0].metadata == {"url": "u"}
    database.verify()


def test_a_converted_database_keeps_its_neighbors(release):
    database = Database.open("converted-db")
    assert database.tables.of_split("train").places.tolist() == RECORDED["converted_places"]
    database.remove(database.tables.of_split("train").source.document_id(0))
    assert database.compact()["erased"] == 1
    database.verify()


@pytest.mark.parametrize(("model", "run"), [("model", "run"), ("retrofit-model", "retrofit-run")])
def test_a_model_gives_the_same_losses(model, run):
    assert_losses(RELEASE / model, run)


@pytest.mark.parametrize("name", RECORDED["runs"])
def test_a_run_resumes_with_its_own_command_whatever_the_presets_are(release, monkeypatch, name):
    monkeypatch.setattr(configuration, "current_presets", lambda: {"train.yaml": "later: true"})
    one_process = ["parallel.tensor=1", "parallel.pipeline=1"] if name == "split-run" else []
    before = RetroModel.from_pretrained(name)
    result = resume(name, *one_process)
    assert (result.status, "Resuming from" in result.stderr) == (0, True), result.stderr
    losses = [row["train_loss"] for row in read_metrics(Path(name, "metrics.csv"))]
    assert losses == pytest.approx(RECORDED["runs"][name]["train_loss"], abs=1e-4)
    assert_losses(name, name)
    after = RetroModel.from_pretrained(name)
    assert after.config.original_family == ("llama" if name == "retrofit-run" else None)
    assert (before.config, before.tokenizer.fingerprint) == (
        dataclasses.replace(after.config, original_family=None),  # which 0.1.0 did not record
        after.tokenizer.fingerprint,
    )
    assert resume(name, *one_process).status == 0


def test_a_checkpoint_of_several_ranks_is_the_model_that_one_would_save(release):
    expected = RetroModel.from_pretrained("split-run").state_dict()
    resume("split-run", "parallel.tensor=1", "parallel.pipeline=1", "trainer.max_steps=2")
    saved = RetroModel.from_pretrained("split-run/model").state_dict()
    torch.testing.assert_close(saved, expected, atol=0, rtol=0)


def test_a_run_that_an_edit_had_stranded_is_reached(release):
    Database.open("db").add({"new": prose(0)})
    assert run_command("eval", "run", "--db", "db").status == 0
    resume("run").assert_refused("--use-current-db")
    assert "Resuming from" in resume("run", "--use-current-db").stderr


def test_a_run_on_text_is_refused_other_text_but_not_a_page_that_is_read_anew(release):
    Path("page.html").write_text("<p>The released reader may have found no text here.</p>")
    Path("notes.txt").write_text("Other text.")
    resume("text-run", "--data", "notes.txt").assert_refused("--data holds other text")
    assert resume("text-run", "--data", "page.html").status == 0
    assert_losses("text-run", "text-run")


def test_a_run_whose_model_is_not_its_checkpoints_gives_the_checkpoint(release):
    """As when it was extended, and then stopped."""
    expected = RetroModel.from_pretrained("run").state_dict()
    shutil.copytree("model", "run/model")
    torch.testing.assert_close(RetroModel.from_pretrained("run").state_dict(), expected)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_lightnings_checkpoint_resumes_to_the_same_model():
    config = RetroModel.from_pretrained(RELEASE / "model").config
    module = RetroModule(config, OptimizerConfig(warmup_steps=1))
    data = RetroDataModule(RELEASE / "db", DataConfig(sequence_length=32, global_batch_size=4))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = pl.Trainer(accelerator="cpu", max_steps=4, **quiet)
    trainer.fit(module, data, ckpt_path=RELEASE / "lightning.ckpt", weights_only=True)
    found = packed_losses(module.model.eval(), data.database)
    assert found == pytest.approx(RECORDED["lightning_losses"], abs=1e-4)


@pytest.mark.parametrize(
    ("manifest", "words", "step"),
    [
        ("db/database.json", "db info db", "retro prepare"),
        ("db/indexes/train/lexical/index.json", "db info db", "retro db compact"),
        ("model/config.json", "generate model --prompt a", "save_pretrained"),
        (
            "run/checkpoints/step-00000002/checkpoint.json",
            RECORDED["runs"]["run"]["command"],
            "train",
        ),
    ],
)
def test_format_1_is_refused_with_the_step_to_take(release, manifest, words, step):
    edit_json(Path(manifest), version=1)
    run_command(*words.split()).assert_refused("format 1", step)

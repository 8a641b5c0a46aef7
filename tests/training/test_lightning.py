"""The modules with a plain Trainer. Run as a module, this file is one of two ranks."""

import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from retro import Database, RetroError, RetroModel
from retro.evaluation.scores import score
from retro.parallel.groups import Groups
from retro.training import DataConfig, MegatronStrategy, RetroDataModule, RetroModule
from tests.helpers import ROOT, run_on_ranks, run_python, small_config

DATA = DataConfig(sequence_length=32, global_batch_size=4, micro_batch_size=2)


def quiet_trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return pl.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False) | options)


def test_the_example_trains_a_model(database, tmp_path):
    script = ROOT / "examples/train_with_lightning.py"
    result = run_python(script, database.path, "--steps", 30, cwd=tmp_path)
    assert result.status == 0, result.stderr
    summary = score(RetroModel.from_pretrained(tmp_path / "model"), database.table("validation"))
    assert summary.summary()["retrieval"]["perplexity"] < 401 / 2


def test_lightnings_own_checkpoints_resume_exactly(database, tmp_path):
    def fit(checkpoint=None, **options):
        module = RetroModule(small_config(**database.model_settings()))
        trainer = quiet_trainer(max_steps=6, **options)
        trainer.fit(module, RetroDataModule(database, DATA), ckpt_path=checkpoint)
        return module.model.state_dict()

    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3)
    whole = fit(enable_checkpointing=True, callbacks=[saver])
    torch.testing.assert_close(fit(tmp_path / "step=3.ckpt"), whole, atol=0, rtol=0)


def test_a_layout_that_does_not_divide_is_refused_before_any_process_starts():
    with pytest.raises(RetroError, match=r"parallel.tensor is 2.*\(3\)"):
        quiet_trainer(devices=3, strategy=MegatronStrategy(tensor=2))


def test_validation_under_each_layout_equals_the_scores(trained, database):
    assert run_on_ranks(__file__, 2, trained, database.path).stdout.count("agrees") == 4


def test_an_error_on_one_rank_ends_all(database, tmp_path):
    (tmp_path / "fail.py").write_text(
        "import os\n"
        "from retro.cli.main import main\n"
        "from retro.training import RetroModule\n"
        "if os.environ.get('LOCAL_RANK') == '1':\n"
        "    RetroModule.training_step = lambda *arguments: 1 / 0\n"
        "main()\n"
    )
    words = ("--db", database.path, "--out", tmp_path / "run", "trainer.devices=2")
    result = run_python(tmp_path / "fail.py", "train", *words, "trainer.accelerator=cpu")
    assert result.status != 0
    assert "ZeroDivisionError" in result.stderr


if __name__ == "__main__":
    run, db = Path(sys.argv[1]), Database.open(sys.argv[2])
    expected = score(RetroModel.from_pretrained(run), db.table("validation")).summary()
    for tensor in (2, 1):
        trainer = quiet_trainer(devices=2, strategy=MegatronStrategy(tensor=tensor))
        module = RetroModule(RetroModel.from_pretrained(run, Groups()))
        (metrics,) = trainer.validate(module, RetroDataModule(db, DATA), verbose=False)
        assert module.model.groups.tensor.size == tensor
        assert metrics["val_loss"] == pytest.approx(expected["retrieval"]["loss"], abs=1e-5)
        assert metrics["val_loss_random"] == pytest.approx(expected["random"]["loss"], abs=1e-5)
        assert trainer.strategy.reduce_boolean_decision(True)
        assert not trainer.strategy.reduce_boolean_decision(trainer.is_global_zero)
        print("agrees")

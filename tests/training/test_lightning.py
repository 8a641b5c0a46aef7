"""The modules with a plain Trainer."""

import math
from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision

from retro import RetroError, RetroModel
from retro.config import OptimizerConfig, ParallelConfig
from retro.parallel.groups import Groups
from retro.training import DataConfig, MegatronStrategy, RetroDataModule, RetroModule
from tests.helpers import ROOT, packed_losses, run_python, small_config
from tests.ranks import on_ranks

DATA = DataConfig(sequence_length=32, global_batch_size=4, micro_batch_size=2)
LAYOUTS = [{"tensor": 2}, {"tensor": 2, "sequence": True}, {"pipeline": 2}, {"context": 2}, {}]
LAYOUTS += [{"shard_weights": True}]


def quiet_trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return pl.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False) | options)


def test_the_example_trains_a_model(database, tmp_path):
    script = ROOT / "examples/train_with_lightning.py"
    result = run_python(script, database.path, "--steps", 30, cwd=tmp_path)
    assert result.status == 0, result.stderr
    losses = packed_losses(RetroModel.from_pretrained(tmp_path / "model"), database)
    assert losses["retrieval"] < math.log(401 / 2)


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
    with pytest.raises(RetroError, match="static_graph"):
        MegatronStrategy(pipeline=2, static_graph=True)
    with pytest.raises(RetroError, match="find_unused_parameters is for DDP"):
        MegatronStrategy(shard_weights=True, find_unused_parameters=True)


def validate_under_each_layout(run, path):
    losses = []
    for layout in LAYOUTS:
        trainer = quiet_trainer(devices=2, strategy=MegatronStrategy(**layout))
        module = RetroModule(RetroModel.from_pretrained(run, Groups()))
        losses += trainer.validate(module, RetroDataModule(path, DATA), verbose=False)
        assert module.model.groups.layout == ParallelConfig(**layout)
        assert trainer.strategy.reduce_boolean_decision(True)
        assert not trainer.strategy.reduce_boolean_decision(trainer.is_global_zero)
    return losses


def test_validation_under_each_layout_equals_the_scores(trained, database):
    scores = packed_losses(RetroModel.from_pretrained(trained), database)
    losses = {"val_loss": scores["retrieval"], "val_loss_random": scores["random"]}
    expected = [pytest.approx(losses, abs=1e-5)] * len(LAYOUTS)
    assert on_ranks(2, validate_under_each_layout, trained, database.path) == [expected] * 2


def fit_in_turns(path, folder, turns):
    """Take one step under each turn's layout and devices, from the last turn's checkpoint."""
    data, checkpoint = RetroDataModule(path, replace(DATA, micro_batch_size=1)), None
    settings = OptimizerConfig(warmup_steps=1, decay="constant")
    for step, (devices, layout) in enumerate(turns, start=1):
        module = RetroModule(small_config(**data.database.model_settings(), bias=False), settings)
        strategy = MegatronStrategy(**layout) if devices > 1 else "auto"
        trainer = quiet_trainer(
            devices=devices, strategy=strategy, max_steps=step, limit_val_batches=1
        )
        trainer.fit(module, data, ckpt_path=checkpoint, weights_only=True)
        trainer.save_checkpoint(checkpoint := folder / f"{devices}-{step}.ckpt")
    return checkpoint


def test_lightnings_own_checkpoints_move_between_layouts(database, tmp_path):
    sharded = {"tensor": 2, "shard_weights": True}
    turns = [
        (4, x) for x in ({"tensor": 2}, sharded, {"pipeline": 2}, {"tensor": 2, "pipeline": 2})
    ]
    moved, *_ = on_ranks(4, fit_in_turns, database.path, tmp_path, turns)
    alone = fit_in_turns(database.path, tmp_path, [(1, {})] * 4)
    actual, expected = (torch.load(path, weights_only=True) for path in (moved, alone))
    assert actual["state_dict"].keys() == expected["state_dict"].keys()
    for name, weights in expected["state_dict"].items():
        # By the mean, as Adam magnifies the rounding of a gradient that is as small as its epsilon.
        assert (actual["state_dict"][name] - weights).abs().mean() < 1e-5, name
    (actual,), (expected,) = actual["optimizer_states"], expected["optimizer_states"]
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"])


class Terminate(pl.Callback):
    def on_train_epoch_start(self, trainer, _):
        trainer._signal_connector.received_sigterm = trainer.global_rank == 1


def fit_until_terminated(path):
    data = RetroDataModule(path, DATA)
    module = RetroModule(small_config(**data.database.model_settings(), bias=False))
    options = {"max_steps": 5, "limit_val_batches": 0, "callbacks": [Terminate()]}
    trainer = quiet_trainer(devices=2, strategy=MegatronStrategy(), **options)
    with pytest.raises(SystemExit):
        trainer.fit(module, data)
    return trainer.global_step


def test_no_rank_begins_a_batch_once_one_is_terminated(database):
    assert on_ranks(2, fit_until_terminated, database.path) == [0, 0]


def fit_with_a_loss_scaler(path, devices):
    """Its first scale overflows, so that steps are skipped before any is taken."""
    data = RetroDataModule(path, DATA)
    module = RetroModule(small_config(**data.database.model_settings(), bias=False))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-32)
    strategy = MegatronStrategy(context=2) if devices > 1 else "auto"
    options = {"devices": devices, "strategy": strategy, "max_steps": 3, "limit_val_batches": 0}
    trainer = quiet_trainer(plugins=MixedPrecision("16-mixed", "cpu", scaler), **options)
    trainer.fit(module, data)
    steps = {int(state["step"]) for state in trainer.optimizers[0].state.values()}
    return steps, scaler.get_scale(), trainer.callback_metrics["train_loss"].item()


def test_fp16_skips_the_same_steps_with_a_sharded_optimizer(database):
    steps, scale, loss = fit_with_a_loss_scaler(database.path, 1)
    assert (steps, scale) == ({2}, 256)
    expected = (steps, scale, pytest.approx(loss, abs=1e-3))
    assert on_ranks(2, fit_with_a_loss_scaler, database.path, 2) == [expected] * 2

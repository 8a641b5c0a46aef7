"""`RetroModule` as any LightningModule: with a user's `DataLoader`, and from a `.ckpt` file."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, default_collate

from retro import RetroError, RetroModel
from retro.config import OptimizerConfig
from retro.model.opening import open_model
from retro.model.retrofit import Retrofitted, serves_retrieval
from retro.training import DataConfig, MegatronStrategy, RetroDataModule, RetroModule
from tests.helpers import PAD, lively_model, random_inputs, small_config
from tests.ranks import on_ranks
from tests.training.test_lightning import quiet_trainer

DATA = DataConfig(sequence_length=32, global_batch_size=4)
pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")


def examples(count=8):
    """Return batches that differ in their numbers of targets."""
    torch.manual_seed(1)
    tokens, neighbors = random_inputs(small_config(), batch=count, length=16)
    targets = tokens.roll(-1, 1)
    for row in range(count):
        targets[row, :row] = -100
    tokens[0, -3:] = targets[1, -2:] = PAD
    rows = zip(tokens, neighbors, targets, strict=True)
    return [dict(zip(("input_ids", "neighbor_ids", "targets"), x, strict=True)) for x in rows]


class Gradients(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.found = torch.cat([x.grad.flatten() for x in module.parameters()])


def first_step(strategy, devices, accumulate):
    """Its loss and gradient, and then the validation loss. Each batch is one example."""
    module, gradients = RetroModule(lively_model(), OptimizerConfig(lr=0)), Gradients()
    trainer = quiet_trainer(
        strategy=MegatronStrategy(**strategy) if isinstance(strategy, dict) else strategy,
        devices=devices,
        accumulate_grad_batches=accumulate,
        max_steps=1,
        callbacks=[gradients],
    )
    trainer.fit(module, DataLoader(examples(4)), DataLoader(examples(), batch_size=2))
    losses = [trainer.callback_metrics[name].item() for name in ("train_loss", "val_loss")]
    return losses, gradients.found.tolist()


def expected_step():
    model = lively_model()
    loss = sum(model(**batch).loss for batch in DataLoader(examples(4))) / 4
    gradient = torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*model.parameters()])])
    losses = [loss.item(), model(**default_collate(examples())).loss.item()]
    return pytest.approx(losses, abs=1e-5), pytest.approx(gradient.tolist(), abs=1e-5)


def test_an_accumulated_step_has_the_models_own_loss_and_gradient():
    assert first_step("auto", 1, 4) == expected_step()
    assert first_step("auto", 1, 6)[0] == expected_step()[0]  # the epoch ends before the step


def first_steps_and_a_data_module(path):
    steps = [first_step("ddp", 2, 2), first_step({}, 2, 2), first_step({"context": 2}, 2, 4)]
    return steps, loss_with_a_data_module(path, strategy="ddp", devices=2)


def loss_with_a_data_module(path, **options):
    data, trainer = RetroDataModule(path, DATA), quiet_trainer(max_steps=2, **options)
    trainer.fit(RetroModule(small_config(**data.database.model_settings())), data)
    return [trainer.callback_metrics[name].item() for name in ("train_loss", "val_loss")]


def test_ordinary_ddp_gives_the_same(database):
    expected = [expected_step()] * 3, pytest.approx(loss_with_a_data_module(database.path))
    assert on_ranks(2, first_steps_and_a_data_module, database.path) == [expected] * 2


def test_a_new_model_learns_and_is_validated_tested_and_asked():
    module, loader = RetroModule(small_config()), DataLoader(examples(), batch_size=3)
    trainer = quiet_trainer(max_epochs=10)
    (before,) = trainer.validate(module, loader, verbose=False)
    trainer.fit(module, loader)
    whole = module.model.eval()(**default_collate(examples()))
    loss = pytest.approx(whole.loss.item(), abs=1e-5)
    assert whole.loss < before["val_loss"] - 0.2
    assert trainer.test(module, loader, verbose=False) == [{"test_loss": loss}]
    trainer.validate(module, [DataLoader(examples(2)), loader], verbose=False)
    assert trainer.callback_metrics["val_loss/loader_1"].item() == loss
    logits = torch.cat([output.logits for output in trainer.predict(module, loader)])
    torch.testing.assert_close(logits, whole.logits)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: tuple(x.values()), "a batch is a list"),
        (lambda x: {"input_ids": x["input_ids"]}, "no targets"),
        (lambda x: x | {"labels": x["targets"]}, "the key 'labels'"),
        (lambda x: x | {"targets": x["targets"].tolist()}, "targets is a list"),
        (lambda x: x | {"targets": x["targets"][1:]}, "targets has shape"),
    ],
)
def test_another_batch_is_refused(change, reason):
    with pytest.raises(RetroError, match=reason):
        quiet_trainer(max_steps=1).fit(
            RetroModule(small_config()), DataLoader(list(map(change, examples())))
        )


def test_a_validation_loss_that_is_not_finite_ends_training():
    module = RetroModule(small_config(), OptimizerConfig(lr=1e20, warmup_steps=0))
    with pytest.raises(RetroError, match="the loss is nan at step 1"):
        quiet_trainer(max_epochs=1).fit(module, *[DataLoader(examples(2), batch_size=2)] * 2)


def assert_same_model(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert found.config == expected.config


def test_a_run_gives_a_module_too(trained):
    loaded = RetroModule.load_from_checkpoint(trained, map_location="cpu")
    assert_same_model(loaded.model, RetroModel.from_pretrained(trained))


def test_a_module_runs_before_it_is_fitted():
    module = RetroModule(small_config())
    assert module(examples(2)[0]["input_ids"][None]).logits.isfinite().all()


@pytest.mark.parametrize("only_weights", [False, True])
def test_a_checkpoint_gives_the_module_that_wrote_it(database, tmp_path, only_weights):
    module = RetroModule(small_config(**database.model_settings()), OptimizerConfig(lr=0.1), seed=3)
    trainer = quiet_trainer(max_steps=2, limit_val_batches=0)
    trainer.fit(module, RetroDataModule(database, DATA))
    trainer.save_checkpoint(tmp_path / "a.ckpt", weights_only=only_weights)
    loaded = RetroModule.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert (loaded.optimizer_config, loaded.seed) == (module.optimizer_config, 3)
    loaded.model.save_pretrained(tmp_path / "model")
    saved = RetroModel.from_pretrained(tmp_path / "model")
    assert_same_model(saved, module.model)
    assert saved.tokenizer.encodes_like(database.tokenizer)


def test_a_retrofit_loads_and_trains_on_with_its_base_frozen(llama, llama_database, tmp_path):
    base = open_model(llama)
    config = base.config.from_dict(
        base.config.to_dict() | {"cross_attention_layers": [2], "chunk_size": 8}
    )
    start = Retrofitted(base.name, config, base.tokenizer, base, 0)
    module, data = (
        RetroModule(start, OptimizerConfig(base_lr=0)),
        RetroDataModule(llama_database, DATA),
    )
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = RetroModule.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert_same_model(loaded.model, module.model)
    assert loaded.model.tokenizer.chat == base.tokenizer.chat

    before = copy.deepcopy(loaded.model.state_dict())
    quiet_trainer(max_steps=1, limit_val_batches=0).fit(loaded, data)
    moved = [x for x, now in loaded.model.state_dict().items() if not torch.equal(now, before[x])]
    assert moved
    assert all(map(serves_retrieval, moved))


def test_a_checkpoint_without_a_config_says_what_to_pass(tmp_path):
    model, path = lively_model(), tmp_path / "a.ckpt"
    weights = RetroModule(model).state_dict()
    torch.save({"state_dict": weights, "pytorch-lightning_version": pl.__version__}, path)
    with pytest.raises(RetroError, match=r"load_from_checkpoint\(path, model=config\)"):
        RetroModule.load_from_checkpoint(path)
    assert_same_model(RetroModule.load_from_checkpoint(path, model=model.config).model, model)

    unbuilt = RetroModule(model.config)  # as the process is that started `ddp_spawn`
    unbuilt.load_state_dict(weights, strict=False)
    assert_same_model(unbuilt.model, model)

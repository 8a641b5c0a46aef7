"""`retro train`, as users run it."""

import shutil
from functools import partial

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from retro import RetroModel
from retro.checkpoint.run_folder import read_metrics
from retro.model.weights import seeded_init
from retro.storage import locked
from retro.training import RetroModule
from tests.helpers import (
    edit_json,
    files_in,
    needs_cuda,
    run_command,
    small_config,
)
from tests.training import runs
from tests.training.runs import RUN, STEADY, assert_same_outcome, curve


class Killed(BaseException):
    pass


@pytest.fixture
def train(database):
    return partial(runs.train, database.path)


def train_until_killed(train, monkeypatch, out, *overrides):
    def die_after_seven_steps(module, *arguments):
        if module.global_step == 7:
            raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(RetroModule, "on_train_batch_start", die_after_seven_steps)
        with pytest.raises(Killed):
            train(out, *overrides)
    assert not (out / "model").exists()


def test_a_run_holds_what_is_documented(plain, database):
    assert sorted(path.name for path in plain.iterdir()) == [
        *(".lock", "checkpoints", "config.yaml", "metrics.csv", "model"),
        *("retro_tokenizer.json", "run.json", "tokenizer.model"),
    ]
    assert sorted(path.name for path in (plain / "checkpoints").iterdir()) == [
        *("step-00000009", "step-00000010")
    ]
    rows = read_metrics(plain / "metrics.csv")
    assert [row["step"] for row in rows] == list(range(1, 11))
    assert all(row["tokens_per_second"] > 0 and row["grad_norm"] > 0.05 for row in rows)
    assert rows[0]["learning_rate"] == rows[1]["learning_rate"] / 2
    assert rows[-1]["val_loss"] < rows[-1]["val_loss_random"]
    saved = yaml.safe_load((plain / "config.yaml").read_text())
    model = RetroModel.from_pretrained(plain)
    assert saved["model"] == model.config.to_dict()
    assert (model.config.sequence_length, model.config.vocab_size) == (32, 401)
    assert model.tokenizer.fingerprint == database.tokenizer.fingerprint


def test_accumulation_gives_the_mean_over_all_real_tokens(train, plain, tmp_path):
    train(tmp_path / "run", "data.micro_batch_size=1")
    assert_same_outcome(tmp_path / "run", plain)


@pytest.fixture
def deterministic_for_now():
    """Lightning leaves PyTorch's switch on for the rest of the process."""
    yield
    torch.use_deterministic_algorithms(False)


ON_A_GPU = "trainer.accelerator=cuda", "trainer.precision=auto", "trainer.deterministic=true"


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("data.num_workers=2", "trainer.deterministic=true"),
        pytest.param(ON_A_GPU, marks=needs_cuda),
        pytest.param((*ON_A_GPU, "compile=true"), marks=needs_cuda),
    ],
)
def test_a_killed_run_resumes_exactly(
    settings, train, tmp_path, monkeypatch, deterministic_for_now
):
    # Long sequences, so that the ten steps span several epochs.
    overrides = ("model.dropout=0.1", "data.sequence_length=256", "data.micro_batch_size=2")
    overrides += ("trainer.val_check_interval=4", *settings)
    train(tmp_path / "whole", *overrides)
    train_until_killed(train, monkeypatch, tmp_path / "killed", *overrides)
    with (tmp_path / "killed/metrics.csv").open("a") as file:
        file.write("8,5.1e")
    train(tmp_path / "killed", *overrides)
    assert_same_outcome(tmp_path / "killed", tmp_path / "whole", tolerance=0)
    assert [row["step"] for row in curve(tmp_path / "whole") if "val_loss" in row] == [
        4,
        8,
        10,
    ]


def test_a_finished_run_stays_as_it_is_or_goes_further(train, plain, tmp_path):
    run = shutil.copytree(plain, tmp_path / "run")
    train(run)
    assert files_in(run) == files_in(plain)
    train(run, "trainer.max_steps=12", "trainer.enable_checkpointing=false")
    rows = curve(run)
    assert (rows[:10], [row["step"] for row in rows[10:]]) == (curve(plain), [11, 12])
    assert files_in(run / "checkpoints") == files_in(plain / "checkpoints")


@pytest.mark.parametrize(
    "override", ["model.num_layers=3", "data.global_batch_size=8", "optimizer.lr=0.1", "seed=1"]
)
def test_a_changed_run_is_not_resumed(plain, database, override):
    before = files_in(plain)
    result = run_command("train", "--db", database.path, "--out", plain, *RUN, override)
    result.assert_refused("cannot resume", override.split("=")[0])
    assert files_in(plain) == before


def test_other_text_a_newer_checkpoint_and_a_second_writer_are_refused(
    plain, database, corpus, tmp_path
):
    run = shutil.copytree(plain, tmp_path / "run")
    command = ("train", "--db", database.path, "--out", run, *RUN)
    run_command(*command, "--data", corpus).assert_refused("--data holds other text")
    with locked(run):
        run_command(*command).assert_refused("another process is writing")
    edit_json(run / "checkpoints/step-00000010/checkpoint.json", version=99)
    run_command(*command).assert_refused("checkpoint format 99")
    shutil.rmtree(run / "checkpoints")
    run_command(*command).assert_refused("no checkpoint to resume from")


def test_a_diverged_run_stops_and_can_start_again(train, database, tmp_path):
    command = ("train", "--db", database.path, "--out", tmp_path / "run", *RUN)
    run_command(*command, "optimizer.lr=1e30").assert_refused("lower optimizer.lr")
    train(tmp_path / "run")


@pytest.mark.parametrize("validation", [2, 0])
def test_a_last_step_that_diverges_leaves_no_model(database, tmp_path, validation):
    wild = "trainer.max_steps=1", "optimizer.lr=1e20", "optimizer.warmup_steps=0"
    words = runs.train_words(database.path, tmp_path, *wild)
    result = run_command(*words, f"trainer.limit_val_batches={validation}")
    result.assert_refused("at step 1", "lower optimizer.lr")
    run_command("generate", tmp_path, "--prompt", "a").assert_refused("no checkpoint yet")


def test_training_on_other_text(train, database, corpus, plain, tmp_path):
    text = "--data", corpus / "00.txt", "--data", corpus / "01.txt"
    train(tmp_path / "run", *text)
    command = "eval", tmp_path / "run", "--db", database.path, "--baseline", plain, "--json"
    on_it, elsewhere = (run_command(*command, *words).json() for words in (text, ()))
    leads = [x["baseline"]["loss"] - x["retrieval"]["loss"] for x in (on_it, elsewhere)]
    assert leads[0] > max(0, leads[1])


def test_max_epochs_ends_a_run(train, database, tmp_path):
    train(tmp_path / "run", "trainer.max_epochs=2", "data.sequence_length=512")
    steps_per_epoch = -(-database.info()["train"]["chunks"] * 8 // (512 * 4))
    assert curve(tmp_path / "run")[-1]["step"] == 2 * steps_per_epoch < 10


def test_a_database_without_validation_trains(corpus, tmp_path):
    db, run = tmp_path / "db", tmp_path / "run"
    assert run_command("prepare", corpus, "--out", db, "--validation-fraction", 0).status == 0
    assert run_command("train", "--db", db, "--out", run, *RUN).status == 0
    assert "val_loss" not in curve(run)[-1]
    run_command("eval", run, "--db", db).assert_refused("validation split is empty", "--data")


def test_tensorboard_gets_the_same_figures(train, tmp_path):
    train(tmp_path / "run", "logger=tensorboard")
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    last = curve(tmp_path / "run")[-1]
    for name in STEADY[1:]:
        event = events.Scalars(name)[-1]
        assert (event.step, event.value) == (10, pytest.approx(last[name]))


def test_a_seed_gives_one_model_whichever_device_is_the_default():
    """Lightning makes a GPU the default while the model is built."""

    def build():
        with seeded_init(3):
            return RetroModel(small_config()).state_dict()

    with torch.device("meta"):
        elsewhere = build()
    torch.testing.assert_close(elsewhere, build(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        ("trainer.precision=bf16-mixed",),
        pytest.param(("trainer.accelerator=cuda", "trainer.precision=auto"), marks=needs_cuda),
        pytest.param(("trainer.accelerator=cuda", "trainer.precision=16"), marks=needs_cuda),
        pytest.param(("trainer.accelerator=cuda", "compile=true"), marks=needs_cuda),
        pytest.param(
            ("trainer.accelerator=cuda", "model.activation_checkpointing=true"), marks=needs_cuda
        ),
    ],
)
def test_fast_paths_follow_the_plain_curve(train, plain, tmp_path, overrides):
    train(tmp_path / "run", *overrides)
    losses = [[row["train_loss"] for row in curve(run)] for run in (tmp_path / "run", plain)]
    assert losses[0] == pytest.approx(losses[1], abs=0.05)


def test_a_compiled_run_follows_the_plain_curve(train, tmp_path):
    # One block, with every kind of sublayer, as each kernel takes seconds to build.
    least = ("model.num_layers=1", "model.cross_attention_layers=[0]", "model.encoder_num_layers=0")
    for name, compiles in (("plain", False), ("compiled", True)):
        train(tmp_path / name, *least, f"compile={compiles}")
    torch.testing.assert_close(
        curve(tmp_path / "compiled"), curve(tmp_path / "plain"), atol=1e-4, rtol=0
    )

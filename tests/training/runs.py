"""Small runs of `retro train`, and comparisons between them."""

import time

import torch

from retro import RetroModel
from retro.checkpoint.run_folder import read_metrics
from retro.parallel.groups import Groups
from tests.helpers import SMALL_RUN, run_command

# With an encoder, clipping that bites, and a validation between two checkpoints.
RUN = (
    *SMALL_RUN,
    "model.encoder_num_layers=1",
    "trainer.max_steps=10",
    "trainer.gradient_clip_val=0.05",
    "checkpoint.every_n_steps=3",
)
STEADY = ("step", "train_loss", "grad_norm", "learning_rate", "val_loss", "val_loss_random")


def train_words(db, out, *overrides):
    return ("train", "--db", db, "--out", out, *RUN, *overrides)


def train(db, out, *overrides):
    result = run_command(*train_words(db, out, *overrides))
    assert result.status == 0, result.stderr
    return result


def curve(run):
    return [{k: row[k] for k in STEADY if k in row} for row in read_metrics(run / "metrics.csv")]


def weights(run):
    return dict(RetroModel.from_pretrained(run, Groups()).state_dict())


def assert_same_outcome(run, other, tolerance=1e-4):
    outcomes = ((curve(x), weights(x)) for x in (run, other))
    torch.testing.assert_close(*outcomes, atol=tolerance, rtol=0)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)

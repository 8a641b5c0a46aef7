"""What several test files share."""

import contextlib
import io
import json
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

from retro import RetroConfig, RetroModel
from retro.cli.main import main
from retro.corpus.corpus import Document
from retro.datasets.packed import PackedDataset
from retro.parallel.sharding import shardings_of
from retro.retrieval.prompts import suffixes_for
from retro.retrieval.suffixes.index import SuffixIndex

ROOT = Path(__file__).parent.parent
PAD, EOS = 0, 1
AIDS = {"match_bias": True, "shifted_keys": True, "copy_init": True, "copy_head": True}
MATCHES = {"match_attention": True, "copy_init": True, "encoder_num_layers": 0}
SMALL_RUN = (
    "model.hidden_size=32",
    "model.num_layers=2",
    "model.ffn_hidden_size=48",
    "model.cross_attention_layers=[1]",
    "model.num_neighbors=4",
    "model.copy_head=true",
    "data.sequence_length=32",
    "data.global_batch_size=4",
    "data.neighbor_dropout=0",
    "optimizer.lr=3e-3",
    "optimizer.warmup_steps=2",
    "trainer.accelerator=cpu",
    "trainer.precision=32",
    "trainer.log_every_n_steps=1",
    "trainer.limit_val_batches=2",
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def documents(count=40):
    """Texts that quote from one stock of sentences, so that retrieval has something to find."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghij", k=rng.randint(2, 5))) for _ in range(120)]
    sentences = [" ".join(rng.choices(words, k=20)) + ".\n" for _ in range(50)]
    return [
        Document(f"{number:02d}.txt", "".join(rng.sample(sentences, rng.randint(1, 7))))
        for number in range(count)
    ]


def small_config(**changes):
    settings = {
        "vocab_size": 23,
        "hidden_size": 16,
        "num_layers": 3,
        "num_heads": 4,
        "ffn_hidden_size": 24,
        "chunk_size": 4,
        "cross_attention_layers": (1, 2),
        "encoder_num_layers": 1,
    }
    return RetroConfig(**settings | changes)


def lively_model(config=None, **changes):
    """A model whose every weight, zero or not at the start, has a visible effect."""
    torch.manual_seed(0)
    model = RetroModel(config or small_config(**changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def random_inputs(config, batch=2, length=14, high=7):
    """Tokens and neighbours from so few ids that they often match. None is special."""
    size = config.chunk_size
    shape = (batch, length // size, config.num_neighbors, 2 * size)
    return torch.randint(2, high, (batch, length)), torch.randint(2, high, shape)


def awkward_inputs(config):
    """Tokens, neighbours and targets with padding, several documents and absent neighbours."""
    tokens, neighbors = random_inputs(config, batch=3, length=18, high=config.vocab_size)
    neighbors[:, :, 0, :6] = tokens[:, :6].unsqueeze(1)
    tokens[0, 5] = tokens[0, 11] = EOS
    tokens[1, :2] = tokens[1, 9] = tokens[1, -3:] = PAD
    neighbors[1, 1] = neighbors[2, :, 1, 5:] = PAD
    targets = torch.randint(2, config.vocab_size, tokens.shape)
    targets[2, 3] = -100
    return tokens, neighbors, targets


def matches_for(config, tokens):
    """The look-ups of `tokens` in a fixed text, in which the lowest ids are the commonest."""
    text = (1 + np.random.default_rng(0).geometric(0.2, 600)).clip(max=config.vocab_size - 1)
    index = SuffixIndex.of_texts([text], config.vocab_size)
    return torch.from_numpy(index.look_up(suffixes_for(config, tokens.numpy())).matches)


def gradients(loss, model):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def shard_state(model, tensors):
    """This rank's shards of whole tensors that are named like `model`'s parameters."""
    shardings = shardings_of(model)
    return {name: shardings[name].shard(x) if name in shardings else x for name, x in tensors}


def gather_state(model, tensors):
    """The inverse of `shard_state`, on every rank."""
    shardings = shardings_of(model)
    return {
        name: (shardings[name].gather(tensor) if name in shardings else tensor.detach()).cpu()
        for name, tensor in tensors
    }


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str

    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    def assert_refused(self, *fragments):
        errors = [line for line in self.stderr.splitlines() if line.startswith("retro: error: ")]
        assert (self.status, self.stdout) == (2, ""), self.stderr
        assert errors == self.stderr.splitlines()[-1:]
        assert "Traceback" not in self.stderr
        for fragment in fragments:
            assert str(fragment) in errors[0]


def run_command(*words):
    """Run `retro` in this process, which saves importing PyTorch again."""
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["retro", *map(str, words)]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as ended:
            status = ended.code
    return Result(status, stdout.getvalue(), stderr.getvalue())


def run_python(*words, **options):
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def packed_losses(model, database):
    """Each condition's mean loss on the validation split, cut up as training does."""
    sequences = PackedDataset(
        database.tables.of_split("validation"), model.config.sequence_length, model.config
    )
    numbers = np.arange(len(sequences))
    batches = {name: sequences.read(numbers, name) for name in ("retrieval", "random", "off")}
    return {
        name: model(**{key: torch.from_numpy(x) for key, x in batch.items()}).loss.item()
        for name, batch in batches.items()
    }


def succeed(*words):
    result = run_command(*words)
    assert result.status == 0, result.stderr
    return result

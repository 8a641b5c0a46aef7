"""Published models against transformers. They are downloaded, so these tests must be asked for."""

import os

import pytest
import torch
import torch.distributed as dist

from retro import Engine, RetroModel, SamplingParams
from retro.config import ParallelConfig
from retro.parallel.groups import initialize_groups
from tests.helpers import ROOT
from tests.ranks import on_ranks

pytestmark = pytest.mark.skipif(
    not os.environ.get("RETRO_DOWNLOAD"), reason="set RETRO_DOWNLOAD=1 to download 800 MB of models"
)
PROMPT = "The history of the printing press begins"


def results(name, tokens):
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
        initialize_groups(ParallelConfig(tensor=dist.get_world_size()))
    model = RetroModel.from_pretrained(name)
    with torch.no_grad():
        log_p = model(torch.tensor(tokens)).logits.log_softmax(-1)
    params = SamplingParams(max_new_tokens=50, temperature=0, ignore_eos=True)
    (completion,) = Engine(model, cache_tokens=128).generate([PROMPT], params)
    return log_p.numpy(), completion.token_ids


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("HuggingFaceTB/SmolLM2-135M", 1e-3),
        ("EleutherAI/pythia-70m", 1e-2),
        ("distilbert/distilgpt2", 1e-3),
    ],
)
def test_it_computes_what_transformers_does(name, tolerance):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer((ROOT / "LICENSE").read_text(), return_tensors="pt").input_ids[:, :256]
    tokens[0, 100] = tokenizer.eos_token_id
    with torch.no_grad():
        log_p = theirs(tokens).logits.log_softmax(-1)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    greedy = theirs.generate(**prompt, do_sample=False, max_new_tokens=50, eos_token_id=None)
    for found, new in (results(name, tokens.tolist()), *on_ranks(2, results, name, tokens.tolist())):
        difference = (torch.from_numpy(found) - log_p).abs().max().item()
        print(f"{name}: {difference:.1e}")
        assert difference < tolerance
        assert new == greedy[0, -50:].tolist()

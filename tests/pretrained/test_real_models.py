"""Published models against transformers. They are downloaded, so these tests must be asked for."""

import os

import pytest
import torch
import torch.distributed as dist

from retro import Engine, RetroModel, SamplingParams
from retro.config import ParallelConfig
from retro.parallel.groups import initialize_groups
from tests.helpers import ROOT
from tests.hugging_face import log_p
from tests.ranks import on_ranks

pytestmark = pytest.mark.skipif(
    not os.environ.get("RETRO_DOWNLOAD"), reason="set RETRO_DOWNLOAD=1 to download 800 MB of models"
)
PROMPT = "The history of the printing press begins"


def results(name, tokens, dtype):
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
        initialize_groups(ParallelConfig(tensor=dist.get_world_size()))
    model = RetroModel.from_pretrained(name, dtype=dtype)
    params = SamplingParams(max_new_tokens=50, temperature=0, ignore_eos=True)
    (completion,) = Engine(model, cache_tokens=128).generate([PROMPT], params)
    return log_p(model, torch.tensor(tokens)).numpy(), completion.token_ids


@pytest.mark.parametrize(
    ("name", "ranks", "dtype", "tolerance"),
    [
        *(("HuggingFaceTB/SmolLM2-135M", ranks, torch.float32, 1e-3) for ranks in (1, 2)),
        *(("distilbert/distilgpt2", ranks, torch.float32, 1e-3) for ranks in (1, 2)),
        ("EleutherAI/pythia-70m", 1, torch.float32, 1e-2),
        # In fp32 any other order of its sums shows, as between transformers' own two attentions.
        ("EleutherAI/pythia-70m", 2, torch.float32, None),
        ("EleutherAI/pythia-70m", 2, torch.float64, 1e-6),
    ],
)
def test_it_computes_what_transformers_does(name, ranks, dtype, tolerance):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer((ROOT / "LICENSE").read_text()[:2000], return_tensors="pt").input_ids[
        :, :256
    ]
    tokens[0, 100] = tokenizer.eos_token_id
    expected = log_p(theirs, tokens)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    greedy = theirs.generate(**prompt, do_sample=False, max_new_tokens=50, eos_token_id=None)
    if tolerance is None:
        theirs.set_attn_implementation("eager")
        tolerance = 4 * (log_p(theirs, tokens) - expected).abs().max().item()
    arguments = name, tokens.tolist(), dtype
    found, new = results(*arguments) if ranks == 1 else on_ranks(ranks, results, *arguments)[-1]
    difference = (torch.from_numpy(found) - expected).abs().max().item()
    print(f"{name} on {ranks} in {dtype}: {difference:.1e}, of {tolerance:.1e} allowed")
    assert difference < tolerance
    assert new == greedy[0, -50:].tolist()

"""Models that are split over two ranks, against whole ones."""

import itertools
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from retro import Engine, RetroError, RetroModel, SamplingParams
from retro.config import ParallelConfig
from retro.model.drawn import Drawn
from retro.model.loading import meta_model
from retro.model.opening import open_model
from retro.model.weights import seeded_init
from retro.ops.attention import AttentionParams
from retro.parallel.collectives import all_gather, raw_all_reduce
from retro.parallel.gradients import finalize_model_grads, gradient_norm
from retro.parallel.groups import Group, Groups, initialize_groups
from retro.parallel.layers import AttentionWithDropout
from retro.training.building import Builder
from tests.helpers import (
    AIDS,
    MATCHES,
    awkward_inputs,
    gather_state,
    gradients,
    matches_for,
    shard_state,
    small_config,
)
from tests.options import GEMMA, MUP, OLMO, every_option
from tests.ranks import on_ranks

CASES = [
    {"vocab_size": 24},
    AIDS | {"output_bias": True, "num_kv_heads": 2, "encoder_hidden_size": 8, "suffix_head": True},
    AIDS | {"hidden_size": 12, "num_heads": 3, "ffn_hidden_size": 7, "activation": "swiglu"},
    AIDS | {"num_kv_heads": 1, "norm": "rmsnorm", "activation_checkpointing": True},
    {"norm_placement": "normformer", "ffn_hidden_size": 21, "ffn_norm_groups": 3},
    {"norm_placement": "normformer", "norm": "rmsnorm", "activation": "reglu"},
    {"norm_placement": "post", "learned_positions": 2048, "rotary_size": 0},
    {"cross_attention_layers": ()},
    {"cross_attention_layers": (), "suffix_head": True, "key_offset": True},
    GEMMA | {"num_kv_heads": 1, "cross_attention_gate": True},
    OLMO | {"hidden_size": 12, "num_heads": 3, "ffn_hidden_size": 7, "lora_rank": 3},
    MATCHES | {"num_kv_heads": 2},
    MUP | {"encoder_num_layers": 1, "output_bias": True},
    MATCHES | {"hidden_size": 12, "num_heads": 3, "encoder_num_layers": 1},
    AIDS
    | {
        "encoder_num_layers": 0,
        "cross_attention_bias_everywhere": True,
        "align_continuation": False,
    },
]
LEAST = AIDS | {"num_layers": 1, "cross_attention_layers": (0,), "encoder_num_layers": 0}
LAYOUTS = {
    "tensor": ParallelConfig(tensor=2),
    "sequence": ParallelConfig(tensor=2, sequence=True),
    "context": ParallelConfig(context=2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_equal_one(layout, tmp_path):
    assert on_ranks(2, compare_cases, LAYOUTS[layout], tmp_path) == [CASES] * 2


def kinds_of_parameters(case):
    """Each parameter's name without its layer, and the class that computes with it on two ranks."""
    model = meta_model(small_config(**case), Groups(tensor=Group(size=2)))
    return {
        (re.sub(r"\d+", "n", name), type(module))
        for path, module in model.named_modules()
        for name, _ in module.named_parameters(path, recurse=False)
    }


@pytest.mark.parametrize("layout", ["tensor", "sequence"])
def test_every_parameter_of_every_option_gets_its_whole_gradient(layout):
    """Options are tried on two decoders, and run if they add a parameter that `CASES` lack."""
    seen, cases = set().union(*map(kinds_of_parameters, CASES)), []
    for decoder, option in itertools.product(({}, {"activation": "swiglu"}), every_option()):
        if new := kinds_of_parameters(decoder | option) - seen:
            seen |= new
            cases.append(decoder | option)
    assert {"query_key_norm": "head"} in cases  # a replicated bias inside a sharded region
    assert on_ranks(2, compare_options, LAYOUTS[layout], cases) == [len(cases)] * 2


def compare_options(layout, cases):
    dist.init_process_group("gloo")
    groups = initialize_groups(layout)
    return len([compare(small_config(**case), groups, None) for case in cases])


def test_stages_save_and_load_one_model(tmp_path):
    assert on_ranks(3, compare_stages, tmp_path) == [CASES] * 3


def build(config, groups):
    torch.manual_seed(0)
    return RetroModel(config, groups)


def inputs_for(config, groups):
    tokens, neighbors, targets = awkward_inputs(config)
    length = 18 if groups.context.size == 1 else 16
    return tokens[:, :length], neighbors, targets[:, :length]


def compare(config, groups, folder):
    whole, split = build(config, Groups()), build(config, groups)
    assert split.embedding.weight.shape[0] == -(-config.vocab_size // groups.tensor.size)
    starting_weights = gather_state(split, split.state_dict().items())
    torch.testing.assert_close(starting_weights, dict(whole.state_dict()), atol=0, rtol=0)

    weights = {name: x + 0.2 * torch.randn_like(x) for name, x in starting_weights.items()}
    whole.load_state_dict(weights)
    split.load_state_dict(shard_state(split, weights.items()))
    inputs = inputs_for(config, groups)
    options = {"suffix_matches": matches_for(config, inputs[0]), "output_attentions": True}
    expected, actual = (model(*inputs, **options) for model in (whole, split))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(split(inputs[0]), whole(inputs[0]))
    for output in (expected, actual):
        results = output.logits, *output.cross_attentions, output.copy_shares
        (output.loss + sum(x.square().mean() for x in results if x is not None)).backward()
    for parameter in split.parameters():
        parameter.grad = raw_all_reduce(parameter.grad, groups.context)
    finalize_model_grads(split, groups)
    wanted, found = ({name: x.grad for name, x in m.named_parameters()} for m in (whole, split))
    # Compared as shards, so that replicas must agree on every rank and padding must get zeros.
    torch.testing.assert_close(found, shard_state(split, wanted.items()))
    norm = torch.nn.utils.get_total_norm(list(wanted.values()))
    torch.testing.assert_close(gradient_norm(split, groups), norm)

    if folder:
        compare_saved(split, whole, inputs, folder)
    return inputs


@torch.no_grad()
def compare_saved(split, whole, inputs, folder):
    split.save_pretrained(folder)
    dist.barrier()
    saved = RetroModel.from_pretrained(folder, Groups())
    torch.testing.assert_close(saved.state_dict(), whole.state_dict())
    loaded = RetroModel.from_pretrained(folder)
    torch.testing.assert_close(loaded(*inputs), whole(*inputs))
    request = [[3, 4, 5]], SamplingParams(max_new_tokens=6, temperature=0)
    assert Engine(loaded).generate(*request) == Engine(whole).generate(*request)


def compare_cases(layout, folder):
    dist.init_process_group("gloo")
    groups, agreed = initialize_groups(layout), []
    for number, case in enumerate(CASES):
        saves = number == 0 or layout == LAYOUTS["tensor"]  # the others cut weights no further
        inputs = compare(small_config(**case), groups, folder / str(number) if saves else None)
        agreed.append(case)
    model = build(small_config(**LEAST), groups)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        gradients(compiled(*inputs).loss, model), gradients(model(*inputs).loss, model)
    )
    if layout.tensor > 1:
        check_attention_dropout(groups.tensor)
    if layout != LAYOUTS["tensor"]:
        with pytest.raises(RetroError, match=r"length of input_ids is 3.*multiple of"):
            model(inputs[0][:, :3])
    return agreed


def compare_stages(folder):
    dist.init_process_group("gloo")
    layout, agreed = ParallelConfig(pipeline=3), []
    groups = initialize_groups(layout)
    for case in CASES:
        config = small_config(**case)
        builder = Builder(config, False, groups, layout)
        stage = builder.load(Drawn.of(config, 0), resumes=False)
        with seeded_init(0):
            whole = dict(RetroModel(config, Groups()).state_dict())
        stage.save_pretrained(folder)
        saved = RetroModel.from_pretrained(folder)
        again = builder.load(open_model(folder), resumes=False)
        torch.testing.assert_close(dict(saved.state_dict()), whole, atol=0, rtol=0)
        torch.testing.assert_close(again.state_dict(), stage.state_dict(), atol=0, rtol=0)
        dist.barrier()
        agreed.append(case)
    assert builder.adopt(stage) is stage
    deeper = small_config(num_layers=4)
    first, second = (
        Builder(deeper, False, groups, ParallelConfig(pipeline=3, stage_layers=x))
        for x in ((2, 1, 1), (1, 1, 2))
    )
    for use in (
        lambda: stage(torch.ones(1, 4)),
        lambda: Engine(stage),
        lambda: second.adopt(first.load(Drawn.of(deeper, 0), resumes=False)),
    ):
        with pytest.raises(RetroError, match="save_pretrained"):
            use()
    return agreed


def check_attention_dropout(group):
    """Ranks drop different weights, and afterwards draw the same numbers."""
    torch.manual_seed(0)
    dropout = AttentionWithDropout(AttentionParams(scale=1.0, dropout=0.5), group)
    draws = dropout(lambda x, params: F.dropout(x, params.dropout), torch.ones(64))
    inside, after = (all_gather(x[None], group, 0) for x in (draws, torch.rand(64)))
    assert not torch.equal(*inside)
    assert torch.equal(*after)

"""Sharded models against whole ones. Run as a module, this file is one of the ranks."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

from retro import Engine, RetroModel, SamplingParams
from retro.config import ParallelConfig
from retro.parallel.collectives import join_shards
from retro.parallel.dropout import AttentionDropout
from retro.parallel.groups import Groups, initialize_groups
from retro.parallel.sharding import gather_state, gradient_norm, shard_state
from tests.helpers import AIDS, awkward_inputs, gradients, run_on_ranks, small_config

CASES = [
    {"vocab_size": 24},
    AIDS | {"output_bias": True, "num_kv_heads": 2, "encoder_hidden_size": 8},
    AIDS | {"hidden_size": 12, "num_heads": 3, "ffn_hidden_size": 7, "activation": "swiglu"},
    AIDS | {"num_kv_heads": 1, "norm": "rmsnorm", "activation_checkpointing": True},
    {"norm_placement": "normformer", "ffn_hidden_size": 21, "ffn_norm_groups": 3},
    {"norm_placement": "normformer", "norm": "rmsnorm", "activation": "reglu"},
    {"norm_placement": "post", "learned_positions": 2048, "rotary_size": 0},
]


def test_two_tensor_ranks_equal_one(tmp_path):
    assert run_on_ranks(__file__, 2, tmp_path).stdout.count("agrees") == 2 * len(CASES)


def build(config, groups):
    torch.manual_seed(0)
    return RetroModel(config, groups)


def compare(config, groups, folder):
    whole, sharded = build(config, Groups()), build(config, groups)
    assert sharded.embedding.weight.shape[0] == 12
    starting_weights = gather_state(sharded, sharded.state_dict().items())
    torch.testing.assert_close(starting_weights, dict(whole.state_dict()), atol=0, rtol=0)

    weights = {name: x + 0.2 * torch.randn_like(x) for name, x in starting_weights.items()}
    whole.load_state_dict(weights)
    sharded.load_state_dict(shard_state(sharded, weights.items()))
    inputs = awkward_inputs(config)
    expected, actual = whole(*inputs), sharded(*inputs)
    torch.testing.assert_close(actual, expected)
    for model, output in ((whole, expected), (sharded, actual)):
        (output.loss + output.logits.square().mean()).backward()
        model.grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    # Compared as shards, so that replicas must agree on every rank and padding must get zeros.
    torch.testing.assert_close(sharded.grads, shard_state(sharded, whole.grads.items()))
    norm = torch.nn.utils.get_total_norm(list(whole.grads.values()))
    torch.testing.assert_close(gradient_norm(sharded, groups.tensor), norm)

    sharded.save_pretrained(folder)
    dist.barrier()
    torch.testing.assert_close(
        dict(RetroModel.from_pretrained(folder, Groups()).state_dict()), weights
    )
    torch.testing.assert_close(RetroModel.from_pretrained(folder)(*inputs), expected)
    request = [[3, 4, 5]], SamplingParams(max_new_tokens=6, temperature=0)
    assert Engine(sharded).generate(*request) == Engine(whole).generate(*request)
    return sharded, inputs


def check_attention_dropout(group):
    """Ranks drop different weights, and afterwards draw the same numbers."""
    torch.manual_seed(0)
    draws = AttentionDropout(0.5, group)(lambda x, dropout: F.dropout(x, dropout), torch.ones(64))
    inside, after = (join_shards(x[None], group, 0) for x in (draws, torch.rand(64)))
    assert not torch.equal(*inside)
    assert torch.equal(*after)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    groups = initialize_groups(ParallelConfig(tensor=2))
    for number, case in enumerate(CASES):
        model, inputs = compare(small_config(**case), groups, Path(sys.argv[1], str(number)))
        if number == 1:
            compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
            torch.testing.assert_close(
                gradients(compiled(*inputs).loss, model), gradients(model(*inputs).loss, model)
            )
        print("agrees")
    check_attention_dropout(groups.tensor)
    dist.destroy_process_group()

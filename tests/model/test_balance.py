"""Splitting layers into pipeline stages."""

import itertools
import random

from retro.config import ParallelConfig
from retro.model.balance import balanced_split, stage_layers
from tests.helpers import run_command

TWO_STAGES = ("plan", "--json", "parallel.pipeline=2", "trainer.devices=2")
DEEP = ("model=paper_172m", "trainer.accelerator=gpu")


def loads(costs, ends):
    return sorted((sum(costs[a:b]) for a, b in itertools.pairwise([0, *ends])), reverse=True)


def test_no_other_split_is_better():
    generator = random.Random(0)
    for _ in range(200):
        costs = [generator.choice([1, 2, 3, 20]) for _ in range(generator.randint(1, 9))]
        stages = generator.randint(1, len(costs))
        counts = balanced_split(costs, stages)
        assert (len(counts), sum(counts), min(counts) > 0) == (stages, len(costs), True)
        cuts = itertools.combinations(range(1, len(costs)), stages - 1)
        best = min(loads(costs, [*ends, len(costs)]) for ends in cuts)
        assert loads(costs, itertools.accumulate(counts)) == best


def test_two_dear_stages_go_to_different_ranks():
    costs = [1, 1, 9, 1, 1, 4]
    assert balanced_split(costs, 4)[:2] == (2, 1)  # so the second rank would have 9 and 4
    assert stage_layers(ParallelConfig(pipeline=2, interleave=2), costs) == (1, 1, 1, 3)


def layers_by_rank(*overrides):
    return [x["layers"] for x in run_command(*TWO_STAGES, *DEEP, *overrides).json()["stages"]]


def test_the_encoder_and_the_head_take_layers_from_their_stages():
    small = "model.vocab_size=64", "model.cross_attention_layers=[0]"
    assert len(layers_by_rank(*small, "model.encoder_num_layers=0")[0]) == 6
    assert len(layers_by_rank(*small, "model.encoder_num_layers=2")[0]) < 5
    last = [len(layers_by_rank(f"model.vocab_size={size}")[1]) for size in (64, 128000)]
    assert last[1] < last[0] - 1


def test_listed_stages_go_to_the_ranks_in_turn():
    ranks = layers_by_rank("parallel.interleave=2", "parallel.stage_layers=[1,2,5,4]")
    assert ranks == [[0, 3, 4, 5, 6, 7], [1, 2, 8, 9, 10, 11]]

"""What the tests of inference share."""

import torch

from retro import SamplingParams
from retro.inference.sampler import Sampler
from tests.helpers import lively_model

GREEDY = SamplingParams(max_new_tokens=20, temperature=0, ignore_eos=True)


def model_for(database, **changes):
    return lively_model(**database.model_settings(), **changes)


def poisoned(engine):
    """Fill the engine's cache with NaN, so that reading an unwritten one shows."""
    cache = engine._core.executor.runner.cache
    for slots in (cache.keys_and_values, cache.key_halves, cache.states, *cache.neighbors.values()):
        slots.fill_(torch.nan)
    return engine


def force_draws(monkeypatch, choose):
    """Replace each draw by `choose(logits, position)`, with the position of the token drawn."""

    def sample(sampler, logits, draws, texts):
        rows = zip(draws.rows.tolist(), draws.positions.tolist(), strict=True)
        # A copy, as the next replay overwrites them.
        return [choose(logits[row].to("cpu", copy=True), n + 1) for row, n in rows], {}

    monkeypatch.setattr(Sampler, "sample", sample)


def force_output(monkeypatch, tokens):
    """Make the output of the next requests, whose prompts are equally long, be `tokens`."""
    positions = []

    def choose(logits, position):
        positions.append(position)
        return tokens[min(position - positions[0], len(tokens) - 1)]

    force_draws(monkeypatch, choose)


def assert_follows(counts, weights):
    """Apply Pearson's test at the level of 1e-4, with the rare outcomes taken as one."""
    assert all(weights[outcome] > 0 for outcome in counts)
    scale = sum(counts.values()) / sum(weights.values())
    cells = [(counts[outcome], scale * weight) for outcome, weight in weights.items() if weight]
    rare = [cell for cell in cells if cell[1] < 5]
    cells = [cell for cell in cells if cell[1] >= 5]
    if rare:
        cells.append(tuple(map(sum, zip(*rare, strict=True))))
    statistic = sum((seen - expected) ** 2 / expected for seen, expected in cells)
    assert len(cells) > 3
    assert torch.special.gammaincc(*torch.tensor([len(cells) - 1, statistic]) / 2) > 1e-4


def is_all_free(engine):
    scheduler = engine._core.scheduler
    return (
        not scheduler.has_unfinished_requests()
        and scheduler.block_manager.num_free_blocks == engine._core.sizes.num_blocks
    )

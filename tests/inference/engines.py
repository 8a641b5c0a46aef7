"""What the tests of inference share."""

import torch

from retro import SamplingParams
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


def is_all_free(engine):
    scheduler = engine._core.scheduler
    return (
        not scheduler.has_unfinished_requests()
        and scheduler.block_manager.num_free_blocks == engine._core.config.num_blocks
    )

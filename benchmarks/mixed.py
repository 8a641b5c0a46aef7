"""A plain model on 32 requests of mixed lengths, which transformers takes in batches of 8."""

import random
from functools import partial

from bench import BATCH, Bench, greedy
from plain import their_generate, their_model
from results import Column, Figures, Table, ratio
from rounds import Entrants, alternate, in_new_process, seconds_of

from retro import Engine

REQUESTS, MOST_ROUNDS = 32, 2
WARM_UP = [[5] * 9] * BATCH


def mixed_requests() -> list[tuple[list[int], int]]:
    """Return prompts of 16 to 128 tokens, each with the 16 to 128 new ones that it wants."""
    rng = random.Random(0)
    lengths = [(rng.randint(16, 128), rng.randint(16, 128)) for _ in range(REQUESTS)]
    return [([rng.randrange(100, 30000) for _ in range(given)], new) for given, new in lengths]


def time_ours(folder: str, precision: str) -> Figures:
    engine = Engine(folder, max_batch_size=REQUESTS, precision=precision, speculate=False)
    engine.generate(WARM_UP, greedy(3))
    prompts, counts = zip(*mixed_requests(), strict=True)
    return {"speed": sum(counts) / seconds_of(engine.generate, prompts, map(greedy, counts))}


def time_transformers(folder: str, precision: str, sorts: bool) -> Figures:
    model, seconds = their_model(folder, precision), 0.0
    their_generate(model, WARM_UP, 3)
    requests = mixed_requests()
    if sorts:  # so that each batch waits less for its longest output
        requests.sort(key=lambda request: request[1])
    for first in range(0, REQUESTS, BATCH):
        prompts, counts = zip(*requests[first : first + BATCH], strict=True)
        seconds += seconds_of(their_generate, model, prompts, max(counts))
    return {"speed": sum(new for _, new in requests) / seconds}


def section(bench: Bench) -> list[Table]:
    """Time each entrant in a new process, and return the table."""
    theirs = partial(in_new_process, time_transformers, bench.plain_model, bench.precision)
    entrants: Entrants = {
        "retro": partial(in_new_process, time_ours, bench.plain_model, bench.precision),
        "transformers": partial(theirs, False),
        "transformers, sorted by new tokens": partial(theirs, True),
    }
    columns = [Column("Tokens/s", "speed"), ratio("To transformers", "speed", "transformers")]
    samples = alternate(entrants, min(bench.rounds, MOST_ROUNDS))
    return [Table(f"SmolLM2-135M, {REQUESTS} mixed requests, {bench.dtype}", columns, samples)]

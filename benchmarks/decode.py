"""RETRO decoding, by `Engine` and by its peers.

There are 8 prompts of 128 tokens and 128 new ones each, chosen greedily, prefill included, with
neighbours given. No two prompts share a prefix. Drafting is off.
"""

import dataclasses
import statistics
from functools import partial

import numpy as np
import torch
from bench import BATCH, NEW_TOKENS, PROMPT, Bench, greedy, untrained
from other_retros import SPEED_COLUMNS, peer_entrants
from results import Column, Figures, Table, ratio
from rounds import Entrants, alternate, in_new_process, seconds_of

from retro import Database, Engine, SamplingParams

GENERATIONS = 3
SAMPLED_BATCH = 32


def time_ours(path: str, precision: str, searches: bool) -> Figures:
    """Return `Engine`'s tokens a second, searching the database or with neighbours given."""
    db = Database.open(path)
    model = untrained("benchmark", db, precision, eos_separates_documents=False)
    engine, text = Engine(model, db, speculate=False), db.tables.of_split("validation").text
    documents = np.flatnonzero(text.lengths > 1024)[:BATCH]
    # Untrained and greedy, it repeats one token, for which a search may find nothing to encode.
    sampled = SamplingParams(max_new_tokens=NEW_TOKENS, ignore_eos=True)
    params = sampled if searches else greedy(NEW_TOKENS)

    def generation(number: int) -> None:
        starts = np.full(BATCH, PROMPT * (number + 1))
        prompts = text.read(np.stack([documents, starts], axis=1), PROMPT)
        shape = BATCH, 2, 2 * db.chunk_size
        contexts = None if searches else torch.randint(2, model.config.vocab_size, shape).tolist()
        completions = engine.generate(prompts, params, contexts=contexts)
        assert [list(map(len, x.sources)) for x in completions] == [[2] * 4] * BATCH

    _warm_up, *seconds = (seconds_of(generation, number) for number in range(1 + GENERATIONS))
    return {"speed": BATCH * NEW_TOKENS / statistics.median(seconds)}


def time_sampling(path: str, precision: str, temperature: float, top_p: float) -> Figures:
    """Return the tokens a second of a larger batch, with no prefill or retrieval beside it."""
    model = untrained("benchmark", Database.open(path), precision, eos_separates_documents=False)
    engine = Engine(model, max_batch_size=SAMPLED_BATCH, speculate=False)
    params = dataclasses.replace(greedy(NEW_TOKENS), temperature=temperature, top_p=top_p)
    prompts = [[2 + number] for number in range(SAMPLED_BATCH)]
    _warm_up, *seconds = (
        seconds_of(engine.generate, prompts, params) for _ in range(1 + GENERATIONS)
    )
    return {"speed": SAMPLED_BATCH * NEW_TOKENS / statistics.median(seconds)}


def section(bench: Bench) -> list[Table]:
    """Time each entrant in a new process, and return the table."""
    ours = partial(in_new_process, time_ours, bench.db, bench.precision)
    entrants: Entrants = {
        "retro": partial(ours, False),
        "retro, searching and sampling": partial(ours, True),
        **peer_entrants(bench, "decode", GENERATIONS),
    }
    samples = alternate(entrants, bench.rounds)
    sampling = partial(in_new_process, time_sampling, bench.db, bench.precision)
    entrants = {"greedy": partial(sampling, 0, 1), "top_p=0.9": partial(sampling, 1, 0.9)}
    columns = [Column("Tokens/s", "speed"), ratio("To greedy", "speed", "greedy")]
    return [
        Table(f"RETRO decoding, {bench.dtype}", SPEED_COLUMNS, samples),
        Table(f"Sampling, batch {SAMPLED_BATCH}", columns, alternate(entrants, bench.rounds)),
    ]

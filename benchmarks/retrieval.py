"""The share of generation that goes to searches and to look-ups, at the quickstart's size.

Prompts are held-out text, which the search leaves out. A trained model continues them as it likes.
An untrained one would write rare tokens, which are cheap to search for, so each token that it
samples is replaced with the one that the text really has.
"""

import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
from bench import Bench, untrained
from results import Column, Figures, Samples, Table, add_round
from rounds import in_new_process, timed_calls

from retro import Database, Engine, SamplingParams
from retro.config import DatabaseConfig
from retro.corpus.corpus import standard_library
from retro.inference import searches
from retro.inference.look_ups import LookUps
from retro.inference.request import Request
from retro.retrieval.build.prepare import prepare

BATCHES, TEXTS, PROMPT, NEW_TOKENS = (1, 8), 16, 32, 96  # the last two fill a window of `tiny`
PARAMS = SamplingParams(max_new_tokens=NEW_TOKENS, temperature=0.6, seed=0, ignore_eos=True)


def held_out(db: Database, rng: np.random.Generator) -> list[list[int]]:
    store, length = db.tables.of_split("validation").text, PROMPT + NEW_TOKENS
    documents = rng.choice(np.flatnonzero(store.lengths > 4 * length), TEXTS)
    starts = rng.integers(store.lengths[documents] - length)
    return store.read(np.stack([documents, starts], axis=1), length).tolist()


def following(texts: list[list[int]]) -> AbstractContextManager[object]:
    """Make each request take its next token from the text that it began with."""
    by_prompt, add_token = {tuple(text[:PROMPT]): text for text in texts}, Request.add_token

    def replace(request: Request, token: int, logprob: None) -> None:
        add_token(request, by_prompt[tuple(request.prompt.tokens)][len(request.tokens)], logprob)

    return mock.patch.object(Request, "add_token", replace)


def time_batches(engine: Engine, texts: list[list[int]], batch: int) -> Figures:
    prompts = [text[:PROMPT] for text in texts]
    batches = [prompts[first : first + batch] for first in range(0, len(texts), batch)]
    with (
        timed_calls(searches, "search_passages") as calls,
        timed_calls(LookUps, "find") as look_ups,
    ):
        start = time.perf_counter()
        completions = [x for together in batches for x in engine.generate(together, PARAMS)]
        seconds = time.perf_counter() - start
    retrieving = sum(end - start for start, end in calls)
    found = [len(passages) for x in completions for passages in x.sources]
    return {
        "share": retrieving / seconds,
        "look-ups": sum(end - start for start, end in look_ups) / seconds,
        "milliseconds": 1e3 * retrieving / len(found),
        "speed": len(texts) * NEW_TOKENS / seconds,
        "found": sum(found) / len(found),
    }


def measure(path: str, run: str | None, precision: str, rounds: int) -> Samples:
    db, rng = Database.open(path), np.random.default_rng(0)
    model = run or untrained("tiny", db, precision)
    options = {"precision": precision if run else None, "speculate": False}
    engine = Engine(model, db.without_validation(), **options)
    samples: Samples = {}
    for number in range(1 + rounds):  # the first warms up
        for batch in BATCHES:
            texts = held_out(db, rng)
            with nullcontext() if run else following(texts):
                figures = time_batches(engine, texts if number else texts[:batch], batch)
            if number:
                add_round(samples, f"batch {batch}", figures)
    return samples


def section(bench: Bench) -> list[Table]:
    run: Path | None = None
    if bench.quickstart:
        db, run = bench.quickstart / "db", bench.quickstart / "retro"
        note = "The quickstart's trained model samples its own text."
    else:
        db = prepare(standard_library(), bench.scratch / "quickstart", DatabaseConfig()).path
        note = "An untrained `tiny` samples each token, and is then given that of held-out text."
    columns = [
        Column("Searches' share of the time", "share", ".1%"),
        Column("Look-ups' share", "look-ups", ".1%"),
        Column("Milliseconds per chunk", "milliseconds", ".2f"),
        Column("Tokens/s", "speed"),
        Column("Neighbours found per chunk", "found", ".1f"),
    ]
    samples = in_new_process(measure, db, run, bench.precision, bench.rounds)
    return [Table(f"Live retrieval, {bench.dtype}", columns, samples, [note])]

"""How much faster drafts make a retrofitted model, on held-out files of its database.

A prompt is 64 tokens from a random place, and gets 128 more. Prompts whose outputs loop are left
out, as any drafter would guess those. Drafting is off and on in turn for each prompt, and the time
includes the prefill and the searches.
"""

import argparse
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
from bench import NEW_TOKENS, greedy
from results import Column, Figures, Samples, Table, add_round

from retro import Database, Engine, RetroModel, SamplingParams
from retro.inference.drafter import Drafter, Guess

PROMPT = 64
LOOP = 16  # an output loops if so many consecutive tokens stand in it twice
LARGE_BATCH = 32

Case = tuple[list[int], SamplingParams]


def loops(tokens: list[int]) -> bool:
    runs = [tuple(tokens[start : start + LOOP]) for start in range(len(tokens) - LOOP + 1)]
    return len(set(runs)) < len(runs)


def held_out(db: Database, seed: int) -> Iterator[list[int]]:
    store, rng = db.tables.of_split("validation").text, np.random.default_rng(seed)
    while True:
        document = rng.choice(np.flatnonzero(store.lengths > 4 * PROMPT))
        start = rng.integers(store.lengths[document] - PROMPT)
        yield store.read(np.array([[document, start]]), PROMPT)[0].tolist()


def without_loops(
    engine: Engine, prompts: Iterator[list[int]], temperature: float, count: int
) -> tuple[list[Case], float]:
    """Return `count` cases whose outputs do not loop, and the share of such among those tried."""
    cases, tried = [], 0
    while len(cases) < count:
        batch = [next(prompts) for _ in range(LARGE_BATCH)]
        params = [
            dataclasses.replace(greedy(NEW_TOKENS), temperature=temperature, seed=tried + n)
            for n in range(LARGE_BATCH)
        ]
        outputs = zip(batch, params, engine.generate(batch, params), strict=True)
        cases += [(prompt, own) for prompt, own, output in outputs if not loops(output.token_ids)]
        tried += LARGE_BATCH
    return cases[:count], len(cases) / tried


def compare(model: RetroModel, db: Database | None, batches: list[list[Case]]) -> Figures:
    """Time each batch without drafts and with the default, and check that the tokens agree."""
    engines = [Engine(model, db, LARGE_BATCH, speculate=choice) for choice in (False, None)]
    seconds, tokens = [0.0, 0.0], 0
    for number, batch in enumerate(batches):
        outputs = []
        for side in (0, 1) if number % 2 else (1, 0):
            start = time.perf_counter()
            outputs.append([x.token_ids for x in engines[side].generate(*zip(*batch, strict=True))])
            seconds[side] += time.perf_counter() - start
        assert outputs[0] == outputs[1] or model.precision != "fp32"
        tokens += sum(map(len, outputs[0]))
    scheduler = engines[1]._core.scheduler
    return {
        "off": tokens / seconds[0],
        "on": tokens / seconds[1],
        "gain": seconds[0] / seconds[1],
        "per step": tokens / (tokens - scheduler.num_accepted_tokens),
        "accepted": scheduler.num_accepted_tokens / max(1, scheduler.num_drafted_tokens),
    }


def compare_with_wrong_drafts(model: RetroModel, db: Database, cases: list[Case]) -> Figures:
    """Spoil every guess, but leave it as confident as it was."""
    guesses = Drafter._guesses

    def spoiled(*arguments: object) -> list[Guess]:
        return [x._replace(token=db.tokenizer.vocab_size - 1) for x in guesses(*arguments)]

    with mock.patch.object(Drafter, "_guesses", spoiled):
        return compare(model, db, [[case] for case in cases])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("db", type=Path)
    parser.add_argument("--prompts", type=int, default=50, help="default: %(default)s")
    arguments = parser.parse_args()
    db = Database.open(arguments.db).without_validation()
    model = Engine(arguments.model, db).model
    samples: Samples = {}
    notes = []

    def add(row: str, figures: Figures) -> None:
        add_round(samples, row, figures)
        print(row, figures, flush=True)

    for row, source, temperature in (
        ("Greedy", db, 0),
        ("Temperature 0.7", db, 0.7),
        ("Greedy, no database", None, 0),
    ):
        engine = Engine(model, source, LARGE_BATCH, speculate=False)
        cases, share = without_loops(engine, held_out(db, 0), temperature, arguments.prompts)
        notes.append(f"{row}: {share:.0%} of the outputs did not loop.")
        add(row, compare(model, source, [[case] for case in cases]))
        if row == "Greedy":
            add("Greedy, every draft wrong", compare_with_wrong_drafts(model, db, cases[:10]))
            add(f"Greedy, batch {LARGE_BATCH}", compare(model, db, [cases[:LARGE_BATCH]] * 2))
    columns = [
        Column("Tokens/s without drafts", "off", ".1f"),
        Column("With", "on", ".1f"),
        Column("Gain", "gain", ".2f"),
        Column("Tokens a step", "per step", ".2f"),
        Column("Drafted tokens that held", "accepted", ".0%"),
    ]
    print(Table(f"Drafting, {model.precision}", columns, samples, notes).markdown())


if __name__ == "__main__":
    main()

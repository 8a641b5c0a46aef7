"""Time `Engine` and its peers in alternation, each in a process of its own.

RETRO decodes 8 prompts of 128 tokens and 128 new ones each, greedily, prefill included, with
neighbours given. A plain model answers 32 requests of mixed lengths, which transformers takes in
batches of 8. No two prompts share a prefix.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import yaml
from rounds import PEER_BASELINES, Entrants, compare, output_of, peer_entrants

from retro import Database, Engine, RetroConfig, RetroModel, SamplingParams
from retro.config import DatabaseConfig
from retro.data.corpus import standard_library
from retro.ops.hardware import best_precision, dtype_for
from retro.retrieval.prepare import prepare

PLAIN_MODEL = "HuggingFaceTB/SmolLM2-135M"
REQUESTS, THEIR_BATCH, GENERATIONS = 32, 8, 3
CPU = torch.device("cpu")


def rate(tokens: int, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return tokens / (time.perf_counter() - start)


def greedy(count: int) -> SamplingParams:
    return SamplingParams(max_new_tokens=count, temperature=0, ignore_eos=True)


def time_retro(db: Database, dtype: torch.dtype, searches: bool) -> float:
    preset = yaml.safe_load((Path(__file__).parents[1] / "conf/model/benchmark.yaml").read_text())
    config = RetroConfig(**preset["model"], **db.model_settings(), eos_separates_documents=False)
    torch.manual_seed(0)
    engine, text = Engine(RetroModel(config).eval().to(dtype), db), db.table("validation").text
    documents = np.flatnonzero(text.lengths > 1024)[:8]
    # Untrained and greedy, it repeats one token, for which a search may find nothing to encode.
    params = SamplingParams(max_new_tokens=128, ignore_eos=True) if searches else greedy(128)

    def generation(number: int) -> None:
        prompts = text.read(np.stack([documents, np.full(8, 128 * (number + 1))], axis=1), 128)
        contexts = None if searches else torch.randint(2, config.vocab_size, (8, 2, 128)).tolist()
        completions = engine.generate(prompts, params, contexts=contexts)
        assert [list(map(len, x.sources)) for x in completions] == [[2] * 4] * 8

    rates = [rate(8 * 128, partial(generation, number)) for number in range(1 + GENERATIONS)]
    return statistics.median(rates[1:])


def mixed_requests() -> list[tuple[list[int], int]]:
    """Prompts of 16 to 128 tokens, each with the 16 to 128 new ones that it wants."""
    rng = random.Random(0)
    lengths = [(rng.randint(16, 128), rng.randint(16, 128)) for _ in range(REQUESTS)]
    return [([rng.randrange(100, 30000) for _ in range(given)], new) for given, new in lengths]


def time_plain(precision: str) -> float:
    engine = Engine(PLAIN_MODEL, max_batch_size=REQUESTS, precision=precision)
    engine.generate([[5] * 9] * THEIR_BATCH, greedy(3))
    prompts, counts = zip(*mixed_requests(), strict=True)
    return rate(sum(counts), lambda: engine.generate(prompts, map(greedy, counts)))


def time_transformers(dtype: torch.dtype, sorts: bool) -> float:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(PLAIN_MODEL, dtype=dtype)
    requests = sorted(mixed_requests(), key=lambda x: x[1]) if sorts else mixed_requests()

    def answer(batch: list[tuple[list[int], int]]) -> None:
        longest, new = max(len(ids) for ids, _ in batch), max(new for _, new in batch)
        ids = torch.tensor([[0] * (longest - len(ids)) + ids for ids, _ in batch])
        options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        output = model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=new, **options)
        assert output.shape[1] == longest + new

    answer([([5] * 9, 3)] * THEIR_BATCH)
    batches = [requests[n : n + THEIR_BATCH] for n in range(0, REQUESTS, THEIR_BATCH)]
    return rate(sum(new for _, new in requests), lambda: [answer(batch) for batch in batches])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="made by peers/setup.sh; without, skip RETRO")
    parser.add_argument("--precision", choices=["32", "bf16"], help="default: the faster here")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plain-rounds", type=int, default=2)
    parser.add_argument("--only", help="time this one entrant here, and print its rate")
    parser.add_argument("--db", help="for --only=retro")
    arguments = parser.parse_args()
    precision = arguments.precision or best_precision(CPU)
    dtype = dtype_for(precision, CPU)
    if arguments.only:
        timers = {
            "retro": lambda: time_retro(Database.open(arguments.db), dtype, searches=False),
            "searching": lambda: time_retro(Database.open(arguments.db), dtype, searches=True),
            "plain": lambda: time_plain(precision),
            "transformers": lambda: time_transformers(dtype, sorts=False),
            "sorted": lambda: time_transformers(dtype, sorts=True),
        }
        return print(timers[arguments.only]())

    def measure(only: str, *words: str) -> float:
        command = [sys.executable, __file__, f"--precision={precision}", f"--only={only}", *words]
        return float(output_of(command))

    if arguments.peers:
        with tempfile.TemporaryDirectory() as folder:
            db = Path(folder, "db")
            prepare(standard_library(), db, DatabaseConfig(vocab_size=8192, chunk_size=64))
            retros: Entrants = {
                "retro": partial(measure, "retro", f"--db={db}"),
                "retro, searching and sampling": partial(measure, "searching", f"--db={db}"),
                **peer_entrants(arguments.peers, "decode", precision, GENERATIONS),
            }
            compare(f"RETRO, precision {precision}", retros, arguments.rounds, PEER_BASELINES)
    plain: Entrants = {
        "retro": partial(measure, "plain"),
        "transformers": partial(measure, "transformers"),
        "transformers, sorted by new tokens": partial(measure, "sorted"),
    }
    baselines = {"To transformers": ["transformers"]}
    if arguments.plain_rounds:
        compare(f"SmolLM2, precision {precision}", plain, arguments.plain_rounds, baselines)


if __name__ == "__main__":
    main()

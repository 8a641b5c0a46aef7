"""Load `retro serve` with many clients, some of which hang up, and watch its memory.

The cache and the queue are deliberately small. Every answer is checked against `Engine`'s own.
"""

import argparse
import asyncio
import json
import random
import re
import ssl
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2 as httpx

from retro import Engine, SamplingParams

SMALL = {"cache_tokens": 96, "block_size": 4, "max_batch_size": 16, "max_queue": 44}
_DISTINCT = 40
_PATIENCE_SECONDS = 300
_TLS = ssl.create_default_context()  # unused, and slow to make for each client

Case = tuple[dict[str, Any], list[int]]  # a request's body, and the tokens that it must get


def cases(engine: Engine) -> list[Case]:
    """Return random seeded requests, each with the tokens that `engine` gives it."""
    rng, vocab_size = random.Random(0), engine.model.config.vocab_size
    prompts = [
        [rng.randrange(3, vocab_size) for _ in range(rng.randint(1, 16))] for _ in range(_DISTINCT)
    ]
    params = [
        SamplingParams(max_new_tokens=rng.randint(4, 20), seed=seed, ignore_eos=True)
        for seed in range(_DISTINCT)
    ]
    known = []
    for n, completion in enumerate(engine.generate(prompts, params)):
        body = {"prompt": prompts[n], "max_tokens": params[n].max_new_tokens}
        known.append((body | {"seed": params[n].seed, "ignore_eos": True}, completion.token_ids))
    return known


async def _ask(client: httpx.AsyncClient, number: int, case: Case) -> str:
    """Send a request, and return how it ended. Every other one streams, and a tenth hang up."""
    body, expected = case
    hangs_up = number % 10 == 0
    streams = hangs_up or number % 2 == 1
    tokens = []
    async with client.stream("POST", "/v1/completions", json=body | {"stream": streams}) as reply:
        if reply.status_code != 200:
            await asyncio.sleep(float(reply.headers.get("retry-after", 0)))
            return str(reply.status_code)
        async for line in reply.aiter_lines():
            data = line.removeprefix("data: ")
            if data.startswith("{"):
                tokens += json.loads(data)["choices"][0]["token_ids"]
            if hangs_up and tokens:
                return "hung up"
    return "answered" if tokens == expected else "wrong"


async def load(url: str, known: list[Case], requests: int, clients: int) -> Counter[str]:
    """Send `requests` of the `known` cases from many clients, and count how they end."""
    numbers, endings = iter(range(requests)), Counter[str]()

    async def one_client() -> None:
        async with httpx.AsyncClient(
            base_url=url, timeout=_PATIENCE_SECONDS, verify=_TLS, trust_env=False
        ) as client:
            for number in numbers:
                endings.update([await _ask(client, number, random.Random(number).choice(known))])

    await asyncio.gather(*(one_client() for _ in range(clients)))
    return endings


def metrics(url: str) -> dict[str, float]:
    """Return the server's Prometheus metrics, by name."""
    # Plain HTTP: `verify` would only load the certificates, at every call.
    lines = httpx.get(f"{url}/metrics", trust_env=False, verify=False).text.splitlines()
    return {name: float(x) for name, x in (line.split() for line in lines if line[0] != "#")}


@contextmanager
def serving(
    *arguments: object, program: str = "-mretro"
) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Run `retro serve` on a free port of this machine, and yield its address and process."""
    command = [sys.executable, program, "serve", "--port=0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            log = ""
            while not (url := re.search(r"http://\S+", log)):
                line = process.stderr.readline()
                log += line
                assert line, f"the server did not start:\n{log}"
            yield url[0], process
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("db")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    known = cases(Engine(arguments.model, arguments.db, precision="32"))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    with serving(arguments.model, f"--db={arguments.db}", "--precision=32", *flags) as (url, _):
        for _round in range(arguments.rounds):
            start = time.perf_counter()
            endings = asyncio.run(load(url, known, arguments.requests, arguments.clients))
            seconds, now = time.perf_counter() - start, metrics(url)
            print(
                f"{dict(endings)} in {seconds:.0f} s; "
                f"{now['process_resident_memory_bytes'] / 2**20:.1f} MiB resident; "
                f"{now['retro_free_blocks']:.0f} of {now['retro_blocks']:.0f} blocks free; "
                f"{now['retro_preemptions_total']:.0f} preemptions so far"
            )


if __name__ == "__main__":
    main()

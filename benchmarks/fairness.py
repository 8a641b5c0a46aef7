"""Time one client's small calls while another sends `retro serve` its heaviest, kind by kind.

The server has its default limits. A one-token completion and a search must each be answered
within ten times their idle time or two seconds, and the server must stay within its memory.

A CPU would take many minutes to reach the end of a prompt of 60,000 tokens, where steps cost the
most. So for one such prompt the server fills the cache with zeros, and computes only the end.
"""

import argparse
import asyncio
import itertools
import json
import random
import runpy
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

from load import metrics, serving

from retro import Database
from retro.inference.runner import ModelRunner
from retro.inference.scheduled import ScheduledStep, StepOutput

MEMORY_BOUND_MIB = {"bf16": 4096, "32": 6144}  # for SmolLM2-135M
_LEAST_ALLOWED_SECONDS, _ALLOWED_FACTOR = 2, 10
_SKIPPED_MARK, _SKIPPED_TOKENS = 7, 60_000  # the first token of `deep_prompt`, and its length
_PROBES = {
    "completions": {"prompt": "The ferry to the island leaves at", "max_tokens": 1},
    "search": {"query": "when does the ferry leave"},
}

Json = dict[str, Any]


class Load(NamedTuple):
    """Connections that each send one message after another, and may never read a reply."""

    connections: int
    message: Callable[[], bytes]
    reads: bool = True


def http(route: str, body: Json) -> bytes:
    """Return a POST of `body` to `route`, as it goes over the wire."""
    content = json.dumps(body, separators=(",", ":")).encode()
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


def loads(db: Database) -> dict[str, list[Load]]:
    """Return each kind's calls. The last kinds continue `deep_prompt`, which must be cached."""
    rng, found = random.Random(0), db.search("the a of to", 100)
    known = [token for passage in found for token in passage.token_ids if token != _SKIPPED_MARK]

    def ids(count: int) -> list[int]:
        return rng.choices(known, k=count)

    def text(tokens: int) -> str:
        return db.tokenizer.decode(ids(tokens))

    def calls(connections: int, make: Callable[[], Json], route: str = "completions") -> Load:
        variants = [http(route, make()) for _ in range(min(connections + 1, 40))]
        return Load(connections, itertools.cycle(variants).__next__)

    endless = {"prompt": "a", "ignore_eos": True}
    costly = {"logprobs": 20, "top_p": 0.999, "repetition_penalty": 1.1, "presence_penalty": 1}
    costly |= {"stop": [f"{'e ' * 120}{n}" for n in range(16)]}
    unread = {"prompt": ids(30_000), "echo": True, "max_tokens": 0, "n": 4, "stream": True}
    prefixes = [found[0].document[:1], *map(str, range(63))]
    queries = {"k": 100, "document_prefixes": prefixes}
    half_sent = http("completions", {"prompt": "a" * 10**6})
    kinds = {
        "288 choices, 20 top scores": [
            calls(2, lambda: endless | costly | {"n": 288, "max_tokens": 264})
        ],
        "320 endless streams": [
            calls(320, lambda: endless | {"max_tokens": 1500, "stream": True})
        ],
        "prompts of 65,000": [calls(10, lambda: {"prompt": ids(65_000), "max_tokens": 1})],
        "lists of prompts, scored": [
            calls(3, lambda: {"prompt": [ids(268) for _ in range(288)], "echo": True, **costly,
                              "max_tokens": 1})
        ],
        "texts and contexts": [
            calls(8, lambda: {"prompt": " " * 2**19, "max_tokens": 60_000}),
            calls(4, lambda: {"prompt": "a", "contexts": [text(40) for _ in range(4096)]}),
            calls(4, lambda: {"prompt": "a", "contexts": [ids(170_000)]}),
        ],
        "300 searches": [calls(300, lambda: queries | {"query": text(8000)[:16_384]}, "search")],
        "unread replies": [calls(4, lambda: unread)._replace(reads=False)],
        "1,100 stalled connections": [
            Load(700, lambda: b""),
            Load(300, lambda: half_sent[:40]),
            Load(100, lambda: half_sent[:-1]),
        ],
    }  # fmt: skip
    if db.tokenizer.chat:
        chat = [{"role": "user", "content": text(8)} for _ in range(4096)]
        kinds["long chats"] = [calls(10, lambda: {"messages": chat}, "chat/completions")]
    prefix = deep_prompt(db)
    kinds["the end of 65,000"] = [calls(8, lambda: {"prompt": prefix + ids(5000)})]
    kinds["decoding after 60,000"] = [
        calls(2, lambda: endless | {"prompt": prefix, "n": 4, "max_tokens": 5000})
    ]
    kinds["all at once"] = [
        load._replace(connections=min(load.connections, 50))
        for kind in reversed(kinds.values())
        for load in kind
    ]
    return kinds


def deep_prompt(db: Database) -> list[int]:
    """Return the long prompt that `serve_skipping` caches without computing it."""
    vocabulary = range(_SKIPPED_MARK + 1, db.tokenizer.vocab_size)
    return [_SKIPPED_MARK, *random.Random(1).choices(vocabulary, k=_SKIPPED_TOKENS)]


async def ask(port: int, message: bytes, reads: bool = True) -> str:
    """Send `message` on a new connection, and return the status once the reply is whole."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(message)
        if not reads:
            await asyncio.Future()
        status = (await reader.readline())[9:12].decode()
        while await reader.read(1 << 20):
            pass
        return status or "dropped"
    except ConnectionError:
        return "dropped"
    finally:
        writer.transport.abort()


async def keep_asking(port: int, load: Load, statuses: Counter[str]) -> None:
    while True:
        status = await ask(port, load.message(), load.reads)
        statuses[status] += 1
        if status != "200":
            await asyncio.sleep(1)  # as Retry-After says


async def probe(port: int, route: str, seconds: float) -> list[float]:
    """Return the times of small calls, one after another. One that fails takes for ever."""
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        status = "late"
        with suppress(TimeoutError):
            status = await asyncio.wait_for(ask(port, http(route, _PROBES[route])), 30)
        times.append(time.perf_counter() - start if status == "200" else float("inf"))
        await asyncio.sleep(random.uniform(0.05, 0.3))
    return times


async def measure(port: int, kind: list[Load], seconds: float) -> tuple[list[list[float]], Json]:
    """Return each probe's times under the load of `kind`, and how its own calls ended."""
    statuses = Counter[str]()
    heavy = [
        asyncio.create_task(keep_asking(port, load, statuses))
        for load in kind
        for _ in range(load.connections)
    ]
    times = await asyncio.gather(*(probe(port, route, seconds) for route in _PROBES))
    for task in heavy:
        task.cancel()
    await asyncio.gather(*heavy, return_exceptions=True)
    return times, dict(statuses)


def serve_skipping() -> None:
    """Run `retro`, but store zeros for the tokens of `deep_prompt` in place of computing."""
    run = ModelRunner.execute_model

    def skipping(runner: ModelRunner, step: ScheduledStep, *others: Any) -> StepOutput:
        if step.decoding or len(step.prefills) != 1:
            return run(runner, step, *others)
        (part,), cache = step.prefills, runner.cache
        if part.new or part.samples or part.end > _SKIPPED_TOKENS:
            return run(runner, step, *others)
        request, size = runner.batch.requests[part.batch_slot], cache.block_size
        if request.tokens[0] != _SKIPPED_MARK:
            return run(runner, step, *others)
        blocks = request.block_table[part.start // size : -(-part.end // size)]
        cache.keys_and_values[:, :, blocks] = cache.states[blocks] = 0
        return StepOutput(prompt_logprobs=[[]])

    with mock.patch.object(ModelRunner, "execute_model", skipping):
        runpy.run_module("retro", run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("db")
    parser.add_argument("--seconds", type=float, default=10, help="for each kind")
    parser.add_argument("--precision", choices=MEMORY_BOUND_MIB, default="32")
    parser.add_argument("--only", default="", help="a part of a kind's name")
    arguments = parser.parse_args()
    db, has_passed = Database.open(arguments.db), True
    kinds = {name: kind for name, kind in loads(db).items() if arguments.only in name}
    options = f"--db={arguments.db}", f"--precision={arguments.precision}"
    with serving(arguments.model, *options, program=__file__) as (url, _):
        port = urlsplit(url).port or 0
        idle = [statistics.median(times) for times in asyncio.run(measure(port, [], 3))[0]]
        allowed = [max(_LEAST_ALLOWED_SECONDS, _ALLOWED_FACTOR * seconds) for seconds in idle]
        print(f"Idle: completion {idle[0]:.3f} s, search {idle[1]:.3f} s")
        print(f"{'Median and worst seconds':28}{'Completion':>12}{'Search':>12}{'MiB':>7}  Ends")
        for name, kind in kinds.items():
            continues_deep_prompt = name in ("decoding after 60,000", "all at once")
            if name == "the end of 65,000" or (arguments.only and continues_deep_prompt):
                asyncio.run(ask(port, http("completions", {"prompt": deep_prompt(db)})))
            times, statuses = asyncio.run(measure(port, kind, arguments.seconds))
            # The server keeps the memory that it frees, so this is its peak.
            mib = int(metrics(url)["process_resident_memory_bytes"]) >> 20
            is_met = all(max(x) <= most for x, most in zip(times, allowed, strict=True))
            is_met &= mib <= MEMORY_BOUND_MIB[arguments.precision]
            is_met &= set(statuses) != {"400"}  # calls that are all refused show nothing
            has_passed &= is_met
            shown = "".join(f"{statistics.median(x):7.2f}{max(x):5.2f}" for x in times)
            print(f"{name:28}{shown}{mib:7}  {statuses}{'' if is_met else '  MISSED'}", flush=True)
            while any(metrics(url)[f"retro_{x}"] for x in ("running", "waiting")):
                time.sleep(0.1)
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:  # `main` starts this file as its server
        serve_skipping()
    else:
        main()

"""Timing entrants in alternation, since a shared machine's speed drifts."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

PEERS = ("nemo", "retro-pytorch")
PEER_BASELINES = {
    "To the faster peer": list(PEERS),
    "To it, tuned": [f"{peer}, tuned allocator" for peer in PEERS],
}
# What the `retro` commands set for themselves.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}

Entrants = dict[str, Callable[[], float]]


def output_of(command: list[str], tuned: bool = False) -> str:
    environment = os.environ | (TUNED_ALLOCATOR if tuned else {})
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def peer_entrants(venv: Path, task: str, precision: str, steps: int) -> Entrants:
    def entrant(peer: str, tuned: bool) -> Callable[[], float]:
        command = [
            str(venv / "bin/python"),
            str(Path(__file__).parent / "peers/run.py"),
            peer,
            task,
        ]
        command += [f"--dtype={'fp32' if precision == '32' else precision}", f"--steps={steps}"]
        return lambda: json.loads(output_of(command, tuned).splitlines()[-1])["tokens_per_second"]

    return {
        peer + ", tuned allocator" * tuned: entrant(peer, tuned)
        for peer in PEERS
        for tuned in (False, True)
    }


def compare(
    title: str, entrants: Entrants, rounds: int, baselines: Mapping[str, list[str]]
) -> None:
    """Print a table, with a column of ratios to the fastest of each list of `baselines`."""
    speeds: dict[str, list[float]] = {name: [] for name in entrants}
    for number in range(1, rounds + 1):
        for name, measure in entrants.items():
            speeds[name].append(measure())
            print(f"round {number}: {name}: {speeds[name][-1]:,.1f}", file=sys.stderr)
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    fastest = [max(medians[name] for name in names) for names in baselines.values()]
    print(f"| {title} | Tokens/s | Range | {' | '.join(baselines)} |")
    print("|---" * (3 + len(baselines)) + "|")
    for name, median in medians.items():
        spread = f"{min(speeds[name]):,.0f} to {max(speeds[name]):,.0f}"
        ratios = " | ".join(f"{median / speed:.2f}" for speed in fastest)
        print(f"| {name} | {median:,.0f} | {spread} | {ratios} |", flush=True)

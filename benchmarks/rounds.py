"""Running entrants in alternation, since a shared machine's speed drifts."""

import importlib
import inspect
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any
from unittest import mock

from results import Figures, Samples, add_round

# What the `retro` commands set for themselves.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}

Entrants = dict[str, Callable[[], Figures]]


def alternate(entrants: Entrants, rounds: int, once: Sequence[str] = ()) -> Samples:
    """The entrants named in `once` take part in the first round only."""
    samples: Samples = {}
    for number in range(1, rounds + 1):
        for name, measure in entrants.items():
            if number == 1 or name not in once:
                figures = measure()
                add_round(samples, name, figures)
                shown = ", ".join(f"{metric} {value:,.1f}" for metric, value in figures.items())
                print(f"round {number}: {name}: {shown}", file=sys.stderr)
    return samples


def run(
    command: Sequence[object], tuned: bool = False, variables: Mapping[str, str] = ON_THE_CPU
) -> subprocess.CompletedProcess[str]:
    """Run `command` with more environment `variables`. Its allocator may be `tuned`."""
    words = list(map(str, command))
    environment = {name: x for name, x in os.environ.items() if name not in TUNED_ALLOCATOR}
    environment |= dict(variables) | (TUNED_ALLOCATOR if tuned else {})
    done = subprocess.run(
        words, input="", capture_output=True, text=True, errors="replace", env=environment
    )
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done


def json_from(
    command: Sequence[object], tuned: bool = False, variables: Mapping[str, str] = ON_THE_CPU
) -> Any:
    """The last line that `command` prints."""
    return json.loads(run(command, tuned, variables).stdout.strip().splitlines()[-1])


def in_new_process(function: Callable[..., Any], *arguments: object, tuned: bool = False) -> Any:
    """Call a function of this folder. Values travel as JSON, and so paths as strings."""
    names = Path(inspect.getfile(function)).stem, function.__name__
    return json_from([sys.executable, __file__, *names, json.dumps(arguments, default=str)], tuned)


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


@contextmanager
def timed_calls(owner: object, method: str) -> Iterator[list[tuple[float, float]]]:
    """Yield a list that gains the start and the end of each call of a method."""
    spans, original = [], getattr(owner, method)

    @wraps(original)
    def timed(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = original(*arguments, **options)
        spans.append((start, time.perf_counter()))
        return result

    with mock.patch.object(owner, method, timed):
        yield spans


if __name__ == "__main__":
    module, name, values = sys.argv[1:]
    print(json.dumps(getattr(importlib.import_module(module), name)(*json.loads(values))))

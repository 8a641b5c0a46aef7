"""How `retro prepare` grows with the corpus, and how fast the database then opens and changes.

python benchmarks/scale.py FOLDER OUT [MEGABYTES...]
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from corpora import link, megabytes_in, sample
from results import Column, Figures, Samples, Table, add_round
from rounds import in_new_process, seconds_of

from retro import Database

SEARCHES, ADDITIONS, QUERY_CHARACTERS = 500, 5, 64
COLUMNS = [
    Column("Text, MB", "text"),
    Column("Million tokens", "tokens"),
    Column("On disk, MB", "disk"),
    Column("Prepare, s", "prepare"),
    Column("Peak memory, MB", "memory"),
    Column("Open, ms", "open"),
    Column("Search, ms", "search", ".2f"),
    Column("Add, ms", "add"),
    Column("Remove, ms", "remove"),
    Column("`retro db add`, s", "command", ".2f"),
]


def command(*arguments: object) -> tuple[float, float]:
    """Run a command, and return its seconds and its peak resident memory in MB."""
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "retro", *map(str, arguments)], stdout=sys.stderr
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"retro {arguments[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def use(path: str, queries: list[str], additions: list[str]) -> Figures:
    """Time opening a database once, and the median search, addition and removal."""

    def median(work: Callable[..., object], items: Iterable[object]) -> float:
        return 1e3 * statistics.median(seconds_of(work, item) for item in items)

    start = time.perf_counter()
    db = Database.open(path)
    figures = {"open": 1e3 * (time.perf_counter() - start), "tokens": db.info()["tokens"] / 1e6}
    added = {f"added-{number}": Path(file).read_text() for number, file in enumerate(additions)}
    return figures | {
        "search": median(db.search, queries),
        "add": median(db.add, ([item] for item in added.items())),
        "remove": median(db.remove, added),
    }


def measure(folder: Path, out: Path, megabytes: int) -> Figures:
    corpus, db = link(folder, sample(folder, megabytes), out / "text"), out / "db"
    seconds, memory = command("prepare", corpus, "--out", db)
    figures = {"prepare": seconds, "memory": memory}
    figures |= {"text": megabytes_in(corpus), "disk": megabytes_in(db)}
    rng, files = random.Random(0), sorted(filter(Path.is_file, corpus.rglob("*")))
    queries = []
    for file in rng.choices(files, k=SEARCHES):
        start = rng.randrange(len(text := file.read_text()))
        queries.append(text[start : start + QUERY_CHARACTERS])
    *additions, last = rng.sample(files, ADDITIONS + 1)
    figures |= in_new_process(use, db, queries, additions)
    (out / "new.txt").write_text(last.read_text())
    return figures | {"command": command("db", "add", db, out / "new.txt")[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("megabytes", type=int, nargs="*", default=[30, 300, 1000])
    arguments = parser.parse_args()
    samples: Samples = {}
    for megabytes in arguments.megabytes:
        figures = measure(arguments.folder, arguments.out / str(megabytes), megabytes)
        add_round(samples, f"{megabytes} MB", figures)
    print(Table("Sample", COLUMNS, samples).markdown())


if __name__ == "__main__":
    main()

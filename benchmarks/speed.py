"""Run retro and its peers on the CPU, in alternation and each in a process of its own.

It prints Markdown tables, in which a figure is the median over the rounds, with their range.
"""

import argparse
import importlib
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import torch
from bench import CPU, DATABASE, Bench
from llama_cpp_bench import PROGRAM, find_program
from plot import svg
from results import Table, read_results, write_section

from retro import Database
from retro.errors import RetroError, require
from retro.ops.hardware import best_precision

# The module of each says how it measures.
SECTIONS = {
    "peak": "peak",
    "kernels": "fused",  # transformers would import a kernels.py in place of its own package
    "training": "train",
    "decoding": "decode",
    "plain": "plain",
    "mixed": "mixed",
    "length": "length",
    "retrieval": "retrieval",
}
PLOTTED = ("training", "decoding", "plain")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--peers", type=Path, metavar="DIR", help="the environment that peers/setup.sh made")
    add("--llama-cpp", type=Path, metavar="DIR", help=f"holds {PROGRAM} (default: the PATH)")
    add("--precision", choices=["32", "bf16"], help="default: the faster here")
    add("--rounds", type=int, default=3, metavar="N", help="default: %(default)s")
    add(
        "--only",
        nargs="*",
        choices=SECTIONS,
        default=list(SECTIONS),
        metavar="SECTION",
        help=f"any of {', '.join(SECTIONS)}; or none, to print and plot what --json holds",
    )
    add("--db", type=Path, metavar="DIR", help="prepared with --vocab-size 8192 --chunk-size 64")
    add("--quickstart", type=Path, metavar="DIR", help="its model and database, for retrieval")
    add("--json", type=Path, metavar="FILE", help="keep the results, beside other sections' there")
    add("--plot", type=Path, metavar="FILE.svg", help=f"draw {', '.join(PLOTTED)}")
    return parser.parse_args()


def check(arguments: argparse.Namespace) -> None:
    """Find mistakes now, and not after minutes of measuring."""
    require(arguments.rounds >= 1, "--rounds must be at least 1")
    require(arguments.only or arguments.json, "--only names no section; give one, or --json")
    llama_cpp = find_program(arguments.llama_cpp)
    require(llama_cpp or not arguments.llama_cpp, f"{arguments.llama_cpp} has no {PROGRAM}")
    with_peers = {"training", "decoding", *(["plain"] if llama_cpp else [])}
    require(
        with_peers.isdisjoint(arguments.only)
        or (arguments.peers and (arguments.peers / "bin/python").exists()),
        "--peers must be an environment made by benchmarks/peers/setup.sh",
    )
    if arguments.db:
        db = Database.open(arguments.db)
        require(
            (db.tokenizer.vocab_size, db.chunk_size) == (DATABASE.vocab_size, DATABASE.chunk_size),
            f"--db needs {DATABASE.vocab_size} ids and chunks of {DATABASE.chunk_size}",
        )
    require(
        not arguments.quickstart or (arguments.quickstart / "retro").is_dir(),
        "--quickstart must be the --out of retro quickstart",
    )
    for path in filter(None, [arguments.json, arguments.plot]):
        require(path.parent.is_dir(), f"there is no folder {path.parent}")
    measured = {*arguments.only, *(read_results(arguments.json) if arguments.json else ())}
    require(
        not arguments.plot or measured.intersection(PLOTTED),
        f"--plot needs the results of one of {', '.join(PLOTTED)}",
    )


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = names[0] if names else os.uname().machine
    return f"{processor}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"


def show(tables: list[Table]) -> None:
    for table in tables:
        print(table.markdown(), end="\n\n", flush=True)


def draw(results: dict[str, list[Table]], path: Path) -> None:
    """The first column of each section's first table."""
    panels = {
        f"{table.title}: tokens per second": {
            name: row[table.columns[0].metric] for name, row in table.samples.items()
        }
        for table in (results[section][0] for section in PLOTTED if section in results)
    }
    path.write_text(svg(panels))


def measure(bench: Bench, sections: list[str], stored: Path) -> None:
    print(f"{machine()}.\n")
    for section in sections:
        start = time.perf_counter()
        tables = importlib.import_module(SECTIONS[section]).section(bench)
        print(f"{section} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
        write_section(stored, section, tables)
        show(tables)


def main() -> None:
    arguments = parse()
    check(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        stored = arguments.json or Path(scratch, "results.json")
        bench = Bench(
            scratch=Path(scratch),
            precision=arguments.precision or best_precision(CPU),
            rounds=arguments.rounds,
            peers=arguments.peers,
            llama_cpp=find_program(arguments.llama_cpp),
            given_db=arguments.db,
            quickstart=arguments.quickstart,
        )
        if arguments.only:
            measure(bench, arguments.only, stored)
        else:
            show([table for tables in read_results(stored).values() for table in tables])
        if arguments.plot:
            draw(read_results(stored), arguments.plot)


if __name__ == "__main__":
    try:
        main()
    except RetroError as error:
        sys.exit(f"speed.py: error: {error}")

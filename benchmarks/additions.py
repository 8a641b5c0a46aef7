"""Whether a small `Database.add` costs more after many others.

python benchmarks/additions.py
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

from retro.corpus.corpus import standard_library
from retro.retrieval.build.prepare import prepare

ADDITIONS, CHARACTERS = 1000, 2000
SHOWN = (10, 218, 990)


def main() -> None:
    documents = list(standard_library())
    text = "".join(document.text for document in documents[100:])
    with tempfile.TemporaryDirectory() as folder:
        database, seconds = prepare(documents[:100], Path(folder, "db")), []
        for number, start in zip(range(ADDITIONS), itertools.count(0, CHARACTERS), strict=False):
            began = time.perf_counter()
            database.add({f"addition {number}": text[start : start + CHARACTERS]})
            seconds.append(time.perf_counter() - began)
    for number in SHOWN:
        single, around = seconds[number - 1], statistics.median(seconds[number - 5 : number + 4])
        print(
            f"Addition {number}: {1e3 * single:.0f} ms, and those around it {1e3 * around:.0f} ms"
        )
    print(f"The slowest after the first: {1e3 * max(seconds[1:]):.0f} ms")


if __name__ == "__main__":
    main()

"""Building in steps, which ranks share and a second start does not repeat.

A step writes one file or folder under a temporary name, so it is done if its name exists.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import DTypeLike

from retro.progress import progress
from retro.storage import delete, replacing
from retro.store.arrays import Array, batches, join_arrays, map_array, save_array

Step = Callable[[Path], object]
T = TypeVar("T")
U = TypeVar("U")


def count_cores() -> int:
    """Count the cores that this process may run on."""
    return len(os.sched_getaffinity(0))


def in_threads(function: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """Map `function` over `items`, in order. An error drops the calls that have not begun."""
    if threads == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _missing(paths: Sequence[Path]) -> list[Path]:
    """Return those of `paths` that do not exist, and make the folders for them.

    They are not asked for by name, as NFS would remember the answer after another host made one.
    """
    found: set[Path] = set()
    for folder in {path.parent for path in paths}:
        folder.mkdir(parents=True, exist_ok=True)
        found.update(folder.iterdir())
    return [path for path in paths if path not in found]


@dataclass(frozen=True)
class BuildGroup:
    """Ranks that see the same disk. All of them make the same calls, which return together."""

    rank: int = 0
    size: int = 1
    threads: int = field(default_factory=count_cores)  # of each rank
    barrier: Callable[[], object] = lambda: None  # for all the others
    broadcast: Callable[[Any], Any] = lambda value: value  # gives all ranks the first one's

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def share(self, title: str, steps: Mapping[Path, Step], threads: int = 1) -> None:
        """Divide the unfinished `steps` among the ranks, which each run `threads` at a time."""
        assigned = list(steps)[self.rank :: self.size]
        left = _missing(assigned)

        def take(path: Path) -> None:
            with replacing(path) as partial_path:
                steps[path](partial_path)

        shown = {
            "total": len(assigned),
            "initial": len(assigned) - len(left),
            "disable": not self.is_leader,
        }
        for _ in progress(title, in_threads(take, left, threads), unit=" steps", **shown):
            pass
        self.barrier()

    def once(self, path: Path, step: Step) -> None:
        """Let the first rank write `path` with `step`, unless it exists."""
        self.share(f"Writing {path.name}", {path: step})

    def from_pieces(
        self,
        title: str,
        path: Path,
        pieces: Sequence[Callable[[], Array]],
        join: Callable[[Path, list[Path]], object],
        threads: int,
    ) -> None:
        """Share the work on `pieces`, and have the first rank `join` their files into `path`."""
        folder = path.with_name(f".{path.name}.pieces")

        def save(piece: Callable[[], Array], file: Path) -> None:
            save_array(file, piece())

        steps = {folder / f"{n}-of-{len(pieces)}": partial(save, x) for n, x in enumerate(pieces)}
        is_joined = not _missing([path])  # and its pieces are deleted
        self.share(title, {} if is_joined else dict(steps), threads)
        self.once(path, lambda joined: join(joined, list(steps)))
        if self.is_leader:
            delete(folder)

    def array(
        self,
        title: str,
        path: Path,
        compute: Callable[[slice], Array],
        shape: tuple[int, ...],
        dtype: DTypeLike,
        rows_per_step: int,
        threads: int,
    ) -> Array:
        """Write the array at `path` in steps, whose rows `compute` gives, and map it."""

        def piece(rows: slice) -> Array:
            return compute(rows).astype(dtype, copy=False)

        join = partial(join_arrays, dtype=dtype, row_shape=shape[1:])
        pieces = [partial(piece, rows) for rows in batches(shape[0], rows_per_step)]
        self.from_pieces(title, path, pieces, join, threads)
        return map_array(path)

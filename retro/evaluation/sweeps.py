"""The same model with fewer or more neighbours, and with parts of the database."""

from collections.abc import Callable
from typing import NamedTuple

from retro.config import RetroConfig
from retro.evaluation.scores import Reading
from retro.retrieval.neighbors import NeighborTable

NEIGHBOR_COUNTS = (1, 2, 4, 8, 10)
FRACTIONS = (1 / 64, 1 / 16, 1 / 4, 1 / 2)


class Point(NamedTuple):
    name: str  # of its losses
    setting: dict[str, float]
    reading: Reading


Sweeps = dict[str, list[Point]]


def plan_sweeps(
    config: RetroConfig, table: NeighborTable, search_part: Callable[[float], NeighborTable] | None
) -> Sweeps:
    """`search_part` gives the neighbours of `table`'s text in a fraction of the database."""
    own = config.num_neighbors

    def point(found: NeighborTable, count: int, **setting: float) -> Point:
        name = "retrieval" if found is table and count == own else str(setting)
        return Point(name, setting, Reading(found, "retrieval", count))

    counts = sorted({own, *(count for count in NEIGHBOR_COUNTS if count <= table.width)})
    sweeps = {"by_neighbors": [point(table, count, num_neighbors=count) for count in counts]}
    if search_part:
        # In a small database, several fractions are the same documents.
        parts = {x.source.num_tokens: x for x in (*map(search_part, FRACTIONS), table)}
        whole = max(1, table.source.num_tokens)
        sweeps["by_database"] = [
            point(part, own, fraction=tokens / whole, tokens=tokens)
            for tokens, part in parts.items()
        ]
    return sweeps


def readings_of(sweeps: Sweeps) -> dict[str, Reading]:
    return {point.name: point.reading for points in sweeps.values() for point in points}

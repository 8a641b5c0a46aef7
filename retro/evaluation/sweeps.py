"""The same model with fewer or more neighbours, and with fractions of the database."""

from collections.abc import Callable
from typing import NamedTuple

from retro.config import RetroConfig
from retro.evaluation.scores import Variant
from retro.retrieval.tables import RetrievalTable

_NEIGHBOR_COUNTS = (1, 2, 4, 8, 10)
_FRACTIONS = (1 / 64, 1 / 16, 1 / 4, 1 / 2)


class Point(NamedTuple):
    """One setting of a sweep, with the neighbours to score under it."""

    name: str  # of its losses
    setting: dict[str, float]
    variant: Variant


Sweeps = dict[str, list[Point]]


def plan_sweeps(
    config: RetroConfig,
    table: RetrievalTable,
    search_fraction: Callable[[float], RetrievalTable] | None,
) -> Sweeps:
    """Return the points of the sweeps over the number of neighbours and the database's size.

    `search_fraction` finds the neighbours of `table`'s text in a fraction of the database. Without
    it, the size is not varied.
    """
    usual_count = config.num_neighbors

    def point(found: RetrievalTable, count: int, **setting: float) -> Point:
        name = "retrieval" if found is table and count == usual_count else str(setting)
        return Point(name, setting, Variant(found, "retrieval", count))

    counts = sorted({usual_count, *(count for count in _NEIGHBOR_COUNTS if count <= table.width)})
    sweeps = {}
    if config.reads_neighbors:
        sweeps["by_neighbors"] = [point(table, count, num_neighbors=count) for count in counts]
    if search_fraction:
        # In a small database, several fractions are the same documents.
        by_size = {x.source.num_tokens: x for x in (*map(search_fraction, _FRACTIONS), table)}
        all_tokens = max(1, table.source.num_tokens)
        sweeps["by_database"] = [
            point(found, usual_count, fraction=tokens / all_tokens, tokens=tokens)
            for tokens, found in by_size.items()
        ]
    return sweeps


def variants_of(sweeps: Sweeps) -> dict[str, Variant]:
    """Return the neighbours to score for all the points, by their names."""
    return {point.name: point.variant for points in sweeps.values() for point in points}

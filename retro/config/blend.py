"""The key `data.blend`: corpora with their weights, and the names and shares that follow."""

import glob
import math
import numbers
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import PurePath
from typing import Any

from retro.errors import RetroError, require, require_known
from retro.terminal import escaped_line

LONGEST_PERIOD = 1_000_000  # sequences, after which the order of the corpora repeats
_EXAMPLE = "[{data:wiki,weight:70},{data:code,weight:30}]"


@dataclass(frozen=True)
class BlendEntry:
    """One corpus of a blend."""

    paths: tuple[str, ...]
    weight: float

    def __str__(self) -> str:
        return "+".join(self.paths)

    def to_dict(self) -> dict[str, Any]:
        """Return the entry as users write it."""
        data = self.paths[0] if len(self.paths) == 1 else list(self.paths)
        return {"data": data, "weight": self.weight}


def checked_blend(given: object) -> tuple[BlendEntry, ...]:
    """Return the entries of `data.blend`, without looking at the disk."""
    if not (isinstance(given, list | tuple) and given):
        raise RetroError(f"data.blend is {given!r}; it must be null, or a list such as {_EXAMPLE}")
    entries = tuple(_checked_entry(x, f"data.blend[{n}]") for n, x in enumerate(given))
    for entry, share in zip(entries, _exact_shares(entries), strict=True):
        require(
            share * LONGEST_PERIOD >= 1,
            f"data.blend gives {entry} less than one sequence in {LONGEST_PERIOD:,}; raise its "
            "weight, or leave it out",
        )
    return entries


def _checked_entry(given: object, key: str) -> BlendEntry:
    if isinstance(given, BlendEntry):
        given = given.to_dict()
    if not isinstance(given, Mapping):
        raise RetroError(f"{key} is {given!r}; give each corpus with its weight, as in {_EXAMPLE}")
    require_known(given, ("data", "weight"), f"{key}.")
    for name in ("data", "weight"):
        require(name in given, f"{key} has no {name}; give both keys, as in {_EXAMPLE}")
    data, weight = given["data"], given["weight"]
    paths = data if isinstance(data, list | tuple) else [data]
    require(
        paths and all(isinstance(x, str | os.PathLike) and x != "" for x in paths),
        f"{key}.data is {data!r:.80}; it must be a path or a list of paths, in quotes if one looks "
        "like a number",
    )
    is_number = isinstance(weight, numbers.Real) and not isinstance(weight, bool)
    require(
        is_number and 0 < weight < math.inf,
        f"{key}.weight is {weight!r}; give a number above 0, or leave the corpus out",
    )
    number = int(weight) if isinstance(weight, numbers.Integral) else float(weight)
    return BlendEntry(tuple(map(os.fsdecode, paths)), number)


def _exact_shares(entries: Sequence[BlendEntry]) -> list[Fraction]:
    weights = [Fraction(str(entry.weight)) for entry in entries]  # so that 0.7 is seven tenths
    total = sum(weights)
    return [weight / total for weight in weights]


def quotas_of(entries: Sequence[BlendEntry]) -> tuple[int, ...]:
    """Return the smallest whole numbers in the ratio of the weights, as (7, 2, 1) for 70, 20, 10.

    If they would add up to more than `LONGEST_PERIOD`, the shares are rounded to that many parts.
    """
    shares = _exact_shares(entries)
    period = min(math.lcm(*(share.denominator for share in shares)), LONGEST_PERIOD)
    quotas = [math.floor(share * period) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda n: quotas[n] - shares[n] * period)
    for number in by_remainder[: period - sum(quotas)]:
        quotas[number] += 1
    divisor = math.gcd(*quotas)
    return tuple(quota // divisor for quota in quotas)


def shares_of(entries: Sequence[BlendEntry]) -> list[float]:
    """Return each corpus's share of the sequences."""
    quotas = quotas_of(entries)
    period = sum(quotas)
    return [quota / period for quota in quotas]


def names_of(entries: Sequence[BlendEntry]) -> list[str]:
    """Return a distinct name for each corpus: the end of its path, or all of it if need be."""
    short = [_shown("+".join(map(_ending, entry.paths))) for entry in entries]
    names = _replacing_repeats(short, [_shown(str(entry)) for entry in entries])
    if len(set(names)) < len(names):  # as they differ only in characters that cannot be shown
        return [f"{name}#{number}" for number, name in enumerate(names)]
    return names


def _replacing_repeats(names: list[str], others: list[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else other for name, other in zip(names, others, strict=True)]


def _ending(path: str) -> str:
    """Return the name of a file or a folder, or a pattern with the folder that it is in."""
    parts = PurePath(path).parts
    first_pattern = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    return str(PurePath(*parts[max(0, first_pattern - 1) :]))


def _shown(name: str) -> str:
    return escaped_line(name.encode(errors="replace").decode())

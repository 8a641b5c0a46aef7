"""The part of a full tensor that one rank holds."""

import math
from typing import NamedTuple

from torch import Tensor

from retro.parallel.sharding import Sharding, local, rows_of


class Region(NamedTuple):
    """Some `values` of a full tensor, and the index at which they start in each dimension."""

    values: Tensor
    starts: list[int]

    @classmethod
    def of(cls, shard: Tensor, sharding: Sharding | None) -> "Region":
        """Return a view of what this rank stores of `shard`, without any padding."""
        values, starts, ends = local(shard), [0] * shard.ndim, list(shard.shape)
        if not shard.ndim:
            return cls(values, starts)
        if sharding:
            starts[sharding.dim] = sharding.start
            ends[sharding.dim] = sharding.start + sharding.unpadded_size
        starts[0] += rows_of(shard).start
        unpadded = (slice(max(0, end - start)) for start, end in zip(starts, ends, strict=True))
        return cls(values[tuple(unpadded)], starts)

    @property
    def ends(self) -> list[int]:
        return [start + size for start, size in zip(self.starts, self.values.shape, strict=True)]

    def copy_from(self, other: "Region") -> int:
        """Copy the values where the two regions overlap, and return how many those are."""
        lows = list(map(max, self.starts, other.starts))
        highs = list(map(min, self.ends, other.ends))
        sizes = [max(0, high - low) for low, high in zip(lows, highs, strict=True)]
        if all(sizes):
            self._part(lows, sizes).copy_(other._part(lows, sizes))
        return math.prod(sizes)

    def _part(self, starts: list[int], sizes: list[int]) -> Tensor:
        part = self.values
        for dim, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            part = part.narrow(dim, start - self.starts[dim], size)
        return part

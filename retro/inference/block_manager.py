"""The paged cache's blocks: which are free, which hold a prefix, and which each sequence has."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockManager:
    """A full block has a key for all that it depends on. A free one keeps it until evicted.

    On a CPU, a block takes memory only once it is written. So old prefixes may fill no more than
    requests have ever held at once, plus the blocks `always_kept`.
    """

    def __init__(self, blocks: int, always_kept: int) -> None:
        self._num_blocks, self._always_kept, self._peak_used = blocks, always_kept, 0
        self._ref_counts: list[int] = []  # for each block that has ever been lent
        self._free_uncached: list[int] = []
        self._free_cached: OrderedDict[int, None] = (
            OrderedDict()
        )  # free and keyed, longest unused first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        return (
            self._num_blocks
            - len(self._ref_counts)
            + len(self._free_uncached)
            + len(self._free_cached)
        )

    def get_computed_blocks(self, block_hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the leading `keys`, as far as all are there."""
        found = []
        for block_hash in block_hashes:
            if block_hash not in self._block_by_hash:
                break
            found.append(self._block_by_hash[block_hash])
        return found

    def allocate(self, count: int, shared: Iterable[int] = (), spare: int = 0) -> list[int] | None:
        """The `shared` blocks and `count` more, if that leaves `spare` ones free."""
        blocks = list(shared)
        if (
            count + spare + sum(block in self._free_cached for block in blocks)
            > self.num_free_blocks
        ):
            return None
        for block in blocks:
            self._free_cached.pop(block, None)
        self._peak_used = max(self._peak_used, self._num_blocks - self.num_free_blocks + count)
        blocks += [self._take() for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def cache_block(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash], self._hash_by_block[block] = block, block_hash

    def free(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix is evicted from its end
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_by_block:
                self._free_cached[block] = None
            else:
                self._free_uncached.append(block)

    def reset_prefix_cache(self) -> None:
        """Share nothing that has been computed so far."""
        self._free_uncached += self._free_cached
        for table in (self._free_cached, self._block_by_hash, self._hash_by_block):
            table.clear()

    def _take(self) -> int:
        if self._free_uncached:
            return self._free_uncached.pop()
        if len(self._ref_counts) < min(self._num_blocks, 2 * self._peak_used + self._always_kept):
            self._ref_counts.append(0)
            return len(self._ref_counts) - 1
        block, _ = self._free_cached.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block

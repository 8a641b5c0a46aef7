"""Allocating the paged cache's blocks, with prefix caching.

This is only the bookkeeping. A block is an index into the tensors of the runner's `PagedCache`.
"""

from collections import OrderedDict
from collections.abc import Iterable


class BlockManager:
    """A pool of reference-counted blocks.

    A full block is cached under a hash of all that it depends on, so that requests with the same
    prefix can share it. It stays cached after it is freed, until it is evicted for other tokens.

    On a CPU, a block takes memory only once it is written. So eviction starts before the pool is
    used up: once twice the most blocks ever in use have been written, plus `always_cached`.
    """

    def __init__(self, num_blocks: int, always_cached: int) -> None:
        self._num_blocks = num_blocks
        self._always_cached = always_cached
        self._peak_used = 0
        self._ref_counts: list[int] = []  # of the blocks that have ever been allocated
        self._free_uncached: list[int] = []
        self._free_cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        """The number of blocks that no request holds, cached or not."""
        never_used = self._num_blocks - len(self._ref_counts)
        return never_used + len(self._free_uncached) + len(self._free_cached)

    def get_computed_blocks(self, block_hashes: Iterable[bytes]) -> list[int]:
        """Return the cached blocks of the longest prefix of `block_hashes`."""
        blocks = []
        for block_hash in block_hashes:
            if block_hash not in self._block_by_hash:
                break
            blocks.append(self._block_by_hash[block_hash])
        return blocks

    def allocate(
        self, num_new: int, cached: Iterable[int] = (), keep_free: int = 0
    ) -> list[int] | None:
        """Take a reference to the `cached` blocks and `num_new` more, and return them in order.

        If fewer than `keep_free` blocks would stay free, take nothing and return None.
        """
        blocks = list(cached)
        revived = [block for block in blocks if block in self._free_cached]
        if len(revived) + num_new + keep_free > self.num_free_blocks:
            return None
        for block in revived:
            del self._free_cached[block]
        self._peak_used = max(self._peak_used, self._num_blocks - self.num_free_blocks + num_new)
        blocks += [self._pop_free_block() for _ in range(num_new)]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def cache_block(self, block: int, block_hash: bytes) -> None:
        """Add a full block to the prefix cache, unless another has the same hash."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash

    def free(self, blocks: list[int]) -> None:
        """Drop one reference to each of `blocks`."""
        for block in reversed(blocks):  # so that a prefix is evicted from its end
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_by_block:
                self._free_cached[block] = None
            else:
                self._free_uncached.append(block)

    def reset_prefix_cache(self) -> None:
        """Drop every hash, so that nothing computed so far is shared with a later request."""
        self._free_uncached += self._free_cached
        self._free_cached.clear()
        self._block_by_hash.clear()
        self._hash_by_block.clear()

    def _pop_free_block(self) -> int:
        """Take an uncached block, or else one that was never used, or else evict a cached one."""
        if self._free_uncached:
            return self._free_uncached.pop()
        if len(self._ref_counts) < min(self._num_blocks, 2 * self._peak_used + self._always_cached):
            self._ref_counts.append(0)
            return len(self._ref_counts) - 1
        block, _ = self._free_cached.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block

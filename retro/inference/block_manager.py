"""The paged cache's blocks: which are free, which hold a prefix, and which each sequence has."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockManager:
    """A full block has a key for all that it depends on. A free one keeps it until evicted.

    On a CPU, a block takes memory only once it is written. So old prefixes may fill no more than
    requests have ever held at once, plus the blocks `always_kept`.
    """

    def __init__(self, blocks: int, always_kept: int) -> None:
        self._count, self._always_kept, self._most_held = blocks, always_kept, 0
        self._users: list[int] = []  # for each block that has ever been lent
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # free and keyed, longest unused first
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self._count - len(self._users) + len(self._blank) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the leading `keys`, as far as all are there."""
        found = []
        for key in keys:
            if key not in self._blocks:
                break
            found.append(self._blocks[key])
        return found

    def lend(self, count: int, shared: Iterable[int] = (), spare: int = 0) -> list[int] | None:
        """The `shared` blocks and `count` more, if that leaves `spare` ones free."""
        blocks = list(shared)
        if count + spare + sum(block in self._idle for block in blocks) > self.free:
            return None
        for block in blocks:
            self._idle.pop(block, None)
        self._most_held = max(self._most_held, self._count - self.free + count)
        blocks += [self._take() for _ in range(count)]
        for block in blocks:
            self._users[block] += 1
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._blocks:
            self._blocks[key], self._keys[block] = block, key

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix is evicted from its end
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def forget(self) -> None:
        """Share nothing that has been computed so far."""
        self._blank += self._idle
        for table in (self._idle, self._blocks, self._keys):
            table.clear()

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        if len(self._users) < min(self._count, 2 * self._most_held + self._always_kept):
            self._users.append(0)
            return len(self._users) - 1
        block, _ = self._idle.popitem(last=False)
        del self._blocks[self._keys.pop(block)]
        return block

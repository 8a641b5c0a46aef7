"""The paged cache's blocks: which are free, which hold a prefix, and which each sequence has."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from retro.attention.paged_neighbors import chunks_read
from retro.config import RetroConfig
from retro.inference.request import Request
from retro.inference.step_batch import ScheduledRequest
from retro.retrieval.prompts import neighbor_ids
from retro.store.arrays import Array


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


@dataclass(eq=False)
class SequenceState:
    """Pre-emption drops a seat. The request keeps its tokens, sources and random state."""

    request: Request
    config: RetroConfig
    block_size: int
    lane: int = -1
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # positions, including those of the step that is being planned
    _chunk_in_lane: int | None = None
    _latest_ids: tuple[range, Array] | None = None

    @property
    def pending(self) -> int:
        return len(self.request.tokens) - self.computed

    @property
    def missing_blocks(self) -> int:
        return -(-len(self.request.tokens) // self.block_size) - len(self.blocks)

    def reusable_keys(self) -> Iterator[bytes]:
        """Of the blocks before the first position whose logits are wanted."""
        request = self.request
        is_scoring = request.scored < len(request.prompt.tokens) - 1
        end = request.scored if is_scoring else len(request.tokens) - 1
        return map(self.key, range(end // self.block_size))

    def key(self, block: int) -> bytes:
        """A digest of the tokens up to the block's end, and of the neighbours that they read."""
        request, size = self.request, self.config.chunk_size
        keys = request.block_keys
        while len(keys) <= block:
            start = len(keys) * self.block_size
            end = start + self.block_size
            digest = hashlib.sha256(keys[-1] if keys else bytes([request.prompt.reads]))
            digest.update(request.tokens[start:end])
            if request.prompt.reads:
                digest.update(self._neighbor_ids(range(start // size, end // size)).tobytes())
            keys.append(digest.digest())
        return keys[block]

    def piece_from(self, start: int) -> ScheduledRequest:
        """Return the piece that computes the positions from `start` up to `computed`."""
        request, end = self.request, self.computed
        prompt_length = len(request.prompt.tokens)
        chunks = chunks_read(start, end, self.config.chunk_size)
        new = [n >= 0 and n != self._chunk_in_lane and bool(request.sources[n]) for n in chunks]
        self._chunk_in_lane = chunks[-1]
        return ScheduledRequest(
            tokens=request.tokens[:end],
            start=start,
            blocks=self.blocks,
            lane=self.lane,
            neighbor_ids=self._neighbor_ids(chunks) if request.prompt.reads else None,
            new_neighbors=new,
            targets=request.tokens[request.scored + 1 : min(end + 1, prompt_length)],
            first_scored=request.scored,
            params=request.params,
            prompt_length=prompt_length,
            random_state=request.random_state
            if not self.pending and end < request.max_length
            else None,
        )

    def _neighbor_ids(self, chunks: range) -> Array:
        if self._latest_ids is None or self._latest_ids[0] != chunks:
            passages = [self.request.sources[n] if n >= 0 else [] for n in chunks]
            self._latest_ids = chunks, neighbor_ids(self.config, passages)
        return self._latest_ids[1]

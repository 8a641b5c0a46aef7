"""A running request's place in the cache."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from retro.attention.paged_neighbors import chunks_read
from retro.config import RetroConfig
from retro.data.arrays import Array
from retro.inference.sequence import Request
from retro.inference.step import Piece
from retro.retrieval.prompts import neighbor_ids


@dataclass(eq=False)
class Seat:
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

    def piece_from(self, start: int) -> Piece:
        """Return the piece that computes the positions from `start` up to `computed`."""
        request, end = self.request, self.computed
        prompt_length = len(request.prompt.tokens)
        chunks = chunks_read(start, end, self.config.chunk_size)
        new = [n >= 0 and n != self._chunk_in_lane and bool(request.sources[n]) for n in chunks]
        self._chunk_in_lane = chunks[-1]
        return Piece(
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

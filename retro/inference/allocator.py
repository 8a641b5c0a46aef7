"""Lending the cache's blocks and lanes to sequences."""

from retro.inference.sequence import Sequence


class Allocator:
    """A sequence gets all the blocks that it could need when it starts, so it always finishes."""

    def __init__(self, blocks: int, block_size: int, lanes: int) -> None:
        self.block_size = block_size
        self.free_blocks = list(range(blocks))
        self.free_lanes = list(range(lanes))

    def admit(self, sequence: Sequence) -> bool:
        """Give `sequence` its room, if there is enough."""
        needed = -(-sequence.max_length // self.block_size)
        if not self.free_lanes or needed > len(self.free_blocks):
            return False
        sequence.lane = self.free_lanes.pop()
        sequence.blocks = [self.free_blocks.pop() for _ in range(needed)]
        return True

    def release(self, sequence: Sequence) -> None:
        self.free_lanes.append(sequence.lane)
        self.free_blocks += sequence.blocks
        sequence.lane, sequence.blocks = -1, []

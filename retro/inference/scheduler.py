"""Choosing what each step computes."""

import heapq
from collections import deque
from itertools import islice

from retro.config import RetroConfig
from retro.config.serving import Capacity
from retro.inference.allocator import Allocator
from retro.inference.seat import Seat
from retro.inference.sequence import Request
from retro.inference.step import Piece

_ALWAYS_KEPT_TOKENS = 4096  # of prefixes, however small the requests are


class Scheduler:
    """First come, first served. When blocks run out, the latest request gives its own up.

    Any request fits the cache alone, so the earliest always advances.
    """

    def __init__(self, config: RetroConfig, capacity: Capacity) -> None:
        self._config, self._capacity = config, capacity
        self.allocator = Allocator(capacity.blocks, _ALWAYS_KEPT_TOKENS // capacity.block_size)
        self.waiting: deque[Request] = deque()
        self.running: list[Seat] = []
        self.preemptions = self.reused_tokens = 0
        self._lanes = list(range(capacity.max_batch_size))  # a heap, so those in use stay together

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def next_in_line(self) -> list[Request]:
        """The waiting requests that the next step could admit, once they have their sources."""
        line, tokens = [], 0
        for request in islice(self.waiting, len(self._lanes)):
            tokens += len(request.tokens)
            if tokens > self._capacity.cache_tokens:
                break
            line.append(request)
        return line

    def plan(self) -> list[tuple[Request, Piece]]:
        """A token for every request that is decoding, and pieces of prompts up to the budget."""
        preemptions = self.preemptions
        self._make_room()
        has_room = self.preemptions == preemptions
        budget = self._capacity.prefill_tokens
        planned: list[tuple[Request, Piece]] = []
        while len(planned) < len(self.running) or (has_room and budget and self._admit()):
            seat = self.running[len(planned)]
            count = 1 if seat.pending == 1 else min(seat.pending, budget)
            budget -= count if seat.pending > 1 else 0
            planned.append((seat.request, self._advance(seat, count)))
        return sorted(planned, key=lambda entry: entry[1].lane)

    def drop_finished(self) -> None:
        for seat in [seat for seat in self.running if seat.request.is_finished]:
            self._release(seat)

    def drop_cancelled(self) -> None:
        self.drop_finished()
        self.waiting = deque(request for request in self.waiting if not request.is_finished)

    def start_over(self) -> None:
        """After a step that did not complete, nothing in the cache can be trusted."""
        while self.running:
            self._preempt_latest()
        self.allocator.forget()

    def _make_room(self) -> None:
        number = 0
        while number < len(self.running):
            seat = self.running[number]
            missing = seat.missing_blocks
            if (blocks := self.allocator.lend(missing) if missing else []) is None:
                self._preempt_latest()
            else:
                seat.blocks += blocks
                number += 1

    def _admit(self) -> bool:
        if not (self.waiting and self._lanes):
            return False
        request = self.waiting[0]
        if len(request.sources) < len(request.tokens) // self._config.chunk_size:
            return False
        seat = Seat(request, self._config, self._capacity.block_size)
        shared = self.allocator.find(seat.reusable_keys())
        # Without a spare block for each of the others, it would soon be pre-empted.
        blocks = self.allocator.lend(seat.missing_blocks - len(shared), shared, len(self.running))
        if blocks is None:
            return False
        seat.blocks, seat.lane = blocks, heapq.heappop(self._lanes)
        seat.computed = len(shared) * seat.block_size
        self.reused_tokens += seat.computed
        self.waiting.popleft()
        self.running.append(seat)
        return True

    def _advance(self, seat: Seat, count: int) -> Piece:
        """The blocks that this fills are published at once, for others in the same step."""
        piece = seat.advance(count)
        for block in range(piece.start // seat.block_size, seat.computed // seat.block_size):
            self.allocator.publish(seat.blocks[block], seat.key(block))
        return piece

    def _preempt_latest(self) -> None:
        self.preemptions += 1
        self.waiting.appendleft(self.running[-1].request)
        self._release(self.running[-1])

    def _release(self, seat: Seat) -> None:
        self.running.remove(seat)
        self.allocator.release(seat.blocks)
        heapq.heappush(self._lanes, seat.lane)

"""Choosing what each step computes."""

import bisect
import heapq
import itertools
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from retro.config import RetroConfig
from retro.config.serving import EngineConfig
from retro.inference.block_manager import BlockManager
from retro.inference.request import Request, SequenceState
from retro.inference.step_batch import ScheduledRequest

_KEY_READING_COST = 4  # fetching a piece's keys takes as long as scoring them for so many queries
_KEYS_PER_HIDDEN_UNIT = 6  # at so many keys, a token's attention costs as much as its matmuls
_FEWEST_KEYS = 2048
_CPU_PRODUCTS = 2**35  # of tokens and weights in a step: a few tenths of a second on two cores
_FEWEST_CPU_TOKENS = 64

_ALWAYS_KEPT_TOKENS = 4096  # of prefixes, however small the requests are
_NEW_TOKEN_WEIGHT = 8  # a new token holds a seat for a step, which does many of a prompt's
_MUCH_SMALLER = 5  # size classes
_ASSURED_BLOCKS = 1 / 16  # of the cache, which a size class can take from larger ones


def default_prefill_tokens(model: torch.nn.Module) -> int:
    """Return as many prompt tokens as keep a step of `model` short on its device."""
    most, weights = EngineConfig.prefill_tokens, list(model.parameters())
    assert most is not None
    if not weights[0].is_cpu and torch.cuda.is_available():
        return most
    fitting = _CPU_PRODUCTS // sum(weight.numel() for weight in weights)
    return min(most, max(_FEWEST_CPU_TOKENS, 16 * round(fitting / 16)))


@dataclass
class Budget:
    """Prompt tokens, and attention scores, of which a token needs one for each before it."""

    tokens: int
    scores: int

    @classmethod
    def for_step(cls, config: RetroConfig, cache_tokens: int, prefill_tokens: int) -> Self:
        """Return a budget that lets a full cache of requests decode, unless they share blocks."""
        keys = max(_FEWEST_KEYS, _KEYS_PER_HIDDEN_UNIT * config.hidden_size)
        return cls(
            prefill_tokens, max(prefill_tokens * keys, (1 + _KEY_READING_COST) * cache_tokens)
        )

    def split_off(self, shares: int) -> "Budget":
        """Move one of so many equal `shares` into a budget of its own."""
        share = Budget(-(-self.tokens // shares), -(-self.scores // shares))
        self.tokens -= share.tokens
        self.scores -= share.scores
        return share

    def take_back(self, share: "Budget") -> None:
        self.tokens += share.tokens
        self.scores += share.scores

    def spend(self, computed: int, pending: int, *, is_new_piece: bool, may_overdraw: bool) -> int:
        """Pay for as many as possible of the `pending` tokens after `computed`, and count them.

        With `may_overdraw`, any scores that are left buy one token, however deep it lies.
        """
        is_decoding = pending == 1
        wanted = 1 if is_decoding else min(pending, self.tokens)
        if wanted <= 0 or self.scores <= 0:
            return 0
        keys, reading = computed + wanted, _KEY_READING_COST * is_new_piece
        count = min(wanted, max(self.scores // keys - reading, int(may_overdraw)))
        if count:
            self.tokens -= 0 if is_decoding else count
            self.scores -= (count + reading) * keys
        return count


def size_class(prompt_tokens: int, new_tokens: int) -> int:
    """Return the class of a call with these totals. Each class is twice the work of the last."""
    return (prompt_tokens + _NEW_TOKEN_WEIGHT * new_tokens).bit_length()


class Scheduler:
    """Shares seats, blocks and each step's work equally among size classes of calls.

    Callers cannot be told apart, but their calls can: however many large ones there are, a small
    one joins the next step. Within a class, the first to come is served first. What one class
    leaves goes to the others.
    """

    def __init__(self, config: RetroConfig, capacity: EngineConfig, prefill_tokens: int) -> None:
        self._config, self._capacity, self.prefill_tokens = config, capacity, prefill_tokens
        self.allocator = BlockManager(capacity.blocks, _ALWAYS_KEPT_TOKENS // capacity.block_size)
        self._assured_blocks = max(2, int(_ASSURED_BLOCKS * capacity.blocks))
        self.running: list[SequenceState] = []
        self.preemptions = self.reused_tokens = 0
        self._queues: dict[float, deque[Request]] = {}  # by size class; none is empty
        self._lanes = list(range(capacity.max_batch_size))  # a heap, so those in use stay together
        self._arrivals = itertools.count()
        self._short_of_blocks: Request | None = None  # the earliest that waits for them
        self._starts: dict[
            SequenceState, int
        ] = {}  # of the pieces of the step that is being planned
        self._has_room, self._was_brief = True, False

    @property
    def is_idle(self) -> bool:
        return not (self._queues or self.running)

    @property
    def num_waiting(self) -> int:
        return sum(map(len, list(self._queues.values())))

    def add(self, requests: Sequence[Request]) -> None:
        """Queue the requests of one call."""
        given = sum(len(request.tokens) for request in requests)
        size = size_class(given, sum(request.max_length for request in requests) - given)
        for request in requests:
            request.size_class, request.arrival = size, next(self._arrivals)
            self._queue_for(request).append(request)

    def next_in_line(self) -> list[list[Request]]:
        """Return each class's requests that the next step could admit, once they have sources."""
        seats = max(len(self._lanes), self._assured_seats())
        lines = []
        for queue in self._queues.values():
            line = list(itertools.islice(queue, seats))
            totals = itertools.accumulate(len(request.tokens) for request in line)
            lines.append(line[: sum(total <= self._capacity.cache_tokens for total in totals)])
        return lines

    def plan(self) -> list[tuple[Request, ScheduledRequest]]:
        """Return a token of each decoding request and pieces of prompts, up to the budget."""
        self._starts, preemptions = {}, self.preemptions
        self._make_room()
        self._has_room = self.preemptions == preemptions
        budget = Budget.for_step(self._config, self._capacity.cache_tokens, self.prefill_tokens)
        classes = self._classes()
        # The smaller come first, so a request that they pre-empt has no piece yet.
        may_be_brief, self._was_brief = not self._was_brief, False
        for served, size in enumerate(classes):
            # Never twice in a row, or a stream of small calls would stop all large prompts.
            if may_be_brief and self._ends_a_much_smaller_prompt(size):
                budget.tokens, self._was_brief = 0, True
            share = budget.split_off(len(classes) - served)
            self._serve(size, share, max(1, self._capacity.max_batch_size // len(classes)))
            budget.take_back(share)
        if len(classes) > 1:
            for size in classes:
                self._serve(size, budget, None)
        seats = sorted(self._starts, key=lambda seat: seat.lane)
        starts, self._starts = self._starts, {}
        return [(seat.request, seat.piece_from(starts[seat])) for seat in seats]

    def dequeue(self, request: Request) -> None:
        queue = self._queues[request.size_class]
        queue.remove(request)
        if not queue:
            del self._queues[request.size_class]
        if request is self._short_of_blocks:
            self._short_of_blocks = None

    def drop_finished(self) -> None:
        for seat in [seat for seat in self.running if seat.request.is_finished]:
            self._release(seat)

    def drop_cancelled(self) -> None:
        self.drop_finished()
        kept = {size: deque(x for x in q if not x.is_finished) for size, q in self._queues.items()}
        self._queues = {size: queue for size, queue in kept.items() if queue}
        if self._short_of_blocks and self._short_of_blocks.is_finished:
            self._short_of_blocks = None

    def start_over(self) -> None:
        """Empty the cache, in which nothing can be trusted after a step that did not complete."""
        while self.running:
            self._preempt(self.running[-1])
        self.allocator.forget()

    def _queue_for(self, request: Request) -> deque[Request]:
        """Return its class's queue. A text that may wait long for blocks is half a class larger."""
        if len(request.tokens) > self._assured_blocks * self._capacity.block_size:
            request.size_class = int(request.size_class) + 0.5
        return self._queues.setdefault(request.size_class, deque())

    def _classes(self) -> list[float]:
        return sorted({*self._queues, *(seat.request.size_class for seat in self.running)})

    def _seats_of(self, size: float) -> list[SequenceState]:
        return [seat for seat in self.running if seat.request.size_class == size]

    def _assured_seats(self) -> int:
        """Return how many seats a class can take from much larger ones: half of its share."""
        return max(1, self._capacity.max_batch_size // (2 * max(1, len(self._classes()))))

    def _ends_a_much_smaller_prompt(self, size: float) -> bool:
        """Return whether the step so far gives a first token to a call far below class `size`."""
        return any(
            seat.request.size_class + _MUCH_SMALLER <= size
            and seat.computed == len(seat.request.prompt.tokens)
            for seat in self._starts
        )

    def _make_room(self) -> None:
        """Lend the blocks that new tokens need. The largest class's latest gives its own up."""
        for seat in list(self.running):
            while seat.missing_blocks and seat in self.running:
                if (blocks := self.allocator.lend(seat.missing_blocks)) is None:
                    self._preempt(_last_of(self.running))
                else:
                    seat.blocks += blocks

    def _serve(self, size: float, budget: Budget, fair_seats: int | None) -> None:
        """Spend `budget` on one class: its fair share, or with no `fair_seats` what others left."""
        seats, is_share = self._seats_of(size), fair_seats is not None
        for seat in seats:
            self._advance(seat, budget, may_overdraw=is_share and seat is seats[0])
        while (
            budget.tokens > 0
            and (fair_seats is None or len(seats) < fair_seats)
            and not any(seat.pending for seat in seats)  # whose blocks the next may want to share
            and (admitted := self._admit(size, seats, may_preempt=is_share))
        ):
            self._advance(admitted, budget, may_overdraw=is_share and not seats)
            seats.append(admitted)

    def _advance(self, seat: SequenceState, budget: Budget, may_overdraw: bool) -> None:
        """Extend a seat's piece. Blocks that it fills are published for others in the same step."""
        start, is_new = seat.computed, seat not in self._starts
        if count := budget.spend(
            start, seat.pending, is_new_piece=is_new, may_overdraw=may_overdraw
        ):
            self._starts.setdefault(seat, start)
            seat.computed += count
            for block in range(start // seat.block_size, seat.computed // seat.block_size):
                self.allocator.publish(seat.blocks[block], seat.key(block))

    def _admit(
        self, size: float, peers: list[SequenceState], may_preempt: bool
    ) -> SequenceState | None:
        """SequenceState the first of a class's queue beside its `peers`, if there is room."""
        if size not in self._queues or not (request := self._queues[size][0]).has_sources:
            return None
        seat = SequenceState(request, self._config, self._capacity.block_size)
        held = seat.missing_blocks + sum(len(peer.blocks) for peer in peers)
        is_assured = held <= self._assured_blocks
        earlier = self._short_of_blocks
        is_its_turn = self._has_room and (earlier is None or request.arrival <= earlier.arrival)
        if not (is_assured or is_its_turn):
            return None
        if not self._lanes and not (may_preempt and self._free_a_seat(size, len(peers))):
            return None
        while not self._lend_blocks(seat):
            larger = [x for x in self.running if x.request.size_class > size]
            if not (may_preempt and is_assured and larger):
                if earlier is None or request.arrival < earlier.arrival:
                    self._short_of_blocks = request
                return None
            self._preempt(_last_of(larger))
        seat.lane = heapq.heappop(self._lanes)
        self.reused_tokens += seat.computed
        self.dequeue(request)
        self.running.append(seat)
        return seat

    def _free_a_seat(self, size: float, held: int) -> bool:
        """Pre-empt for a class that has `held` too few seats. Similar calls are worth the wait."""
        sizes = [seat.request.size_class for seat in self.running]
        larger = Counter(other for other in sizes if other > size + 1)
        if not larger or held >= self._assured_seats():
            return False
        count, richest = max((count, other) for other, count in larger.items())
        if count <= held:
            return False
        self._preempt(self._seats_of(richest)[-1])
        return True

    def _lend_blocks(self, seat: SequenceState) -> bool:
        shared = self.allocator.find(seat.reusable_keys())
        # Without a spare block for each of the others, one would soon be pre-empted.
        blocks = self.allocator.lend(seat.missing_blocks - len(shared), shared, len(self.running))
        if blocks is not None:
            seat.blocks, seat.computed = blocks, len(shared) * seat.block_size
        return blocks is not None

    def _preempt(self, seat: SequenceState) -> None:
        self.preemptions += 1
        # In order of arrival, or the one whose turn it is could be stuck behind a later one.
        bisect.insort(self._queue_for(seat.request), seat.request, key=lambda x: x.arrival)
        self._release(seat)

    def _release(self, seat: SequenceState) -> None:
        self.running.remove(seat)
        self.allocator.release(seat.blocks)
        heapq.heappush(self._lanes, seat.lane)


def _last_of(seats: list[SequenceState]) -> SequenceState:
    return max(seats, key=lambda seat: (seat.request.size_class, seat.request.arrival))

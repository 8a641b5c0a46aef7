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
_GUARANTEED_BLOCKS = 1 / 16  # of the cache, which a size class can take from larger ones


def default_prefill_tokens(model: torch.nn.Module) -> int:
    """Return as many prompt tokens as keep a step of `model` short on its device."""
    most, weights = EngineConfig.prefill_tokens, list(model.parameters())
    assert most is not None
    if not weights[0].is_cpu and torch.cuda.is_available():
        return most
    fitting = _CPU_PRODUCTS // sum(weight.numel() for weight in weights)
    return min(most, max(_FEWEST_CPU_TOKENS, 16 * round(fitting / 16)))


@dataclass
class TokenBudget:
    """Prompt tokens, and attention scores, of which a token needs one for each before it."""

    tokens: int
    scores: int

    @classmethod
    def for_step(cls, model_config: RetroConfig, cache_tokens: int, prefill_tokens: int) -> Self:
        """Return a budget that lets a full cache of requests decode, unless they share blocks."""
        keys = max(_FEWEST_KEYS, _KEYS_PER_HIDDEN_UNIT * model_config.hidden_size)
        return cls(
            prefill_tokens, max(prefill_tokens * keys, (1 + _KEY_READING_COST) * cache_tokens)
        )

    def split_off(self, shares: int) -> "TokenBudget":
        """Move one of so many equal `shares` into a budget of its own."""
        share = TokenBudget(-(-self.tokens // shares), -(-self.scores // shares))
        self.tokens -= share.tokens
        self.scores -= share.scores
        return share

    def take_back(self, share: "TokenBudget") -> None:
        self.tokens += share.tokens
        self.scores += share.scores

    def spend(
        self,
        num_computed_tokens: int,
        num_uncomputed_tokens: int,
        *,
        reads_cache: bool,
        may_overdraw: bool,
    ) -> int:
        """Pay for as many as possible of the `pending` tokens after `computed`, and count them.

        With `may_overdraw`, any scores that are left buy one token, however deep it lies.
        """
        is_decoding = num_uncomputed_tokens == 1
        wanted = 1 if is_decoding else min(num_uncomputed_tokens, self.tokens)
        if wanted <= 0 or self.scores <= 0:
            return 0
        keys, reading = num_computed_tokens + wanted, _KEY_READING_COST * reads_cache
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

    def __init__(
        self, model_config: RetroConfig, config: EngineConfig, prefill_tokens: int
    ) -> None:
        self._model_config, self._config, self.prefill_tokens = model_config, config, prefill_tokens
        self.block_manager = BlockManager(config.blocks, _ALWAYS_KEPT_TOKENS // config.block_size)
        self._guaranteed_blocks = max(2, int(_GUARANTEED_BLOCKS * config.blocks))
        self.running: list[SequenceState] = []
        self.num_preemptions = self.num_cached_tokens = 0
        self.waiting: dict[float, deque[Request]] = {}  # by size class; none is empty
        self._free_slots = list(
            range(config.max_batch_size)
        )  # a heap, so those in use stay together
        self._arrivals = itertools.count()
        self._short_of_blocks: Request | None = None  # the earliest that waits for them
        self._starts: dict[
            SequenceState, int
        ] = {}  # of the pieces of the step that is being planned
        self._has_room, self._was_brief = True, False

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    @property
    def num_waiting(self) -> int:
        return sum(map(len, list(self.waiting.values())))

    def add_requests(self, requests: Sequence[Request]) -> None:
        """Queue the requests of one call."""
        given = sum(len(request.tokens) for request in requests)
        size = size_class(given, sum(request.max_length for request in requests) - given)
        for request in requests:
            request.size_class, request.arrival = size, next(self._arrivals)
            self._queue_for(request).append(request)

    def next_to_admit(self) -> list[list[Request]]:
        """Return each class's requests that the next step could admit, once they have sources."""
        states = max(len(self._free_slots), self._guaranteed_slots())
        lines = []
        for queue in self.waiting.values():
            line = list(itertools.islice(queue, states))
            totals = itertools.accumulate(len(request.tokens) for request in line)
            lines.append(line[: sum(total <= self._config.cache_tokens for total in totals)])
        return lines

    def schedule(self) -> list[tuple[Request, ScheduledRequest]]:
        """Return a token of each decoding request and pieces of prompts, up to the budget."""
        self._starts, num_preemptions = {}, self.num_preemptions
        self._allocate_for_running()
        self._has_room = self.num_preemptions == num_preemptions
        budget = TokenBudget.for_step(
            self._model_config, self._config.cache_tokens, self.prefill_tokens
        )
        classes = self._classes()
        # The smaller come first, so a request that they pre-empt has no piece yet.
        may_be_brief, self._was_brief = not self._was_brief, False
        for served, size in enumerate(classes):
            # Never twice in a row, or a stream of small calls would stop all large prompts.
            if may_be_brief and self._ends_a_much_smaller_prompt(size):
                budget.tokens, self._was_brief = 0, True
            share = budget.split_off(len(classes) - served)
            self._schedule_class(size, share, max(1, self._config.max_batch_size // len(classes)))
            budget.take_back(share)
        if len(classes) > 1:
            for size in classes:
                self._schedule_class(size, budget, None)
        states = sorted(self._starts, key=lambda state: state.batch_slot)
        starts, self._starts = self._starts, {}
        return [(state.request, state.to_scheduled(starts[state])) for state in states]

    def dequeue(self, request: Request) -> None:
        queue = self.waiting[request.size_class]
        queue.remove(request)
        if not queue:
            del self.waiting[request.size_class]
        if request is self._short_of_blocks:
            self._short_of_blocks = None

    def free_finished(self) -> None:
        for state in [state for state in self.running if state.request.is_finished]:
            self._free(state)

    def drop_aborted(self) -> None:
        self.free_finished()
        kept = {size: deque(x for x in q if not x.is_finished) for size, q in self.waiting.items()}
        self.waiting = {size: queue for size, queue in kept.items() if queue}
        if self._short_of_blocks and self._short_of_blocks.is_finished:
            self._short_of_blocks = None

    def reset(self) -> None:
        """Empty the cache, in which nothing can be trusted after a step that did not complete."""
        while self.running:
            self._preempt(self.running[-1])
        self.block_manager.reset_prefix_cache()

    def _queue_for(self, request: Request) -> deque[Request]:
        """Return its class's queue. A text that may wait long for blocks is half a class larger."""
        if len(request.tokens) > self._guaranteed_blocks * self._config.block_size:
            request.size_class = int(request.size_class) + 0.5
        return self.waiting.setdefault(request.size_class, deque())

    def _classes(self) -> list[float]:
        return sorted({*self.waiting, *(state.request.size_class for state in self.running)})

    def _running_in(self, size: float) -> list[SequenceState]:
        return [state for state in self.running if state.request.size_class == size]

    def _guaranteed_slots(self) -> int:
        """Return how many seats a class can take from much larger ones: half of its share."""
        return max(1, self._config.max_batch_size // (2 * max(1, len(self._classes()))))

    def _ends_a_much_smaller_prompt(self, size: float) -> bool:
        """Return whether the step so far gives a first token to a call far below class `size`."""
        return any(
            state.request.size_class + _MUCH_SMALLER <= size
            and state.num_computed_tokens == len(state.request.prompt.tokens)
            for state in self._starts
        )

    def _allocate_for_running(self) -> None:
        """Lend the blocks that new tokens need. The largest class's latest gives its own up."""
        for state in list(self.running):
            while state.num_missing_blocks and state in self.running:
                if (block_table := self.block_manager.allocate(state.num_missing_blocks)) is None:
                    self._preempt(_last_of(self.running))
                else:
                    state.block_table += block_table

    def _schedule_class(self, size: float, budget: TokenBudget, fair_slots: int | None) -> None:
        """Spend `budget` on one class: its fair share, or with no `fair_seats` what others left."""
        states, is_share = self._running_in(size), fair_slots is not None
        for state in states:
            self._schedule_tokens(state, budget, may_overdraw=is_share and state is states[0])
        while (
            budget.tokens > 0
            and (fair_slots is None or len(states) < fair_slots)
            and not any(
                state.num_uncomputed_tokens for state in states
            )  # whose blocks the next may want to share
            and (admitted := self._admit(size, states, may_preempt=is_share))
        ):
            self._schedule_tokens(admitted, budget, may_overdraw=is_share and not states)
            states.append(admitted)

    def _schedule_tokens(
        self, state: SequenceState, budget: TokenBudget, may_overdraw: bool
    ) -> None:
        """Extend a seat's piece. Blocks that it fills are published for others in the same step."""
        start, is_new = state.num_computed_tokens, state not in self._starts
        if count := budget.spend(
            start, state.num_uncomputed_tokens, reads_cache=is_new, may_overdraw=may_overdraw
        ):
            self._starts.setdefault(state, start)
            state.num_computed_tokens += count
            for block in range(
                start // state.block_size, state.num_computed_tokens // state.block_size
            ):
                self.block_manager.cache_block(state.block_table[block], state.block_hash(block))

    def _admit(
        self, size: float, peers: list[SequenceState], may_preempt: bool
    ) -> SequenceState | None:
        """SequenceState the first of a class's queue beside its `peers`, if there is room."""
        if size not in self.waiting or not (request := self.waiting[size][0]).has_sources:
            return None
        state = SequenceState(request, self._model_config, self._config.block_size)
        held = state.num_missing_blocks + sum(len(peer.block_table) for peer in peers)
        is_assured = held <= self._guaranteed_blocks
        earlier = self._short_of_blocks
        is_its_turn = self._has_room and (earlier is None or request.arrival <= earlier.arrival)
        if not (is_assured or is_its_turn):
            return None
        if not self._free_slots and not (may_preempt and self._preempt_for_slot(size, len(peers))):
            return None
        while not self._allocate_for(state):
            larger = [x for x in self.running if x.request.size_class > size]
            if not (may_preempt and is_assured and larger):
                if earlier is None or request.arrival < earlier.arrival:
                    self._short_of_blocks = request
                return None
            self._preempt(_last_of(larger))
        state.batch_slot = heapq.heappop(self._free_slots)
        self.num_cached_tokens += state.num_computed_tokens
        self.dequeue(request)
        self.running.append(state)
        return state

    def _preempt_for_slot(self, size: float, held: int) -> bool:
        """Pre-empt for a class that has `held` too few seats. Similar calls are worth the wait."""
        sizes = [state.request.size_class for state in self.running]
        larger = Counter(other for other in sizes if other > size + 1)
        if not larger or held >= self._guaranteed_slots():
            return False
        count, richest = max((count, other) for other, count in larger.items())
        if count <= held:
            return False
        self._preempt(self._running_in(richest)[-1])
        return True

    def _allocate_for(self, state: SequenceState) -> bool:
        shared = self.block_manager.get_computed_blocks(state.reusable_hashes())
        # Without a spare block for each of the others, one would soon be pre-empted.
        block_table = self.block_manager.allocate(
            state.num_missing_blocks - len(shared), shared, len(self.running)
        )
        if block_table is not None:
            state.block_table, state.num_computed_tokens = (
                block_table,
                len(shared) * state.block_size,
            )
        return block_table is not None

    def _preempt(self, state: SequenceState) -> None:
        self.num_preemptions += 1
        # In order of arrival, or the one whose turn it is could be stuck behind a later one.
        bisect.insort(self._queue_for(state.request), state.request, key=lambda x: x.arrival)
        self._free(state)

    def _free(self, state: SequenceState) -> None:
        self.running.remove(state)
        self.block_manager.free(state.block_table)
        heapq.heappush(self._free_slots, state.batch_slot)


def _last_of(states: list[SequenceState]) -> SequenceState:
    return max(states, key=lambda state: (state.request.size_class, state.request.arrival))

"""Choosing what each step computes.

As in vLLM, requests are `waiting` or `running`, and each step has a token budget. A decoding
request gets one token, and its draft. A prompt gets what the budget allows, and may take several
steps (chunked prefill, which has nothing to do with RETRO's chunks). Its leading blocks may be in
the prefix cache already. When blocks run out, a request is preempted: it waits again, and later
recomputes what is no longer cached.

Unlike in vLLM, decoding spends none of the token budget, prompts have a second budget of attention
scores, and a prompt gets all its blocks on admission.

The main difference is fairness. A *call* is the requests that are added together, such as the
prompts of one `generate` or the choices of one HTTP request. Calls fall into *size classes*, each
for twice the work of the last. The classes share the budget and the batch slots equally, so a small
call joins the next step however many large ones there are. Within a class, the first to come is
served first. With a single class, that is all there is to it.
"""

import bisect
import heapq
import itertools
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from retro.config import RetroConfig
from retro.inference.block_manager import BlockManager
from retro.inference.request import Request
from retro.inference.scheduled import ScheduledRequest, StepOutput
from retro.inference.sequence_state import SequenceState
from retro.inference.sizes import EngineSizes
from retro.inference.token_budget import TokenBudget

_ALWAYS_CACHED_TOKENS = 4096  # the prefix cache may hold this many, however small the requests are
_GUARANTEED_CACHE_SHARE = 1 / 16  # a size class may preempt larger ones for this much of the cache
_MUCH_SMALLER = 5  # size classes
_NEW_TOKEN_WEIGHT = 8  # in prompt tokens, as a new token holds a batch slot for a whole step


class Schedule(NamedTuple):
    """The requests of one step."""

    decoding: list[SequenceState]
    prefills: dict[SequenceState, ScheduledRequest]


class Scheduler:
    """The waiting and running requests, and the blocks and batch slots that they hold."""

    def __init__(self, model_config: RetroConfig, sizes: EngineSizes) -> None:
        self._model_config = model_config
        self._sizes = sizes
        self.waiting: dict[float, deque[Request]] = {}  # by size class; no queue is empty
        self.running: list[SequenceState] = []
        self.block_manager = BlockManager(
            sizes.num_blocks,
            # A GPU's blocks take their memory whether or not they are used.
            sizes.num_blocks if sizes.is_on_gpu else _ALWAYS_CACHED_TOKENS // sizes.block_size,
        )
        # A heap, so that the slots in use stay together.
        self._free_slots = list(range(sizes.max_batch_size))
        self._guaranteed_blocks = max(2, int(_GUARANTEED_CACHE_SHARE * sizes.num_blocks))
        self._arrivals = itertools.count()
        # The earliest request that was refused for lack of blocks. Later ones may not overtake it.
        self._blocked: Request | None = None

        # For the step that is being scheduled.
        self._decoding: dict[SequenceState, None] = {}
        self._starts: dict[SequenceState, int] = {}  # where each prefill begins
        self._ran_out_of_blocks = False
        self._deferred_prefills = False

        self.num_generated_tokens = 0
        self.num_cached_tokens = 0  # found in the prefix cache, and so not computed
        self.num_preemptions = 0
        self.num_drafted_tokens = 0
        self.num_accepted_tokens = 0  # of those

    @property
    def num_waiting(self) -> int:
        queues = list(self.waiting.values())  # a copy, as the server reads this from another thread
        return sum(len(queue) for queue in queues)

    def has_unfinished_requests(self) -> bool:
        return bool(self.waiting or self.running)

    def add_requests(self, requests: Sequence[Request]) -> None:
        """Queue the requests of one call, in the size class of all of them together."""
        prompt_tokens = sum(len(request.tokens) for request in requests)
        new_tokens = sum(request.max_length for request in requests) - prompt_tokens
        for request in requests:
            request.size_class = size_class_of(prompt_tokens, new_tokens)
            request.arrival = next(self._arrivals)
            request.call = requests[0].arrival
            self._queue_for(request).append(request)

    def next_to_admit(self) -> list[list[Request]]:
        """Return, for each size class, the waiting requests that the next step might admit."""
        if not self.waiting:
            return []
        max_requests = max(len(self._free_slots), self._guaranteed_slots())
        heads = []
        for queue in self.waiting.values():
            head, num_tokens = [], 0
            for request in itertools.islice((x for x in queue if not x.is_searching), max_requests):
                num_tokens += len(request.tokens)
                if num_tokens > self._sizes.cache_tokens:
                    break
                head.append(request)
            heads.append(head)
        return heads

    def schedule(self) -> Schedule:
        """Choose the next step's tokens.

        A prefill's tokens count as computed at once. If the step then fails, call `reset`.
        """
        self._decoding, self._starts = {}, {}
        if self._model_config.rotary_short_length:
            for state in [state for state in self.running if state.room < 0]:
                self._preempt(state)
        self._allocate_for_running()
        self._share_budget()
        prefills = {state: state.to_scheduled(start) for state, start in self._starts.items()}
        schedule = Schedule(list(self._decoding), prefills)
        self._decoding, self._starts = {}, {}
        return schedule

    def allocate_for_drafts(self, states: list[SequenceState]) -> None:
        """Give the drafts of `states` blocks that nothing else needs soon, or cut them short."""
        for state in states:
            if state.draft:
                del state.draft[state.room :]
            if state.draft and (missing := state.num_missing_blocks) > 0:
                blocks = None
                if self._blocked is None:
                    blocks = self.block_manager.allocate(missing, keep_free=len(self.running))
                state.block_table += blocks or []
                del state.draft[len(state.block_table) * state.block_size - len(state.tokens) :]

    def update_from_output(self, schedule: Schedule, output: StepOutput) -> int:
        """Give each scheduled request its results. Return how many drafted tokens held."""
        draw, num_accepted, block_size = 0, 0, self._sizes.block_size
        for state in schedule.decoding:
            count = state.add_draws(output, draw)
            draw += 1
            self.num_generated_tokens += count
            if state.num_computed_tokens % block_size < count:
                self._cache_blocks(state, state.num_computed_tokens - count)
            if state.draft:
                draw += len(state.draft)
                self.num_drafted_tokens += len(state.draft)
                num_accepted += count - 1
                state.draft = []
        scores = output.prompt_logprobs
        for (state, scheduled), logprobs in zip(schedule.prefills.items(), scores, strict=True):
            state.request.add_prompt_logprobs(logprobs)
            if scheduled.samples:
                state.request.add_token(output.tokens[draw], output.logprobs.get(draw))
                state.is_decoding = True
                draw += 1
                self.num_generated_tokens += 1
        self.num_accepted_tokens += num_accepted
        return num_accepted

    def free_finished(self) -> None:
        """Free the blocks and batch slots of the running requests that have finished."""
        for state in [state for state in self.running if state.request.is_finished]:
            self._free(state)

    def drop_finished(self) -> None:
        """Remove the finished and aborted requests, whether they run or wait."""
        self.free_finished()
        for size_class, queue in list(self.waiting.items()):
            self.waiting[size_class] = deque(x for x in queue if not x.is_finished)
            if not self.waiting[size_class]:
                del self.waiting[size_class]
        if self._blocked and self._blocked.is_finished:
            self._blocked = None

    def _dequeue(self, request: Request) -> None:
        """Remove `request` from the waiting requests."""
        queue = self.waiting[request.size_class]
        queue.remove(request)
        if not queue:
            del self.waiting[request.size_class]
        if request is self._blocked:
            self._blocked = None

    def reset(self) -> None:
        """Preempt every request and empty the prefix cache, so that all is computed again."""
        self.free_finished()
        while self.running:
            self._preempt(self.running[-1])
        self.block_manager.reset_prefix_cache()

    # Scheduling a step

    def _allocate_for_running(self) -> None:
        """Give each running request the blocks for its newest token, preempting if need be."""
        self._ran_out_of_blocks = False
        size = self._sizes.block_size
        for state in [x for x in self.running if len(x.tokens) > size * len(x.block_table)]:
            while state.num_missing_blocks and state in self.running:  # it may be preempted itself
                blocks = self.block_manager.allocate(state.num_missing_blocks)
                if blocks is None:
                    self._ran_out_of_blocks = True
                    self._preempt(_lowest_priority(self.running))
                else:
                    state.block_table += blocks

    def _share_budget(self) -> None:
        """Let each size class spend an equal share of the budget, and then what the others left."""
        sizes = self._sizes
        budget = TokenBudget.for_step(self._model_config, sizes.cache_tokens, sizes.prefill_tokens)
        size_classes = self._size_classes()
        # A small call gets its first token sooner from a step without large prompts. Never defer
        # those twice in a row, or a stream of small calls would starve them.
        may_defer = not self._deferred_prefills
        self._deferred_prefills = False
        # Smaller classes go first, so a request that they preempt has not been scheduled yet.
        for index, size_class in enumerate(size_classes):
            if may_defer and self._completes_much_smaller_prompt(size_class):
                budget.prefill_tokens = 0
                self._deferred_prefills = True
            share = budget.split_off(len(size_classes) - index)
            fair_slots = max(1, sizes.max_batch_size // len(size_classes))
            self._schedule_class(size_class, share, fair_slots)
            budget.take_back(share)
        if len(size_classes) > 1:
            for size_class in size_classes:
                self._schedule_class(size_class, budget, fair_slots=None)

    def _schedule_class(
        self, size_class: float, budget: TokenBudget, fair_slots: int | None
    ) -> None:
        """Spend `budget` on one size class: first on its running requests, then on waiting ones.

        With `fair_slots`, this is the class's own share. It admits requests until it has that many,
        may preempt larger classes for them, and its first request may overdraw the budget. With
        None, it only takes what is left over.
        """
        is_own_share = fair_slots is not None
        states = self._running_in(size_class)
        prefilling = [state for state in states if not state.is_decoding]
        has_decoded = self._schedule_decoding(states, budget, may_overdraw=is_own_share)
        for state in prefilling:
            is_first = state is prefilling[0] and not has_decoded
            self._schedule_prefill(state, budget, may_overdraw=is_own_share and is_first)
        while budget.prefill_tokens > 0 and (fair_slots is None or len(states) < fair_slots):
            if any(state.num_uncomputed_tokens for state in prefilling):
                break  # the next request may want to share the blocks that are yet to be computed
            admitted = self._admit(size_class, states, may_preempt=is_own_share)
            if admitted is None:
                break
            self._schedule_prefill(admitted, budget, may_overdraw=is_own_share and not states)
            states.append(admitted)
            prefilling = [admitted]

    def _schedule_decoding(
        self, states: list[SequenceState], budget: TokenBudget, may_overdraw: bool
    ) -> bool:
        """Add those of `states` that can decode, as `budget` allows. Return whether any did."""
        ready = [
            state
            for state in states
            if state.is_decoding and not state.request.is_searching and state not in self._decoding
        ]
        count = budget.spend_on_decoding([len(state.tokens) for state in ready], may_overdraw)
        self._decoding.update(dict.fromkeys(ready[:count]))
        return count > 0

    def _schedule_prefill(
        self, state: SequenceState, budget: TokenBudget, may_overdraw: bool
    ) -> None:
        """Add as many of a request's uncomputed tokens to the step as `budget` allows."""
        start = state.num_computed_tokens
        is_in_step = state in self._starts
        num_tokens = budget.spend_on_prompt(
            start, state.num_uncomputed_tokens, is_in_step, may_overdraw
        )
        if not num_tokens:
            return
        self._starts.setdefault(state, start)
        state.num_computed_tokens += num_tokens
        self._cache_blocks(state, start)  # now, so that other prompts of this step can share them

    def _cache_blocks(self, state: SequenceState, start: int) -> None:
        """Add the blocks that the computed tokens from `start` on complete to the prefix cache."""
        for index in range(
            start // state.block_size, state.num_computed_tokens // state.block_size
        ):
            self.block_manager.cache_block(state.block_table[index], state.block_hash(index))

    def _completes_much_smaller_prompt(self, size_class: float) -> bool:
        """Return whether the step so far gives a first token to a call far below `size_class`."""
        return any(
            state.request.size_class + _MUCH_SMALLER <= size_class
            and state.num_computed_tokens == len(state.request.prompt.tokens)
            for state in self._starts
        )

    # Admitting and preempting

    def _admit(
        self, size_class: float, peers: list[SequenceState], may_preempt: bool
    ) -> SequenceState | None:
        """Move the first waiting request of a class to `running`, if it can have a slot and blocks.

        It passes over those whose searches are under way. `peers` are the class's running ones.
        """
        request = next((x for x in self.waiting.get(size_class, ()) if not x.is_searching), None)
        if request is None or not request.has_sources:
            return None
        state = SequenceState(request, self._sizes.block_size)

        # Beyond its class's guaranteed blocks, a request waits its turn for them.
        class_blocks = state.num_missing_blocks + sum(len(peer.block_table) for peer in peers)
        is_guaranteed = class_blocks <= self._guaranteed_blocks
        is_earliest = self._blocked is None or request.arrival <= self._blocked.arrival
        if not is_guaranteed and (self._ran_out_of_blocks or not is_earliest):
            return None

        if not self._free_slots and may_preempt:
            self._preempt_for_slot(size_class, len(peers))
        if not self._free_slots:
            return None

        while not self._allocate_for_waiting(state):
            larger = [other for other in self.running if other.request.size_class > size_class]
            if not (may_preempt and is_guaranteed and larger):
                if is_earliest:
                    self._blocked = request
                return None
            self._preempt(_lowest_priority(larger))

        state.batch_slot = heapq.heappop(self._free_slots)
        self.num_cached_tokens += state.num_computed_tokens
        self._dequeue(request)
        self.running.append(state)
        return state

    def _allocate_for_waiting(self, state: SequenceState) -> bool:
        """Try to give a request blocks for all its tokens, starting with those that are cached."""
        cached = self.block_manager.get_computed_blocks(state.reusable_hashes())
        # Without a free block for each running request, one of them would soon be preempted.
        blocks = self.block_manager.allocate(
            state.num_missing_blocks - len(cached), cached, keep_free=len(self.running)
        )
        if blocks is None:
            return False
        state.block_table = blocks
        state.num_computed_tokens = len(cached) * state.block_size
        return True

    def _preempt_for_slot(self, size_class: float, num_slots: int) -> None:
        """Free a slot for a class that has only `num_slots`, if a much larger class has more."""
        if num_slots >= self._guaranteed_slots():
            return
        # The next class up is spared, as its requests are similar and worth waiting for.
        running_classes = (state.request.size_class for state in self.running)
        slots_by_class = Counter(other for other in running_classes if other > size_class + 1)
        if not slots_by_class:
            return
        most_slots, fullest_class = max((slots, other) for other, slots in slots_by_class.items())
        if most_slots > num_slots:
            self._preempt(self._running_in(fullest_class)[-1])

    def _preempt(self, state: SequenceState) -> None:
        """Move a running request back to `waiting`. Only its blocks and batch slot are lost."""
        self.num_preemptions += 1
        # In order of arrival, or the request whose turn it is could be stuck behind a later one.
        bisect.insort(self._queue_for(state.request), state.request, key=lambda x: x.arrival)
        self._free(state)

    def _free(self, state: SequenceState) -> None:
        self.running.remove(state)
        self.block_manager.free(state.block_table)
        heapq.heappush(self._free_slots, state.batch_slot)

    # Size classes

    def _queue_for(self, request: Request) -> deque[Request]:
        """Return the queue in which `request` is to wait, and set its size class to match.

        One that needs more than the guaranteed blocks may wait long for them. It moves up half a
        class, to a queue of its own kind, so that it does not hold up shorter prompts.
        """
        if len(request.tokens) > self._guaranteed_blocks * self._sizes.block_size:
            request.size_class = int(request.size_class) + 0.5
        return self.waiting.setdefault(request.size_class, deque())

    def _size_classes(self) -> list[float]:
        """Return the classes that have requests, the smallest first."""
        return sorted({*self.waiting, *(state.request.size_class for state in self.running)})

    def _running_in(self, size_class: float) -> list[SequenceState]:
        return [state for state in self.running if state.request.size_class == size_class]

    def _guaranteed_slots(self) -> int:
        """Return how many slots a class may take from much larger ones: half of its share."""
        num_classes = max(1, len(self._size_classes()))
        return max(1, self._sizes.max_batch_size // (2 * num_classes))


def size_class_of(prompt_tokens: int, new_tokens: int) -> int:
    """Return the size class of a call with these totals: the base-2 logarithm of its work."""
    return (prompt_tokens + _NEW_TOKEN_WEIGHT * new_tokens).bit_length()


def _lowest_priority(states: list[SequenceState]) -> SequenceState:
    """Return the request to preempt: the latest to arrive in the largest class."""
    return max(states, key=lambda state: (state.request.size_class, state.request.arrival))
